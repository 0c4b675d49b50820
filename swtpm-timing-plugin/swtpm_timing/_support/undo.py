"""Takes back a change of several steps unless all of them succeed."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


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
