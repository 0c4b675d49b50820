"""Sorts a run's commands by usage pattern, for the findings to price.

A command goes together with the swaps that a resource manager made around it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from swtpm_timing.pricing import Work
from swtpm_timing.traces.batches import Batch, Group, batches
from swtpm_timing.traces.reader import Record

_LOAD, _SAVE, _FLUSH = "TPM2_ContextLoad", "TPM2_ContextSave", "TPM2_FlushContext"
_SWAPS = {_LOAD, _SAVE, _FLUSH}
_UNITS_AT_ONCE = 20_000
_NOT_LOADED = 0x910
_TCTI_PROBE_BYTES = 20  # the response to the device TCTI's first command
_PATTERNS = {
    **dict.fromkeys(("TPM2_Hash", "TPM2_HashSequenceStart"), "hashing"),
    **dict.fromkeys(("TPM2_SequenceUpdate", "TPM2_SequenceComplete"), "hashing"),
    **dict.fromkeys(("TPM_SHA1Start", "TPM_SHA1Update", "TPM_SHA1Complete"), "hashing"),
    **dict.fromkeys(("TPM2_EncryptDecrypt", "TPM2_EncryptDecrypt2"), "encryption"),
    **dict.fromkeys(("TPM2_GetRandom", "TPM_GetRandom"), "random"),
    **dict.fromkeys(("TPM2_GetCapability", "TPM_GetCapability", "TPM2_TestParms"), "capabilities"),
    **dict.fromkeys(("TPM2_Load", "TPM_LoadKey2"), "repeated-load"),
    "TPM2_StartAuthSession": "sessions",
}
# Of these, the first of each kind is needed.
_ONCE = ("capabilities", "repeated-load", "sessions", "repeated-primary")


@dataclass
class _Sum:
    """Prices are linear in sizes, so commands of one kind are priced at their mean size."""

    count: int = 0
    in_bytes: int = 0
    out_bytes: int = 0
    ops: Counter[str] = field(default_factory=Counter)


@dataclass
class Pattern:
    """The commands of one usage pattern. `calls` are the program's own, without swaps."""

    calls: Counter[str] = field(default_factory=Counter)
    phases: dict[str, None] = field(default_factory=dict)
    _sums: dict[tuple[str, str, int], _Sum] = field(default_factory=dict)

    def add(self, own: Group, sent: Iterable[Group], phase: str, times: int) -> None:
        self.phases[phase] = None
        self.calls[own.command] += times
        for record in (group.example for group in sent):
            key = record.command, record.variant, record.rc
            one = self._sums.get(key) or self._sums.setdefault(key, _Sum())
            one.count += times
            one.in_bytes += record.in_bytes * times
            one.out_bytes += record.out_bytes * times
            for op, count in record.ops.items():
                one.ops[op] += count * times

    def works(self) -> Iterator[tuple[Work, int]]:
        for (command, variant, rc), one in self._sums.items():
            ops = {op: round(total / one.count) for op, total in one.ops.items()}
            sizes = round(one.in_bytes / one.count), round(one.out_bytes / one.count)
            yield Work(command, *sizes, ops, variant, rc), one.count


class Patterns:
    """`everything` holds each command, and `found` those of each pattern."""

    def __init__(self) -> None:
        self.everything = Pattern()
        self.found: dict[str, Pattern] = {}
        self.is_managed = False  # whether any swap was one that only a resource manager makes
        self._seen: set[tuple[object, ...]] = set()

    def add(self, records: Iterable[Record], tpm: str, phase: str) -> None:
        """Take the commands of one phase, on one of the run's TPMs."""
        self.add_batches(batches(records), tpm, phase)

    def add_batches(self, some: Iterable[Batch], tpm: str, phase: str) -> None:
        units = self._units(chain.from_iterable(map(Batch.in_order, some)))
        while counted := Counter(islice(units, _UNITS_AT_ONCE)):
            for unit, times in counted.items():
                self._note(unit if isinstance(unit, tuple) else (unit,), times, tpm, phase)

    def _note(self, unit: tuple[Group, ...], times: int, tpm: str, phase: str) -> None:
        own, record = unit[0], unit[0].example
        self.everything.add(own, unit, phase, times)
        if unit[1:]:
            self._pattern("swapping").add(own, unit[1:], phase, times)
        name = "repeated-primary" if record.template else _PATTERNS.get(record.command)
        if name and not (record.rc or (name == "random" and record.out_bytes == _TCTI_PROBE_BYTES)):
            sizes = record.in_bytes, record.out_bytes
            key = tpm, record.command, record.template, record.variant, sizes
            is_needed = name in _ONCE and key not in self._seen
            if is_needed:
                self._seen.add(key)
            if times > is_needed:
                self._pattern(name).add(own, unit, phase, times - is_needed)
        if any(op.startswith("rsa_") for op in record.ops):
            name = "rsa-salt" if own.command == "TPM2_StartAuthSession" else "rsa-key"
            self._pattern(name).add(own, [own], phase, times)

    def _pattern(self, name: str) -> Pattern:
        return self.found.get(name) or self.found.setdefault(name, Pattern())

    def _units(self, commands: Iterable[Group]) -> Iterator[Group | tuple[Group, ...]]:
        """Yield each of the program's commands: alone, or followed by its swaps.

        Linux sends loads, the command, and then saves, with a flush after an object's.
        """
        own: Group | None = None
        swaps: list[Group] = []
        loads: list[Group] = []
        last_saved = False
        for one in commands:
            if one.command not in _SWAPS and not (swaps or loads):
                if own:
                    yield own
                own, last_saved = one, False
                continue
            is_save = one.command == _SAVE
            if one.command == _LOAD:
                loads.append(one)
            elif own and not loads and (is_save or (one.command == _FLUSH and last_saved)):
                self.is_managed |= not is_save or one.example.rc == _NOT_LOADED
                swaps.append(one)
            else:
                if own:
                    yield own, *swaps
                # A save right after the loads follows the program's own load, or is its own save.
                own, swaps = (loads.pop(), [*loads, one]) if is_save and loads else (one, loads)
                loads = []
            last_saved = is_save and one.example.rc == 0
        if own:
            yield own, *swaps
        yield from loads
