"""The process beside swtpm: `python -m swtpm_timing.extension.runner serve|claims VERSION FILE...`

The plugin starts it with their channel as standard input. Commands run in a worker, which is
replaced whenever it dies or overruns its time. Nothing is lost with it: state comes with each
command, and goes back with the response.
"""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

from swtpm_timing.errors import Error
from swtpm_timing.extension import channel, execution, mldsa
from swtpm_timing.extension.channel import Kind, Message
from swtpm_timing.extension.execution import Loaded
from swtpm_timing.pricing import OPS
from swtpm_timing.tpm.connection import code_of

COMMAND_SECONDS = 10  # less than the plugin's own limit

_ANY_SERIAL = 0


class _Abandoned(BaseException):
    """The plugin has stopped waiting for this command, and has sent the next."""


def _transmit(plugin: socket.socket, serial: int, command: bytes) -> bytes:
    channel.send(plugin, Kind.CALL, serial, command)
    if channel.receive(plugin, socket.MSG_PEEK).kind != Kind.RESULT:
        raise _Abandoned
    return channel.receive(plugin).parts[0]


def _answer(plugin: socket.socket, owners: Mapping[int, Loaded], message: Message) -> None:
    command, persistent, volatile, header = message.parts
    mldsa.chosen = json.loads(b"{%s}" % header).get("mldsa_variant", mldsa.PLAIN)
    owner = owners[code_of(command)]
    transmit = functools.partial(_transmit, plugin, message.serial)
    try:
        done = execution.execute(owner, command, persistent, volatile, transmit)
        counts = struct.pack(f"={len(OPS)}I", *(done.ops.get(op, 0) for op in OPS))
        parts = done.response, done.persistent, done.volatile, counts
        channel.send(plugin, Kind.DONE, message.serial, *parts)
    except Exception as error:
        unusable = isinstance(error, execution.UnusableStateError)
        cause = error if unusable else execution.place(error, owner.path)
        channel.send(plugin, Kind.FAILED, message.serial, f"{owner.path}: {cause}".encode())


def _work(plugin: socket.socket, owners: Mapping[int, Loaded]) -> None:
    while True:
        message = channel.receive(plugin)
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
            channel.send(plugin, Kind.FAILED, _ANY_SERIAL, cause.encode())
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
        uid, gid, *groups = memoryview(channel.receive(plugin).parts[0]).cast("I")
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
            owners = execution.load([Path(file) for file in files], tpm_version)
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
