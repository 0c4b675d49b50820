"""`tpm-phase` and `tpm-metric`, with which a program marks its phases and reports its figures."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from swtpm_timing._support import lifetime
from swtpm_timing._support.messages import printable
from swtpm_timing.errors import Error

PROGRAM = Path(__file__).with_name("tpm-phase")
FIRST_PHASE = "main"
MAX_MARK_BYTES = 200


@dataclass(frozen=True)
class Mark:
    """`number` is a metric's value, a phase's operations or 0, or the status at "exit"."""

    kind: str = "trusted"
    number: float = 0
    name: str = FIRST_PHASE
    time: float = field(default_factory=time.time)

    @classmethod
    def parse(cls, line: bytes) -> "Mark":
        kind, number, name, *_ = [*printable(line.decode(errors="replace")).split(" ", 2), "", ""]
        with suppress(ValueError):
            if kind in ("trusted", "baseline", "metric", "exit") and math.isfinite(float(number)):
                return cls(kind, float(number), name)
        raise Error(f"{name!r:.80} has no valid number: {number!r:.40}")

    @property
    def operations(self) -> int | None:
        return round(self.number) if self.number >= 1 else None


def install(folder: Path) -> None:
    """Put both into a folder of programs on this host."""
    Path(shutil.copyfile(PROGRAM, folder / PROGRAM.name)).chmod(0o755)
    (folder / "tpm-metric").symlink_to(PROGRAM.name)


@contextmanager
def listening(folder: Path, settle: Callable[[], None]) -> Iterator[list[Mark]]:
    """Yield a list that gets the marks of a program whose TPM_PHASE_FOLDER is `folder`."""
    marks = [Mark(time=0)]
    for name in ("marks", "answers"):
        os.mkfifo(folder / name, 0o600)

    def answer() -> None:
        while line := lines.readline().strip():
            settle()
            with suppress(Error):
                marks.append(Mark.parse(line[:MAX_MARK_BYTES]))
            answers.write(b"\n")

    with (folder / "marks").open("r+b", 0) as lines, (folder / "answers").open("r+b", 0) as answers:
        thread = lifetime.thread_without_signals(answer)
        try:
            yield marks
        finally:
            lines.write(b"\n\n")
            thread.join()
