"""Chips, as data. docs/formats.md describes the files."""

from swtpm_timing.profiles.model import CommandTime, Cost, Profile, digest
from swtpm_timing.profiles.store import find, load, names

__all__ = ["CommandTime", "Cost", "Profile", "digest", "find", "load", "names"]
