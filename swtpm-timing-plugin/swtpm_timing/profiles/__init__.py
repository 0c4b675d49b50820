"""Chips, as data. docs/profiles.md describes the files."""

from swtpm_timing.profiles.model import CommandTime, Figure, Profile
from swtpm_timing.profiles.store import find, labels, load, names

__all__ = ["CommandTime", "Figure", "Profile", "find", "labels", "load", "names"]
