"""The `[persona]` tables of a profile in TOML."""

from collections.abc import Callable, Iterator, Mapping

from swtpm_timing._support.tomlfile import Table
from swtpm_timing.errors import suggestion
from swtpm_timing.pricing import BASES
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import Abilities, Persona, Properties, as_text, from_text

MAX_LISTED = 512  # as in preload/persona/persona.h

_ANSWERS = {"only": True, "has": True, "lacks": False, "unknown": None}
_ORIGIN = ("basis", "source")
# Below these, no TPM 2.0 could be asked what it has, or use SHA-256.
_LEAST = {"max_command_size": 22, "max_digest": 32}


def read(table: Table, base: Persona | None, source_of: Callable[[Table], str]) -> Persona | None:
    """Return `base` with the changes that the table states."""
    table.allow_only([*abilities.PROPERTIES, *abilities.KINDS])
    if not list(table):
        return base
    lists, properties = (dict(base.lists), dict(base.properties)) if base else ({}, {})
    for part in table:
        entry = table.table(part)
        if part in abilities.KINDS:
            entry.allow_only([*_ANSWERS, *_ORIGIN])
            old = None if "only" in entry else lists.get(part)
            known = {**(old.known if old else {}), **_answers(entry, part)}
            if len(known) > MAX_LISTED:
                raise table.error(part, f"lists more than {MAX_LISTED} names")
            is_complete = old.is_complete if old else "only" in entry
            lists[part] = Abilities(known, is_complete, *_origin(entry, old, source_of))
        else:
            entry.allow_only([*abilities.PROPERTIES[part], *_ORIGIN])
            before = properties.get(part)
            values = {name: _value(entry, name) for name in entry if name not in _ORIGIN}
            values = {**(before.values if before else {}), **values}
            properties[part] = Properties(values, *_origin(entry, before, source_of))
    return Persona(lists, properties)


def tables(persona: Persona, base: Persona | None) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the name and the keys of each table that differs from that of `base`."""
    base = base or Persona()
    for part, properties in persona.properties.items():
        if properties != base.properties.get(part):
            yield part, {**shown(properties.values), **_origin_of(properties)}
    for kind, one in persona.lists.items():
        if one != base.lists.get(kind):
            yield kind, {**listed(one), **_origin_of(one)}


def shown(values: Mapping[str, int]) -> dict[str, str | int]:
    """Return properties with text in place of the numbers that are text."""
    texts = {name: as_text(values[name]) for name in abilities.TEXTS if name in values}
    return {name: texts.get(name) or value for name, value in values.items()}


def listed(one: Abilities) -> dict[str, list[str]]:
    keys = ("only" if one.is_complete else "has", "lacks", "unknown")
    lists = {key: one.those(_ANSWERS[key]) for key in keys}
    return {key: names for key, names in lists.items() if names or key == "only"}


def _origin_of(part: Abilities | Properties) -> dict[str, str]:
    return {"basis": part.basis, "source": part.source}


def _origin(
    entry: Table, old: Abilities | Properties | None, source_of: Callable[[Table], str]
) -> tuple[str, str]:
    """A part that is changed rests on both files, and has the worse basis of the two."""
    basis, source = entry.choice("basis", BASES), source_of(entry)
    if not old:
        return basis, source
    both = source if old.source in source else f"{source}; the rest from {old.source}"
    return max(basis, old.basis, key=BASES.index), both


def _answers(entry: Table, kind: str) -> dict[str, bool | None]:
    answers: dict[str, bool | None] = {}
    for key, answer in _ANSWERS.items():
        for text in entry.texts(key):
            if not (name := abilities.spelling_of(kind, text)):
                hint = suggestion(text, abilities.named(kind))
                raise entry.error(key, f"{text!r:.80} is not among a TPM's {kind}{hint}")
            if answers.setdefault(name, answer) is not answer:
                raise entry.error(key, f"{name} is also in another list of this table")
    return answers


def _value(entry: Table, name: str) -> int:
    if name in abilities.TEXTS and isinstance(text := entry.value(name), str):
        if (value := from_text(text)) is None:
            raise entry.error(name, "holds at most four ASCII characters")
        return value
    value = entry.count(name, 0xFFFFFFFF)
    if value < _LEAST.get(name, 0):
        raise entry.error(name, f"must be at least {_LEAST[name]}")
    return value
