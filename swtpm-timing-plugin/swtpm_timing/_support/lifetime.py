"""Folders, processes and unfinished changes that end with this process, even if it is killed."""

import ctypes
import fcntl
import itertools
import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_KILL_SECONDS = 10
_FLOCK = struct.Struct("hhqqi4x")
_SI_KERNEL = 0x80
_FROM_THE_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {
    *_FROM_THE_KEYBOARD,
    *(signal.SIGHUP, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2),
}
_prctl = ctypes.CDLL(None).prctl


@contextmanager
def on_failure(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` if the block raises, or if this process is killed inside it.

    A child process makes the call, so `undo` sees the program as it was before the block, and
    holds the locks that it held then.
    """
    outcome, report = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)
    child = os.fork()
    if child == 0:
        os.close(report)
        _await_outcome(outcome, undo)
    os.close(outcome)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
        os.write(report, b".")
    finally:
        os.close(report)
        os.waitpid(child, 0)


def _await_outcome(outcome: int, undo: Callable[[], None]) -> None:
    try:
        os.setsid()  # out of reach of a signal to the process group
        if not os.read(outcome, 1):
            undo()
    except Exception as error:
        print(f"swtpm-timing: the change was not undone: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)


def end_with_parent(number: int = signal.SIGKILL) -> None:
    """For `preexec_fn`. The child gets this signal when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def thread_without_signals(function: Callable[[], None]) -> threading.Thread:
    """Start a thread that leaves all signals to the main one."""
    thread = threading.Thread(target=function)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # It is inherited.
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def is_being_written(path: Path) -> bool:
    """Return whether a process holds a lock on the file, as the plugin does on its trace."""
    with suppress(OSError), path.open("rb") as file:
        holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        return bool(_FLOCK.unpack(holder)[0] != fcntl.F_UNLCK)
    return False


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="swtpm-timing-"))

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():  # A process that was being killed has written one more file.
            time.sleep(0.2)
            shutil.rmtree(folder, ignore_errors=True)

    with on_failure(remove):
        yield folder
        remove()


@contextmanager
def descendants_killed() -> Iterator[Callable[[], None]]:
    """Yield a `preexec_fn`. Whatever such a child starts is killed when the block ends.

    That includes daemons, and holds even if this process is killed.
    """
    ours, lifeline = socket.socketpair()
    with ours:
        try:
            yield lambda: _fork_under_reaper(lifeline.fileno())
        finally:
            lifeline.close()
            ours.shutdown(socket.SHUT_WR)
            ours.settimeout(_KILL_SECONDS)
            with suppress(TimeoutError):  # A process has become another user's.
                ours.recv(1)


def _fork_under_reaper(lifeline: int) -> None:
    """Return in a grandchild, whose parent adopts its orphans and so may have to outlive it.

    The process that called this only waits for the grandchild's status, and exits with that.
    """
    outcome, report = os.pipe()
    if os.fork():
        _close_all_but(outcome)
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        os._exit(_repeat_signal(int(os.read(outcome, 16) or -signal.SIGKILL)))
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if not (program := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        end_with_parent()
        return
    try:
        os.setsid()  # out of reach of a signal to the program's process group
        _close_all_but(report, lifeline)
        threading.Thread(target=_kill_children, args=[lifeline]).start()
        while True:  # until there is no child to wait for
            child, status = os.wait()
            if child == program:
                with suppress(BrokenPipeError):
                    os.write(report, b"%d" % os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def _kill_children(lifeline: int) -> None:
    os.read(lifeline, 1)
    while True:  # The children of those that die become ours.
        for stat in (Path("/proc", pid, "stat") for pid in os.listdir("/proc") if pid.isdecimal()):  # noqa: PTH208
            with suppress(OSError):
                if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(stat.parent.name), signal.SIGKILL)
        time.sleep(0.01)


def _close_all_but(*kept: int) -> None:
    bounds = [-1, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
    for below, above in itertools.pairwise(bounds):
        if below + 1 < above:
            os.closerange(below + 1, above)


def run_in_our_place(
    command: Sequence[str],
    environment: Mapping[str, str],
    preexec_fn: Callable[[], None] = end_with_parent,
) -> int:
    """Run a program with our open files, pass signals on to it, and return its status."""
    watched = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def in_child() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        preexec_fn()

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=in_child)  # noqa: PLW1509
        while child.poll() is None:
            found = signal.sigwaitinfo(watched)
            # The terminal has sent the keyboard's signals to the program too.
            is_shared = found.si_signo in _FROM_THE_KEYBOARD and found.si_code == _SI_KERNEL
            if found.si_signo != signal.SIGCHLD and not is_shared:
                child.send_signal(found.si_signo)
        while signal.sigtimedwait(watched, 0):  # These were meant for the program.
            pass
        return child.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_as(status: int) -> NoReturn:
    """End as a child did: with its status or, if that is negative, by the same signal."""
    try:
        sys.stderr.flush()
    except OSError:  # Python would try again as it ends, and then end with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    raise SystemExit(_repeat_signal(status))


def _repeat_signal(status: int) -> int:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
