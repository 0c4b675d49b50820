"""Turns measured times into a profile. measurements/README.md describes the method."""

from swtpm_timing.measuring.fitting.fitter import fit
from swtpm_timing.measuring.fitting.observations import Observation, combined

__all__ = ["Observation", "combined", "fit"]
