"""Chips, as data. docs/profiles.md describes the files."""

from swtpm_timing.profiles.model import CommandTime, Figure, Profile
from swtpm_timing.profiles.store import find, load, names

__all__ = ["CommandTime", "Figure", "Profile", "find", "load", "names"]
