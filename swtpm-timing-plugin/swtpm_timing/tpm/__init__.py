"""Talks to a TPM in its own wire format, to measure it."""
