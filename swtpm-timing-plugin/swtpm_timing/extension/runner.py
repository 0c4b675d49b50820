"""The process beside swtpm: `python -m swtpm_timing.extension.runner serve|claims VERSION FILE...`

The plugin starts it with their channel as standard input. Commands run in a worker, which is
replaced whenever it dies or overruns its time. Nothing is lost with it: state comes with each
command, and goes back with the response.
"""

import contextlib
import functools
import json
import os
import runpy
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import msgspec

from swtpm_timing.errors import Error, InputError
from swtpm_timing.extension import keys
from swtpm_timing.extension.api import RESPONSE_TAGS, Extension, State, Tpm
from swtpm_timing.extension.blocks import Reason, Refusal
from swtpm_timing.pricing import OPS
from swtpm_timing.tpm.connection import HEADER_SIZE, code_of
from swtpm_timing.tpm.wire import frame

MAX_MESSAGE_SIZE = 96 << 10
MAX_STATE_SIZE = 32 << 10

_PART_COUNT = 4
_HEADER = struct.Struct(f"={2 + _PART_COUNT}I")


# Stored in the TPM: by each extension's name, its state's version and its state.
_Stored = dict[str, tuple[int, State]]


COMMAND_SECONDS = 10  # less than the plugin's own limit

_ANY_SERIAL = 0


class Kind(IntEnum):
    RUN = 1  # to the runner: command, persistent state, volatile state, the trace's header
    RESULT = 2  # to the runner: the response to a CALL
    CALL = 3  # to the plugin: a command for libtpms
    DONE = 4  # to the plugin: response, persistent state, volatile state, counts of ops
    FAILED = 5  # to the plugin: a line for swtpm's log
    ACCOUNT = 6  # to a runner that is root, first of all: swtpm's uid, gid and other groups


@dataclass(frozen=True)
class Message:
    """`serial` numbers the guest's command, so that a late answer is not taken for the next."""

    kind: int
    serial: int
    parts: list[bytes]


def send(channel: socket.socket, kind: Kind, serial: int, *parts: bytes) -> None:
    sizes = [*map(len, parts), *[0] * (_PART_COUNT - len(parts))]
    channel.send(_HEADER.pack(kind, serial, *sizes) + b"".join(parts))


def receive(channel: socket.socket, flags: int = 0) -> Message:
    """Return the next message, or raise ConnectionError once swtpm has ended."""
    data = channel.recv(MAX_MESSAGE_SIZE, flags)
    if not data:
        raise ConnectionResetError
    kind, serial, *sizes = _HEADER.unpack_from(data)
    parts, offset = [], _HEADER.size
    for size in sizes:
        parts.append(data[offset : offset + size])
        offset += size
    return Message(kind, serial, parts)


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


class _Abandoned(BaseException):
    """The plugin has stopped waiting for this command, and has sent the next."""


def _transmit(plugin: socket.socket, serial: int, command: bytes) -> bytes:
    send(plugin, Kind.CALL, serial, command)
    if receive(plugin, socket.MSG_PEEK).kind != Kind.RESULT:
        raise _Abandoned
    return receive(plugin).parts[0]


def _answer(plugin: socket.socket, owners: Mapping[int, Loaded], message: Message) -> None:
    command, persistent, volatile, header = message.parts
    keys.chosen = json.loads(b"{%s}" % header).get("mldsa_variant", keys.PLAIN)
    owner = owners[code_of(command)]
    transmit = functools.partial(_transmit, plugin, message.serial)
    try:
        done = execute(owner, command, persistent, volatile, transmit)
        counts = struct.pack(f"={len(OPS)}I", *(done.ops.get(op, 0) for op in OPS))
        parts = done.response, done.persistent, done.volatile, counts
        send(plugin, Kind.DONE, message.serial, *parts)
    except Exception as error:
        unusable = isinstance(error, UnusableStateError)
        cause = error if unusable else place(error, owner.path)
        send(plugin, Kind.FAILED, message.serial, f"{owner.path}: {cause}".encode())


def _work(plugin: socket.socket, owners: Mapping[int, Loaded]) -> None:
    while True:
        message = receive(plugin)
        if message.kind == Kind.RUN:
            signal.alarm(COMMAND_SECONDS)  # unhandled, so it also ends a hang outside Python
            with contextlib.suppress(_Abandoned):
                _answer(plugin, owners, message)
            signal.alarm(0)


def _supervise(plugin: socket.socket, owners: Mapping[int, Loaded]) -> None:
    while True:
        alive, held = os.pipe()
        worker = os.fork()
        if worker == 0:
            try:
                _work(plugin, owners)
            finally:
                os._exit(1)
        os.close(held)
        hangups = select.poll()
        hangups.register(alive, 0)
        hangups.register(plugin, 0)
        hangups.poll()
        os.close(alive)
        os.kill(worker, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        overran = status == -signal.SIGALRM
        cause = f"it took more than {COMMAND_SECONDS} s" if overran else "its process died"
        try:
            send(plugin, Kind.FAILED, _ANY_SERIAL, cause.encode())
        except ConnectionError:
            return


def _close_swtpms_files() -> None:
    """A program that waits for swtpm's pipes, sockets or locks to close must not wait for us."""
    os.setsid()
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    if not os.isatty(2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)


def _take_swtpms_account(plugin: socket.socket) -> None:
    try:
        uid, gid, *groups = memoryview(receive(plugin).parts[0]).cast("I")
    except ConnectionError:
        sys.exit()  # swtpm ended before it had a TPM.
    if uid:
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)


def main() -> None:
    action, tpm_version, *files = sys.argv[1:]
    if action == "serve":
        _close_swtpms_files()
        plugin = socket.socket(fileno=0)
        if os.geteuid() == 0:
            _take_swtpms_account(plugin)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            owners = load([Path(file) for file in files], tpm_version)
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    if action == "serve":
        _supervise(plugin, owners)
        return
    for code, owner in owners.items():
        print("claim", code, owner.extension.claims[code].name or "-")


if __name__ == "__main__":
    main()
