"""Defers Ctrl-C until a moment when no response is on its way, and no handle can be lost."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from swtpm_timing._support.messages import Progress

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stop(BaseException):
    pass


@contextmanager
def deferred(progress: Progress) -> Iterator[Callable[[], None]]:
    """Yield a function that unwinds the block if a signal has come. The signal then takes effect.

    A second Ctrl-C is deferred too, so it cannot cut the clean-up short.
    """
    received: list[int] = []

    def note(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        with suppress(OSError, RuntimeError):  # the terminal is gone, or is being written to
            progress("Stopping: waiting for the TPM, then removing the keys (Ctrl-\\ leaves them)")

    def stop_if_asked() -> None:
        if received:
            raise _Stop

    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, note) for number in heeded}
    try:
        with suppress(_Stop):
            yield stop_if_asked
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt
