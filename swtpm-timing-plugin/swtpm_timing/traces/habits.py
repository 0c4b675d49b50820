"""Sorts a run's commands by the habit that they come from, for the findings to price.

A command goes together with the swaps that a resource manager made around it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from swtpm_timing.pricing import Work
from swtpm_timing.traces.reader import Record

_LOAD, _SAVE, _FLUSH = "TPM2_ContextLoad", "TPM2_ContextSave", "TPM2_FlushContext"
_NOT_LOADED = 0x910
_TCTI_PROBE_BYTES = 20  # the response to the device TCTI's first command
_HABITS = {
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
class Habit:
    """What would not be sent without it. `calls` are the program's own commands, without swaps."""

    calls: Counter[str] = field(default_factory=Counter)
    phases: dict[str, None] = field(default_factory=dict)
    _sums: dict[tuple[str, str, int], _Sum] = field(default_factory=dict)

    def add(self, records: Iterable[Record], phase: str) -> None:
        self.phases[phase] = None
        for record in records:
            key = record.command, record.variant, record.rc
            one = self._sums.get(key) or self._sums.setdefault(key, _Sum())
            one.count += 1
            one.in_bytes += record.in_bytes
            one.out_bytes += record.out_bytes
            for op, count in record.ops.items():
                one.ops[op] += count

    def works(self) -> Iterator[tuple[Work, int]]:
        for (command, variant, rc), one in self._sums.items():
            ops = {op: round(total / one.count) for op, total in one.ops.items()}
            sizes = round(one.in_bytes / one.count), round(one.out_bytes / one.count)
            yield Work(command, *sizes, ops, variant, rc), one.count


class Habits:
    """`everything` holds each command, and `found` those of each habit."""

    def __init__(self) -> None:
        self.everything = Habit()
        self.found: dict[str, Habit] = {}
        self.is_managed = False  # whether any swap was one that only a resource manager makes
        self._seen: set[tuple[object, ...]] = set()

    def add(self, records: Iterable[Record], tpm: str, phase: str) -> None:
        """Take the commands of one phase, on one of the run's TPMs."""
        for own, swaps in self._units(records):
            self.everything.add([own, *swaps], phase)
            self.everything.calls[own.command] += 1
            if swaps:
                self._note("swapping", own, swaps, phase)
            if name := self._habit_of(own, tpm):
                self._note(name, own, [own, *swaps], phase)
            if any(op.startswith("rsa_") for op in own.ops):
                self._note(
                    "rsa-salt" if own.command == "TPM2_StartAuthSession" else "rsa-key",
                    own,
                    [own],
                    phase,
                )

    def _note(self, name: str, own: Record, records: list[Record], phase: str) -> None:
        habit = self.found.get(name) or self.found.setdefault(name, Habit())
        habit.calls[own.command] += 1
        habit.add(records, phase)

    def _habit_of(self, record: Record, tpm: str) -> str | None:
        name = "repeated-primary" if record.template else _HABITS.get(record.command)
        if record.rc or (name == "random" and record.out_bytes == _TCTI_PROBE_BYTES):
            return None
        key = (
            tpm,
            record.command,
            record.template,
            record.variant,
            record.in_bytes,
            record.out_bytes,
        )
        if name in _ONCE and key not in self._seen:
            self._seen.add(key)
            return None
        return name

    def _units(self, records: Iterable[Record]) -> Iterator[tuple[Record, list[Record]]]:
        """Linux sends loads, the command, and then saves, with a flush after an object's."""
        own: Record | None = None
        swaps: list[Record] = []
        loads: list[Record] = []
        last_saved = False
        for record in records:
            is_save = record.command == _SAVE
            if record.command == _LOAD:
                loads.append(record)
            elif own and not loads and (is_save or (record.command == _FLUSH and last_saved)):
                self.is_managed |= not is_save or record.rc == _NOT_LOADED
                swaps.append(record)
            else:
                if own:
                    yield own, swaps
                # A save right after the loads follows the program's own load, or is its own save.
                own, swaps = (
                    (loads.pop(), [*loads, record]) if is_save and loads else (record, loads)
                )
                loads = []
            last_saved = is_save and record.rc == 0
        if own:
            yield own, swaps
        yield from ((record, []) for record in loads)
