"""Chips, as data. docs/formats.md describes the files."""

from swtpm_timing.profiles.digests import digest
from swtpm_timing.profiles.model import CommandTime, Cost, Profile
from swtpm_timing.profiles.store import find, labels, load, names

__all__ = ["CommandTime", "Cost", "Profile", "digest", "find", "labels", "load", "names"]
