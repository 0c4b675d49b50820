"""Finds the ways of using a TPM that a program could do without, or do more cheaply.

A command goes together with the swaps that a resource manager made around it. What a program can
keep depends on where its process ends, and tpm2-tss marks the start of each by a probe.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from swtpm_timing.pricing import Work
from swtpm_timing.traces.reader import Record, context_work, with_swaps
from swtpm_timing.traces.tally import Group, Tally

_LOAD, _SAVE, _FLUSH = "TPM2_ContextLoad", "TPM2_ContextSave", "TPM2_FlushContext"
_SESSION = "TPM2_StartAuthSession"
_NOT_LOADED = 0x910
_PROBE_BYTES = 20  # the response to the device TCTI's first command
_MAX_KEPT = 1000  # of a process's commands, of processes and of keys
_KINDS = {
    **dict.fromkeys(("TPM2_Hash", "TPM2_HashSequenceStart"), "hashing"),
    **dict.fromkeys(("TPM2_SequenceUpdate", "TPM2_SequenceComplete"), "hashing"),
    **dict.fromkeys(("TPM_SHA1Start", "TPM_SHA1Update", "TPM_SHA1Complete"), "hashing"),
    **dict.fromkeys(("TPM2_EncryptDecrypt", "TPM2_EncryptDecrypt2"), "encryption"),
    **dict.fromkeys(("TPM2_GetRandom", "TPM_GetRandom"), "random"),
    **dict.fromkeys(("TPM2_GetCapability", "TPM_GetCapability", "TPM2_TestParms"), "capabilities"),
    _SESSION: "sessions",
}
_REPEATS = {"TPM2_CreatePrimary": "repeated-primary", "TPM2_Load": "repeated-load"}
# A process that sends only these, beside the commands that a finding removes, need not run at all.
_INCIDENTAL = {_LOAD, _SAVE, _FLUSH, _SESSION, "TPM2_GetCapability", "TPM2_ReadPublic"}
_KEYED_SEQUENCES = ("TPM2_HMAC_Start", "TPM2_MAC_Start", "TPM2_EventSequenceComplete")
_OF_THE_SYSTEM = ("firmware", "boot loader", "firmware and boot loader", "kernel")  # phases

_Unit = tuple[Group, ...]  # a command, and its swaps
_Step = tuple[_Unit, bool]  # and whether it makes or loads a key again


@dataclass
class Pattern:
    """`calls` are the program's own commands. Without the pattern, `sent` gives way to `added`."""

    calls: Counter[str] = field(default_factory=Counter)
    sent: Counter[Group] = field(default_factory=Counter)
    added: Counter[tuple[str, str]] = field(default_factory=Counter)  # swaps, by command and key
    phases: dict[str, None] = field(default_factory=dict)

    def add(self, own: Group, sent: Iterable[Group], phase: str, times: int) -> None:
        self.phases[phase] = None
        self.calls[own.first.command] += times
        for group in sent:
            self.sent[group] += times

    def works(self) -> list[tuple[Work, int]]:
        return [(group.work, count) for group, count in self.sent.items()]

    def added_works(self) -> list[tuple[Work, int]]:
        return [(context_work(*swap), count) for swap, count in self.added.items()]


