"""What a run that a user brings shows of its chip's abilities."""

from swtpm_timing.measuring.algtest.run import Run
from swtpm_timing.measuring.personas import TRIED, key_sizes
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import Abilities, Persona, from_text
from swtpm_timing.tpm.identity import Chip


def of_run(run: Run, source: str, *, is_whole: bool) -> Persona | None:
    """Unless the run `is_whole`, a test that it lacks says nothing of the chip."""
    keys = {test.get("key") for test in run.results}
    made = [name for key in sorted(keys) if (name := abilities.spelling_of("key_sizes", key))]
    curves = (abilities.spelling_of("curves", key.removeprefix("ECC-")) for key in sorted(keys))
    sizes = key_sizes(made, TRIED if is_whole else (), run.properties)
    lists = {
        "curves": Abilities(dict.fromkeys(filter(None, curves), True), False, "measured", source),
        "key_sizes": Abilities(sizes, False, "derived", source),
    }
    lists |= {kind: Abilities.only(names, source) for kind, names in run.lists.items() if names}
    if run.properties:
        persona = Persona.of(lists, run.properties, source)
    else:
        persona = Persona.of(lists, _identity(run.chip), source, "derived")
    return persona if persona.lists or persona.properties else None


def _identity(chip: Chip) -> dict[str, int]:
    """Turn the heading of a summary back into properties."""
    if not chip.manufacturer:
        return {}
    texts = {f"vendor_string_{n + 1}": chip.model[4 * n : 4 * n + 4] for n in range(4)}
    values = {
        k: from_text(text) for k, text in {"manufacturer": chip.manufacturer, **texts}.items()
    }
    parts = [int(part) for part in chip.firmware.split(".") if part.isdecimal() and len(part) < 6]
    if len(parts) == 4 and max(parts) <= 0xFFFF:
        values["firmware_version_1"] = parts[0] << 16 | parts[1]
        values["firmware_version_2"] = parts[2] << 16 | parts[3]
    return {name: value for name, value in values.items() if value is not None}
