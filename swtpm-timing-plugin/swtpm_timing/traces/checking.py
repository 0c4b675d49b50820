"""Finds out from a trace whether a chip would have refused any of its commands."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from swtpm_timing.profiles import Profile, abilities
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.traces.reader import Record

_NOUNS = {"algorithms": "", "curves": "the curve ", "key_sizes": "", "pcr_banks": "a PCR bank of "}


class Need(NamedTuple):
    """`kind` is a table of a persona. Only a limit has a `size`."""

    kind: str
    name: str
    size: int = 0

    def is_met(self, persona: Persona) -> bool | None:
        if self.kind == "limits":
            return persona.has_room(self.name, self.size)
        return persona.has(self.kind, self.name)


@dataclass(frozen=True)
class Finding:
    """A need of one command that a chip does not meet, or may not. `seq` is its first place."""

    command: str
    kind: str
    name: str
    reason: str
    count: int
    trace: str
    seq: int


@dataclass(frozen=True)
class Verdict:
    """`works` is None if nothing is refused, but there are `unknown` needs or other `doubts`."""

    profile: str
    works: bool | None
    refused: list[Finding]
    unknown: list[Finding]
    doubts: list[str]


def needs_of(record: Record) -> Iterator[Need]:
    """Yield what a TPM 2.0 command needed. Without `needs`, its name and variant still say some."""
    if record.command.startswith("TPM2_0x") and record.rc and not record.refused:
        return  # swtpm refused it too. OVMF sends one, to see whether this is a TPM 1.2.
    yield Need("commands", record.command)
    if record.command != "TPM2_ContextLoad":  # libtpms's contexts are larger than a chip's
        yield Need("limits", "max_command_size", record.in_bytes)
    if record.command == "TPM2_TestParms":  # a question, to which no is an answer
        return
    found: list[Need] = []
    if record.needs:
        found += [Need(k, name) for k in abilities.KINDS for name in getattr(record.needs, k)]
        found += [Need("limits", *limit) for limit in record.needs.limits.items()]
    # The variant also names keys that were made before the trace began. That of a sequence is
    # whichever hash did most, and an event is hashed with all of libtpms's.
    for part in record.variant.split(":") if record.command != "TPM2_SequenceUpdate" else ():
        kinds = ("algorithms", "curves", "key_sizes")
        found += [Need(kind, part) for kind in kinds if part in abilities.named(kind)][:1]
    yield from dict.fromkeys(found)


@dataclass
class _Alike:
    """Commands that need the same."""

    first: Record
    trace: str
    count: int = 0
    charged_ms: float = 0.0

    @cached_property
    def needs(self) -> list[Need]:
        return list(needs_of(self.first))


class Demands:
    """All that the commands of some traces needed."""

    def __init__(self) -> None:
        self.is_cut_off = False
        self._groups: dict[tuple[str, str, int, bytes], _Alike] = {}

    def add(self, records: Iterable[Record], trace: str) -> None:
        for record in records:
            key = record.command, record.variant, record.in_bytes, msgspec.json.encode(record.needs)
            group = self._groups.get(key) or self._groups.setdefault(key, _Alike(record, trace))
            group.count += 1
            group.charged_ms += record.charged_ms

    @property
    def has_asked(self) -> bool:
        """Whether the program asked what the TPM has, so that it may act otherwise on another."""
        return any(key[0] in ("TPM2_GetCapability", "TPM2_TestParms") for key in self._groups)

    def charged_in_vain(self, persona: Persona) -> float:
        """Return the milliseconds charged for commands that ran, and that the chip would refuse."""
        return sum(
            group.charged_ms
            for group in self._groups.values()
            if not group.first.refused and any(n.is_met(persona) is False for n in group.needs)
        )

    def verdict(self, profile: Profile) -> Verdict:
        if not profile.persona:
            return Verdict(profile.name, None, [], [], ["the chip's abilities are not known"])
        is_old = any(group.first.needs is None for group in self._groups.values())
        causes = {
            "the trace holds no command": not self._groups,
            "the trace ends before its run did": self.is_cut_off,
            "the trace is from a release that did not record all that commands need": is_old,
        }
        doubts = [cause for cause, applies in causes.items() if applies]
        refused, unknown = (self._findings(profile.persona, answer) for answer in (False, None))
        works = False if refused else None if unknown or doubts else True
        return Verdict(profile.name, works, refused, unknown, doubts)

    def _findings(self, persona: Persona, answer: bool | None) -> list[Finding]:
        """Needs that differ only in size make one finding, with the size of the first."""
        findings: dict[tuple[str, str, str], Finding] = {}
        for group in self._groups.values():
            for need in (need for need in group.needs if need.is_met(persona) is answer):
                key = group.first.command, need.kind, need.name
                place = group.trace, group.first.seq
                first = findings.get(key) or Finding(*key, _reason(need, persona), 0, *place)
                findings[key] = replace(first, count=first.count + group.count)
        return list(findings.values())


def _reason(need: Need, persona: Persona) -> str:
    """Say why a need is not met, or why that is not known."""
    is_known = need.is_met(persona) is not None
    if need.kind == "limits":
        most = persona.values[need.name] if is_known else "not known"
        return f"it needs {need.size} bytes, and the chip's {need.name} is {most}"
    thing = _NOUNS.get(need.kind, "") + need.name
    return (
        f"the chip lacks {thing}" if is_known else f"it is not known whether the chip has {thing}"
    )
