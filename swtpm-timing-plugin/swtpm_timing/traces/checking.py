"""Finds out from a trace whether a chip would have refused any of its commands."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from swtpm_timing.profiles import Profile, abilities
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.traces.reader import Needs, Record

_NOUNS = {"algorithms": "", "curves": "the curve ", "key_sizes": "", "pcr_banks": "a PCR bank of "}
_BAD_HEADER = (0x01E, 0x084, 0x142)  # what libtpms answers to a wrong tag or length
# Where a chip's room is not known, it has at least what these properties promise.
_AT_LEAST = {
    "persistent_keys": "hr_persistent_min",
    "counters": "nv_counters_max",
    "nv_bytes": "nv_index_max",
}
_NEED_ROOM = ("TPM2_EvictControl", "TPM2_NV_DefineSpace", "TPM2_ContextSave")
_UNITS = {"persistent_keys": "persistent keys", "counters": "counters", "context_gap_max": "saves"}


class Need(NamedTuple):
    """`kind` is a table of a persona. Only a limit has a `size`.

    A need `is_implied` if the command does not name it, but uses a key that has it. A persona lets
    that pass, since the key is already there, but the chip may not have been able to hold the key.
    """

    kind: str
    name: str
    size: int = 0
    is_implied: bool = False

    def is_met(self, persona: Persona) -> bool | None:
        if self.kind == "limits":
            least = _AT_LEAST.get(self.name, "")
            has_room = persona.has_room(self.name, self.size)
            return (persona.has_room(least, self.size) or None) if has_room is None else has_room
        has = persona.has(self.kind, self.name)
        return (has or None) if self.is_implied else has


@dataclass(frozen=True)
class UnmetNeed:
    """A need of one command that a chip does not meet, or may not. `seq` is its first place."""

    command: str
    kind: str
    name: str
    reason: str
    count: int
    trace: str
    seq: int


@dataclass(frozen=True)
class ChipVerdict:
    """`works` is None if nothing is refused, but there are `unknown` needs or other `doubts`."""

    profile: str
    works: bool | None
    refused: list[UnmetNeed]
    unknown: list[UnmetNeed]
    doubts: list[str]


def needs_of(record: Record) -> Iterator[Need]:
    """Yield what a TPM 2.0 command needed. In an old trace, only its name and variant tell."""
    has_bad_header = record.rc in _BAD_HEADER and not record.ops and record.needs == Needs()
    is_malformed = has_bad_header or record.command.startswith("TPM2_0x")
    if is_malformed and record.rc and not record.refused:
        return  # Every TPM 2.0 refuses it. OVMF sends one to find out whether this is a TPM 1.2.
    yield Need("commands", record.command)
    if record.command != "TPM2_ContextLoad":  # libtpms's contexts are larger than a chip's
        yield Need("limits", "max_command_size", record.in_bytes)
    if record.command == "TPM2_TestParms":  # it may fail harmlessly
        return
    named: list[Need] = []
    if record.needs:
        named += [Need(k, name) for k in abilities.KINDS for name in getattr(record.needs, k)]
        named += [Need("limits", *limit) for limit in record.needs.limits.items()]
    yield from named
    # A sequence's variant may be any hash: libtpms hashes an event with all that it has.
    parts = record.variant.split(":") if record.command != "TPM2_SequenceUpdate" else ()
    for part in (part for part in parts if part != "null"):  # "null" is RSA without padding
        for kind in ("algorithms", "curves", "key_sizes"):
            if part in abilities.named(kind) and Need(kind, part) not in named:
                yield Need(kind, part, is_implied=record.needs is not None)
                break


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
        self.has_room_needs = True  # Release 0.1.0's traces lack them, as do a real TPM's.
        self._groups: dict[tuple[object, ...], _Alike] = {}

    def add(self, records: Iterable[Record], trace: str) -> None:
        for record in records:
            needs = msgspec.json.encode(record.needs)
            key = record.command, record.variant, record.in_bytes, record.rc, record.refused, needs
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

    def verdict(self, profile: Profile) -> ChipVerdict:
        if not profile.persona:
            return ChipVerdict(profile.name, None, [], [], ["the chip's abilities are not known"])
        is_old = any(group.first.needs is None for group in self._groups.values())
        is_old |= not self.has_room_needs and any(key[0] in _NEED_ROOM for key in self._groups)
        causes = {
            "the trace holds no command": not self._groups,
            "the trace ends before its run did": self.is_cut_off,
            "the trace did not record all that commands need": is_old,
        }
        doubts = [cause for cause, applies in causes.items() if applies]
        refused, unknown = (self._findings(profile.persona, answer) for answer in (False, None))
        works = False if refused else None if unknown or doubts else True
        return ChipVerdict(profile.name, works, refused, unknown, doubts)

    def _findings(self, persona: Persona, answer: bool | None) -> list[UnmetNeed]:
        """Needs that differ only in size make one finding, with the size of the first."""
        findings: dict[tuple[str, str, str], UnmetNeed] = {}
        for group in self._groups.values():
            for need in (need for need in group.needs if need.is_met(persona) is answer):
                key = group.first.command, need.kind, need.name
                place = group.trace, group.first.seq
                first = findings.get(key) or UnmetNeed(*key, _reason(need, persona), 0, *place)
                findings[key] = replace(first, count=first.count + group.count)
        return list(findings.values())


def _reason(need: Need, persona: Persona) -> str:
    """Say why a need is not met, or why it may not be."""
    is_known = need.is_met(persona) is not None
    if need.kind == "limits":
        most = persona.values.get(need.name, "not known")
        unit = _UNITS.get(need.name, "bytes")
        return f"it needs room for {need.size} {unit}, and the chip's {need.name} is {most}"
    thing = _NOUNS.get(need.kind, "") + need.name
    if need.is_implied and persona.has(need.kind, need.name) is False:
        return f"it uses a key with {thing}, which the chip lacks"
    return (
        f"the chip lacks {thing}" if is_known else f"it is not known whether the chip has {thing}"
    )
