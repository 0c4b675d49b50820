"""Profiles that are already read and compiled, which takes 30 ms each, from the user's cache."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing._support import file_cache
from swtpm_timing.plugin import compiler
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import Profile, store


def load(name_or_file: str, folder: Path = Path()) -> Profile:
    """As `profiles.load`. A file of the user's own is read afresh."""
    if store.is_file_name(name_or_file):
        return profiles.load(name_or_file, folder)
    return _cached(name_or_file, lambda: [profiles.load(name_or_file)])[0]


def find(name: str) -> Profile:
    return _cached(name, lambda: [profiles.find(name)])[0]


def installed() -> list[Profile]:
    names = profiles.names()
    return _cached(names, lambda: list(map(profiles.find, names)))


def _cached(wanted: object, read: Callable[[], list[Profile]]) -> list[Profile]:
    key = repr(["profiles", wanted, store.TEMPORARY, store.ADMINISTRATORS, store.SHIPPED])
    if cached := file_cache.get(file_cache.users_folder(), key):
        return list(pickle.loads(cached))
    began_ns = time.time_ns()
    found = read()
    for profile in found:
        compiler.compile_settings(profile, Settings())
    inputs = [path for profile in found for path in store.inputs_of(profile)]
    file_cache.put(file_cache.users_folder(), key, pickle.dumps(found), inputs, began_ns)
    return found
