"""The shipped personas, made from `measurements/capabilities.jsonl`."""

from collections import defaultdict
from pathlib import Path

import msgspec

from swtpm_timing.measuring import personas
from swtpm_timing.profiles.persona import Abilities, Persona

FILE_NAME = "capabilities.jsonl"


class Report(msgspec.Struct, frozen=True):
    """What one or more runs of tpm2-algtest found. measurements/README.md explains the fields."""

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
        tried = (*personas.TRIED, *["rsa3072"] * self.tried_rsa3072)
        sizes = personas.key_sizes(self.key_sizes, tried, self.properties)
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


def reports(folder: Path) -> dict[str, list[Report]]:
    """Return each chip's reports, with one for each run."""
    found: defaultdict[str, list[Report]] = defaultdict(list)
    for report in msgspec.json.Decoder(Report).decode_lines((folder / FILE_NAME).read_bytes()):
        found[report.chip] += [report] * report.runs
    return dict(found)
