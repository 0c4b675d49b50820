"""Loads extensions, and runs one of their commands on the state that came with it."""

import runpy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from swtpm_timing.errors import Error, InputError
from swtpm_timing.extension.api import RESPONSE_TAGS, Extension, State, Tpm
from swtpm_timing.extension.channel import MAX_STATE_SIZE
from swtpm_timing.extension.refusals import Reason, Refusal
from swtpm_timing.tpm.connection import HEADER_SIZE, code_of
from swtpm_timing.tpm.wire import frame

# Stored in the TPM: by each extension's name, its state's version and its state.
_Stored = dict[str, tuple[int, State]]


class UnusableStateError(Error):
    """The TPM holds state that this version of the extension does not read."""


@dataclass(frozen=True)
class Loaded:
    path: Path
    extension: Extension


@dataclass(frozen=True)
class Outcome:
    response: bytes
    persistent: bytes
    volatile: bytes
    ops: dict[str, int]


def load(paths: Sequence[Path], tpm_version: str) -> dict[int, Loaded]:
    """Return, for each command code that is claimed, the extension that claims it."""
    owners: dict[int, Loaded] = {}
    for path in paths:
        try:
            extension = runpy.run_path(str(path)).get("extension")
        except (Exception, SystemExit) as error:
            raise InputError(f"{path} cannot be loaded: {place(error, path)}: {error}") from None
        if not isinstance(extension, Extension) or not extension.claims:
            raise InputError(f"{path} must define `extension = Extension(...)`, with a command")
        if extension.tpm_version != tpm_version:
            raise InputError(
                f"extension {path.stem} is for TPM {extension.tpm_version},"
                f" but this is a TPM {tpm_version}"
            )
        for code in extension.claims:
            if code in owners:
                raise InputError(f"{owners[code].path} and {path} both claim command {code:#x}")
            owners[code] = Loaded(path, extension)
    return owners


def place(error: BaseException, path: Path) -> str:
    """Name an exception and its line in the extension. Its message might hold a guest's bytes."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return type(error).__name__ + (f" in line {lines[-1]}" if lines else "")


def execute(
    owner: Loaded,
    command: bytes,
    persistent: bytes,
    volatile: bytes,
    transmit: Callable[[bytes], bytes],
) -> Outcome:
    version = owner.extension.tpm_version
    tpm = Tpm(version, transmit)
    tpm.persistent, tpm.volatile = _unpack(owner, persistent), _unpack(owner, volatile)
    before = dict(tpm.persistent)
    try:
        response = owner.extension.claims[code_of(command)].answer(tpm, command)
        if not isinstance(response, bytes) or len(response) < HEADER_SIZE:
            raise TypeError
        if code_of(response) == 0:
            changed = tpm.persistent != before
            kept = _pack(owner, persistent, tpm.persistent) if changed else persistent
            persistent, volatile = kept, _pack(owner, volatile, tpm.volatile)
            tpm.ops["nv_write"] += changed
    except Refusal as refusal:
        response = frame(RESPONSE_TAGS[version], refusal.code(version))
    return Outcome(response, persistent, volatile, tpm.ops)


def _decode(stored: bytes) -> _Stored:
    return msgspec.msgpack.decode(stored, type=_Stored) if stored else {}


def _unpack(owner: Loaded, stored: bytes) -> State:
    extension = owner.extension
    version, state = _decode(stored).get(owner.path.stem, (extension.state_version, {}))
    if version == extension.state_version:
        return state
    if version < extension.state_version and extension.upgrade:
        return extension.upgrade(version, state)
    raise UnusableStateError(
        f"its state has version {version}, and it reads version {extension.state_version}"
    )


def _pack(owner: Loaded, stored: bytes, state: State) -> bytes:
    """Replace one extension's state. That of others is kept, whether they are loaded or not."""
    everyone = _decode(stored) | {owner.path.stem: (owner.extension.state_version, state)}
    everyone = {name: entry for name, entry in everyone.items() if entry[1]}
    packed = msgspec.msgpack.encode(everyone) if everyone else b""
    if len(packed) > MAX_STATE_SIZE:
        raise Refusal(Reason.SPACE)
    _decode(packed)  # a value that is not bytes must fail now, and not every later command
    return packed
