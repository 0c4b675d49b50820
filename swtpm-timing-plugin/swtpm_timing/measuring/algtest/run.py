"""What one run of the tool found, whichever form it was kept in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from swtpm_timing.errors import InputError
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.tpm.identity import Chip

MAX_MS = 3.6e6
ALGTEST = "tpm2-algtest"


@dataclass(frozen=True)
class Result:
    """The calls of one test that succeeded. Only detail/ has their `samples_ms`."""

    mean_ms: float
    count: int
    samples_ms: Sequence[float] = ()


@dataclass
class Run:
    """`failed` are the tests that never succeeded; `unknown` those whose names were not known.

    `properties` and `lists` are the chip's answers to TPM2_GetCapability. Only detail/ has them.
    """

    chip: Chip = field(default_factory=lambda: Chip("2.0"))
    results: dict[Test, Result] = field(default_factory=dict)
    failed: list[Test] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    properties: dict[str, int] = field(default_factory=dict)
    lists: dict[str, list[str]] = field(default_factory=dict)
    tool: str = ALGTEST

    def add(self, test: Test, result: Result, place: str) -> None:
        if test in self.results or test in self.failed:
            raise InputError(f"{place}: {test} is given twice; import one run at a time")
        if result.count:
            self.results[test] = result
        else:
            self.failed.append(test)
