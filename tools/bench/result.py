from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One figure, on stock swtpm (None where that means nothing) and on a timed one."""

    name: str
    stock: float | None
    timed: float
    unit: str
    target: str
    met: bool