class Patterns:
    """`tally` holds every command, and `found` those of each pattern."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.found: dict[str, Pattern] = {}
        self.phases: set[str] = set()
        self.is_managed = False  # whether any swap was one that only a resource manager makes
        self.repeated: dict[str, dict[object, Record]] = {}  # by pattern, the keys that came again
        self._keys: set[object] = set()
        self._is_again = False

    def add(self, records: Iterable[Record], tpm: str, phase: str) -> None:
        """Take the commands of one phase, on one of the run's TPMs."""
        self.phases.add(phase)
        groups = self.tally.adding(self._noting_keys(with_swaps(records), tpm), tpm)
        processes: Counter[tuple[_Step, ...]] = Counter()
        for process in _processes(self._steps(groups)):
            processes[process] += 1
            if len(processes) == _MAX_KEPT:
                self._note_all(processes, phase)
        self._note_all(processes, phase)

    def _noting_keys(self, records: Iterable[Record], tpm: str) -> Iterator[Record]:
        for record in records:
            self._is_again = False
            if record.command in _REPEATS and not record.rc and (record.key or record.template):
                key = tpm, record.command, record.key or record.template
                if key in self._keys:
                    self._is_again = True
                    self.repeated.setdefault(_REPEATS[record.command], {})[key] = record
                elif len(self._keys) < _MAX_KEPT:
                    self._keys.add(key)
            yield record

    def _note_all(self, processes: Counter[tuple[_Step, ...]], phase: str) -> None:
        for process, times in processes.items():
            firsts = [unit[0].first for unit, _ in process]
            is_firmware = any(one.command == "TPM2_SelfTest" or one.pcr == 0 for one in firsts)
            for unit, count in Counter(unit for unit, _ in process).items():
                self._note_unit(unit, phase, count * times)
            if not (phase in _OF_THE_SYSTEM or (is_firmware and not _is_probe(firsts[0]))):
                self._note_process(process, phase, times)
        processes.clear()

    def _note_unit(self, unit: _Unit, phase: str, times: int) -> None:
        own = unit[0]
        if unit[1:]:
            self._pattern("swapping").add(own, unit[1:], phase, times)
        if any(op.startswith("rsa_") for op in own.first.ops):
            name = "rsa-salt" if own.first.command == _SESSION else "rsa-key"
            self._pattern(name).add(own, [own], phase, times)

    def _note_process(self, process: tuple[_Step, ...], phase: str, times: int) -> None:
        units = [unit for unit, _ in process]
        kinds = list(_avoidable(process))
        needed = {
            kind
            for (own, *_), kind in zip(units, kinds, strict=True)
            if own.first.command not in _INCIDENTAL and not _is_probe(own.first)
        }
        if _is_probe(units[0][0].first) and len(needed) == 1 and (only := needed.pop()):
            for unit, kind in zip(units, kinds, strict=True):
                self._pattern(only).sent.update(unit * times)
                if kind == only:
                    self._pattern(only).add(unit[0], (), phase, times)
            return
        unswapped = 0  # commands that a session would have to be swapped around, if it were kept
        for unit, kind in zip(units, kinds, strict=True):
            if kind:
                self._pattern(kind).add(unit[0], unit, phase, times)
            if kind and kind in _REPEATS.values():
                self._pattern(kind).sent.subtract(unit[1:] * times)  # It is swapped as before.
                self._pattern(kind).added[_LOAD, unit[0].first.variant] += times
            if unit[0].first.command == _SESSION:
                for swap in (_LOAD, _SAVE) if kind and self.is_managed else ():
                    self._pattern("sessions").added[swap, "session"] += unswapped * times
                unswapped = 0
            elif unit[0].first.command == _FLUSH and kinds.count("sessions"):
                is_of_session = not self.is_managed or unit[-1].first.rc == _NOT_LOADED
                self._pattern("sessions").sent.update(unit * times * is_of_session)
            else:
                unswapped += not unit[1:]

    def _pattern(self, name: str) -> Pattern:
        return self.found.get(name) or self.found.setdefault(name, Pattern())

    def _steps(self, commands: Iterable[Group]) -> Iterator[_Step]:
        """Yield each of the program's commands, followed by its swaps.

        Linux sends loads, the command, and then saves, with a flush after an object's.
        """
        own: Group | None = None
        swaps: list[Group] = []
        loads: list[Group] = []
        last_saved = is_again = False
        for one in commands:
            command = one.first.command
            is_save = command == _SAVE
            if command == _LOAD:
                loads.append(one)
            elif own and not loads and (is_save or (command == _FLUSH and last_saved)):
                self.is_managed |= not is_save or one.first.rc == _NOT_LOADED
                swaps.append(one)
            else:
                if own:
                    yield (own, *swaps), is_again
                # A save right after the loads follows the program's own load, or is its own save.
                own, swaps = (loads.pop(), [*loads, one]) if is_save and loads else (one, loads)
                loads, is_again = [], self._is_again
            last_saved = is_save and one.first.rc == 0
        if own:
            yield (own, *swaps), is_again
        yield from (((load,), False) for load in loads)


def _is_probe(record: Record) -> bool:
    return record.command == "TPM2_GetRandom" and record.out_bytes == _PROBE_BYTES


def _processes(steps: Iterable[_Step]) -> Iterator[tuple[_Step, ...]]:
    process: list[_Step] = []
    for step in steps:
        if process and (_is_probe(step[0][0].first) or len(process) == _MAX_KEPT):
            yield tuple(process)
            process = []
        process.append(step)
    if process:
        yield tuple(process)


def _avoidable(process: tuple[_Step, ...]) -> Iterator[str | None]:
    """Yield for each command the pattern that it is part of, or None if the process needs it."""
    is_keyed = any(unit[0].first.command in _KEYED_SEQUENCES for unit, _ in process)
    seen: set[object] = set()
    has_ended_session = False
    for (own, *swaps), is_again in process:
        first = own.first
        kind = _REPEATS[first.command] if is_again else _KINDS.get(first.command)
        if first.rc or _is_probe(first) or (kind == "hashing" and is_keyed):
            kind = None
        elif kind in ("capabilities", "sessions", "encryption"):  # The first of each is needed.
            key = kind if kind == "encryption" else own
            is_needed = key not in seen or (kind != "encryption" and own.merged_counts)
            seen.add(key)
            if is_needed or (kind == "sessions" and not has_ended_session):
                kind = None
        if first.command == _SESSION:
            has_ended_session = False
        has_ended_session |= first.command == _FLUSH or any(one.first.rc for one in swaps)
        yield kind
