"""Sets two runs of a workload side by side, command by command, under every shipped profile."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from swtpm_timing import profiles
from swtpm_timing.traces import Record, reprice
from tools.chroots.stacks.stack import OPTIONS
from tools.chroots.stacks.workload import Part, Steps

TOLERANCE = 0.01

_TPM_RC_RETRY = 0x922
# A saved context is in the TPM's own format, and a signature may be a byte short by chance.
_OF_NO_FIXED_SIZE = ("TPM2_ContextSave", "TPM2_ContextLoad", "TPM2_Sign")


@dataclass
class Difference:
    """How many commands were compared, and the largest difference in charge, as a fraction."""

    commands: int = 0
    worst: float = 0.0
    where: str = ""


@dataclass
class Comparison:
    """`resized` is for commands whose messages were of other sizes, and so were not the same."""

    same: Difference = field(default_factory=Difference)
    resized: Difference = field(default_factory=Difference)
    problems: list[str] = field(default_factory=list)

    def add(self, part: Part, reference: Steps, other: Steps) -> None:
        self._check_live_charges(part, [record for step in other.values() for record in step])
        pairs = list(self._pairs(reference, other))
        kinds = [self._kind(*pair) for pair in pairs]
        for kind in kinds:
            kind.commands += 1
        for profile in map(profiles.find, profiles.names()):
            if profile.tpm_version not in (None, part.tpm_version):
                continue
            ours = reprice((first for _, first, _ in pairs), profile, OPTIONS)
            theirs = reprice((second for _, _, second in pairs), profile, OPTIONS)
            for kind, first, second in zip(kinds, ours, theirs, strict=True):
                gap = abs(first.charged_ms - second.charged_ms)
                if gap and (share := gap / max(first.charged_ms, second.charged_ms)) > kind.worst:
                    kind.worst, kind.where = share, f"{first.command} under {profile.name}"

    @property
    def failures(self) -> list[str]:
        too_far = [f"{self.same.where} differs by {self.same.worst:.1%}"]
        return self.problems + (too_far if self.same.worst > TOLERANCE else [])

    def _check_live_charges(self, part: Part, records: list[Record]) -> None:
        """Repricing stands for the other stack's plugin only if both give the same charges."""
        again = reprice(records, profiles.find(part.profile), OPTIONS)
        for live, repriced in zip(records, again, strict=True):
            if abs(live.charged_ms - repriced.charged_ms) > 1e-5:
                self.problems.append(f"the two plugins price the same {live.command} differently")

    def _pairs(self, reference: Steps, other: Steps) -> Iterator[tuple[str, Record, Record]]:
        for step in reference:
            ours, theirs = list(_as_one_try(reference[step])), list(_as_one_try(other[step]))
            if _outline(ours) == _outline(theirs):
                yield from ((step, *pair) for pair in zip(ours, theirs, strict=True))
            elif any(record.rc for record in theirs) or not any(record.rc for record in ours):
                # Otherwise it is an algorithm that only the other stack has.
                self.problems.append(f"{step}: {_outline(ours)} became {_outline(theirs)}")

    def _kind(self, step: str, first: Record, second: Record) -> Difference:
        resized = (first.in_bytes, first.out_bytes) != (second.in_bytes, second.out_bytes)
        if resized and first.command in _OF_NO_FIXED_SIZE:
            kind, same_work = self.resized, _beside_blocks(first) == _beside_blocks(second)
        else:
            kind, same_work = self.same, first.ops == second.ops
        if not same_work:
            self.problems.append(f"{step}: {first.command}'s {first.ops} became {second.ops}")
        return kind


def _as_one_try(records: Iterable[Record]) -> Iterator[Record]:
    """Join a command to its repetition, and leave out how long the host happened to idle.

    libtpms 0.9 answers TPM_RC_RETRY once after a start-up; 0.10 does the same work and goes on.
    """
    ops: Counter[str] = Counter()
    for record in records:
        ops.update(record.ops)
        if record.rc != _TPM_RC_RETRY:
            yield replace(record, ops=dict(ops), idle_ms=0.0)
            ops.clear()


def _outline(records: Iterable[Record]) -> list[str]:
    return [f"{record.command} {record.variant} {record.rc:#x}" for record in records]


def _beside_blocks(record: Record) -> dict[str, int]:
    return {op: count for op, count in record.ops.items() if not op.endswith("_block")}
