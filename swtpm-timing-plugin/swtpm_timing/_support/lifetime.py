"""Folders and processes that end with this process, even if it is killed."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from swtpm_timing._support import undo

_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_FROM_THE_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {
    *_FROM_THE_KEYBOARD,
    *(signal.SIGHUP, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2),
}
_prctl = ctypes.CDLL(None).prctl


def end_with_parent() -> None:
    """For `preexec_fn`. The child is killed when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="swtpm-timing-"))

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():  # A process that was being killed has written one more file.
            time.sleep(0.2)
            shutil.rmtree(folder, ignore_errors=True)

    with undo.on_failure(remove):
        yield folder
        remove()


def run_in_our_place(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run a program with our open files, pass signals on to it, and return its status."""
    watched = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def in_child() -> None:
        end_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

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
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status if status >= 0 else 128 - status)
