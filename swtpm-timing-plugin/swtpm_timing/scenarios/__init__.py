"""Scenarios: applications that run in guests, phase by phase, under any profile.

`definition` reads a scenario's folder, `runner` starts its guests and hands its code a `run.Run`,
and `results` matches the phases to the TPMs' traces.
"""
