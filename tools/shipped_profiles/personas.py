"""The shipped personas, made from the files that `profiles/measurements/README.md` describes."""

import csv
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import msgspec

from swtpm_timing._support.formats import Table
from swtpm_timing.errors import InputError
from swtpm_timing.measuring.algtest import importing
from swtpm_timing.measuring.fitting.library import MeasuredChip
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import Abilities, Items, Persona, Properties, read_persona

FILE_NAME = "capabilities.jsonl"

_PC_CLIENT = "what the TCG's PC Client Platform TPM Profile requires"
_REQUIRED = {
    "algorithms": "rsa ecc sha256 aes cfb hmac keyedhash rsassa rsapss oaep ecdsa ecdh",
    "curves": "p256",
    "key_sizes": "rsa2048 aes128",
    "pcr_banks": "sha256",
}
_RUNS_ON = "Infineon/eltt2 issue 15, of Infineon's chips of revision 1.16"
_DIGEST_SALT_BYTES = 32


class Report(msgspec.Struct, frozen=True):
    """What one or more runs of tpm2-algtest found. README.md beside the file has the fields."""

    chip: str
    runs: int
    properties: dict[str, int]
    commands: list[str]
    algorithms: list[str]
    curves: list[str]
    active_pcr_banks: list[str]
    key_sizes: list[str]
    tried_rsa3072: bool

    def persona(self, source: str) -> Persona:
        tried = (*importing.TRIED, *["rsa3072"] * self.tried_rsa3072)
        sizes = importing.key_sizes(self.key_sizes, tried, self.properties)
        # A bank that no machine had in use may be there all the same.
        banks = dict.fromkeys(self.active_pcr_banks, True)
        lists = {
            "commands": Abilities.only(self.commands, source),
            "algorithms": Abilities.only(self.algorithms, source),
            "curves": Abilities.only(self.curves, source),
            "key_sizes": Abilities(sizes, False, "derived", source),
            "pcr_banks": Abilities(banks, False, "measured", source),
        }
        return Persona.of(lists, self.properties, source)


def reports_in(folder: Path) -> dict[str, list[Report]]:
    """Return each chip's reports, with one for each run."""
    found: defaultdict[str, list[Report]] = defaultdict(list)
    for report in msgspec.json.Decoder(Report).decode_lines((folder / FILE_NAME).read_bytes()):
        found[report.chip] += [report] * report.runs
    return dict(found)


def _agreed(runs: Sequence[Persona]) -> Persona:
    """Combine runs of one firmware. What they differ on is unknown, unless most of them lack it."""

    def answer(kind: str, name: str) -> bool | None:
        answers = [run.has(kind, name) for run in runs]
        if answers.count(False) > answers.count(True):
            return False
        return True if True in answers and False not in answers else None

    lists = {}
    for kind in abilities.KINDS:
        if each := [run.lists[kind] for run in runs if kind in run.lists]:
            mentioned = {name for one in each for name in one.known}
            names = sorted(mentioned, key=partial(abilities.number_of, kind))
            lists[kind] = replace(each[0], known={name: answer(kind, name) for name in names})
    return replace(runs[0], lists=lists)


class Facts:
    """All that is known of the chips' abilities."""

    def __init__(self, folder: Path) -> None:
        self._reports = reports_in(folder)
        self._file = Table.read(folder / "chip-facts.toml", 1)
        with (folder / "variable-properties.csv").open(encoding="utf-8") as file:
            self._variable = list(csv.DictReader(file))

    def persona_of(self, chip: MeasuredChip) -> Persona | None:
        if chip.what_if:
            return None
        persona = self._of_dumps(chip) if chip.name in self._reports else _of_benchmark(chip)
        sources = self._file.table("sources")

        def source_of(entry: Table) -> str:
            name = entry.text("source")
            return sources.text(name) if name in sources else name

        for fact in self._file.tables("facts"):
            if any(fnmatchcase(chip.name, pattern) for pattern in fact.texts("chips")):
                persona = read_persona(fact.table("persona"), persona, source_of) or persona
        return self._for_a_pc(persona) if chip.is_for_pcs else persona

    def _of_dumps(self, chip: MeasuredChip) -> Persona:
        reports, credit = self._reports[chip.name], chip.credit
        persona = _agreed([report.persona(credit) for report in reports])
        rows = [row for row in self._variable if row["chip"] == chip.name]
        # An owner's indices take room from both, so a new chip has the most that was seen.
        room = {
            name: max(int(row[name]) for row in rows) for name in ("persistent_keys", "counters")
        }
        quirks = {"algorithm_set": statistics.mode(int(row["algorithm_set"]) for row in rows)}
        if salt := rows[0]["pss_salt_bytes"]:
            quirks["longest_pss_salt"] = int(salt) > _DIGEST_SALT_BYTES
        origin = "measured", credit
        if chip.vendor == "Infineon" and persona.values["revision"] == 116:
            quirks["properties_run_on"], origin = True, ("derived", f"{credit}; {_RUNS_ON}")
        parts = {"room": Properties(room, "derived", credit), "quirks": Properties(quirks, *origin)}
        items = {}
        if settings := Counter(
            tuple(one.active_pcr_banks) for one in reports if one.active_pcr_banks
        ):
            usual = max(
                settings, key=lambda banks: (settings[banks], "sha256" in banks, -len(banks))
            )
            items["active_pcr_banks"] = Items(usual, "derived", credit)
        listed = {name for report in reports for name in report.properties}
        if unlisted := tuple(name for name in ("nv_buffer_max", "modes") if name not in listed):
            items["unlisted_properties"] = Items(unlisted, "measured", credit)
        return replace(persona, properties={**persona.properties, **parts}, items=items)

    def _for_a_pc(self, persona: Persona) -> Persona:
        """Fill in what is unknown, and that every PC's chip must have or does have."""
        dumps = [report.commands for reports in self._reports.values() for report in reports]
        required = {kind: names.split() for kind, names in _REQUIRED.items()}
        required["commands"] = [name for name in dumps[0] if all(name in one for one in dumps)]
        lists = dict(persona.lists)
        for kind, names in required.items():
            if more := {name: True for name in names if persona.has(kind, name) is None}:
                source = "what every chip of TPMScan lists" if kind == "commands" else _PC_CLIENT
                old = lists.get(kind) or Abilities({}, False, "derived", "")
                both = f"{old.source}; the rest is {source}" if old.source else source
                lists[kind] = Abilities({**old.known, **more}, old.is_complete, "derived", both)
        return replace(persona, lists=lists)


def _of_benchmark(chip: MeasuredChip) -> Persona:
    """A chip has all that its benchmark ran. The rest is unknown."""
    known: dict[str, dict[str, bool | None]] = {kind: {} for kind in abilities.KINDS}
    for test in (test for row in chip.rows for test in (row.test, *row.beside)):
        # The benchmark's rates do not say which of the two commands for a cipher gave them.
        names = [test.command] * ("EncryptDecrypt" not in test.command)
        key = test.get("key")
        names += [key.removeprefix("ECC-"), key.partition("-")[0]]
        names += map(test.get, ("hash", "scheme", "mode"))
        for name in filter(None, names):
            with suppress(InputError):
                kind, spelling = abilities.find(name)
                known[kind] |= {spelling: True} if spelling != "null" else {}
    lists = {kind: Abilities(one, False, "derived", chip.credit) for kind, one in known.items()}
    return Persona.of(lists, {}, chip.credit)
