"""A persona: what a chip supports and reports, and the `[persona]` tables that state it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from swtpm_timing._support.formats import Table
from swtpm_timing.errors import suggestion
from swtpm_timing.options import PCR_BANKS
from swtpm_timing.pricing import BASES
from swtpm_timing.profiles import abilities

MAX_LISTED = 512  # as in preload/persona/persona.h

_ANSWERS = {"only": True, "has": True, "lacks": False, "unknown": None}
ITEMS = ("active_pcr_banks", "unlisted_properties", "ek_certificates")
EK_KEYS = ("rsa2048", "rsa3072", "p256", "p384", "chain")

_MAX_INDEX_BYTES = 2048  # libtpms's
_ORIGIN = ("basis", "source")
# Below these, no TPM 2.0 could be asked what it has, or use SHA-256.
_LEAST = {"max_command_size": 22, "max_digest": 32, "long_nv_read_rc": 1}

# The specification's least buffer, and SHA-256, which the PC Client profile requires.
_EVERY_CHIP_HAS = {"input_buffer": 1024, "max_command_size": 1024, "max_digest": 32}


@dataclass(frozen=True)
class Abilities:
    """A chip's abilities of one kind. In `known`, None means that it is unknown.

    If the list `is_complete`, the chip lacks whatever is not in it.
    """

    known: Mapping[str, bool | None]
    is_complete: bool
    basis: str
    source: str

    @classmethod
    def only(cls, names: Iterable[str], source: str) -> "Abilities":
        """Return the complete list that a chip reported."""
        return cls(dict.fromkeys(names, True), True, "measured", source)

    def has(self, name: str) -> bool | None:
        return self.known.get(name, False if self.is_complete else None)

    def those(self, answer: bool | None) -> list[str]:
        return [name for name, known in self.known.items() if known is answer]


@dataclass(frozen=True)
class Properties:
    values: Mapping[str, int]
    basis: str
    source: str


@dataclass(frozen=True)
class EkCertificate:
    """`key` is "chain" for the certificates of intermediate CAs. Sizes are in bytes."""

    index: int
    key: str
    size: int | None = None
    padded_to: int | None = None


@dataclass(frozen=True)
class Items:
    values: tuple[Any, ...]
    basis: str
    source: str


@dataclass(frozen=True)
class Persona:
    """`lists` are by `abilities.KINDS`, `properties` by `abilities.PROPERTIES`, and so on."""

    lists: Mapping[str, Abilities] = field(default_factory=dict)
    properties: Mapping[str, Properties] = field(default_factory=dict)
    items: Mapping[str, Items] = field(default_factory=dict)  # by `ITEMS`

    @classmethod
    def of(
        cls,
        lists: Mapping[str, Abilities],
        values: Mapping[str, int],
        source: str,
        basis: str = "measured",
    ) -> "Persona":
        """Make a persona, leaving out empty lists and properties that are not modelled."""
        parts = {
            part: Properties(
                {name: values[name] for name in names if name in values}, basis, source
            )
            for part, names in abilities.PROPERTIES.items()
        }
        return cls(
            {kind: lists[kind] for kind in abilities.KINDS if kind in lists and lists[kind].known},
            {part: properties for part, properties in parts.items() if properties.values},
        )

    @property
    def values(self) -> dict[str, int]:
        return {k: v for part in self.properties.values() for k, v in part.values.items()}

    def items_of(self, part: str) -> tuple[Any, ...] | None:
        return self.items[part].values if part in self.items else None

    def has(self, kind: str, name: str) -> bool | None:
        """Return None if it is not known."""
        algorithm = {"key_sizes": abilities.algorithm_of(name), "pcr_banks": name}.get(kind)
        if algorithm and self.has("algorithms", algorithm) is False:
            return False
        return self.lists[kind].has(name) if kind in self.lists else None

    def has_room(self, limit: str, size: int) -> bool | None:
        most = self.values.get(limit)
        if most:
            return size <= most
        return True if size <= _EVERY_CHIP_HAS.get(limit, 0) else None

    def beyond(self, other: "Persona") -> dict[str, list[str]]:
        """Return, for each kind and for the limits, what this has and `other` does not."""
        more = {
            kind: [name for name in one.those(True) if other.has(kind, name) is False]
            for kind, one in self.lists.items()
        }
        ours, theirs = self.values, other.values
        more["limits"] = [
            f"{name} {ours[name]} against {theirs[name]}"
            for name in abilities.LIMITS
            if ours.get(name, 0) > theirs.get(name, 0) > 0
        ]
        return {kind: names for kind, names in more.items() if names}


def _as_text(value: int) -> str | None:
    """Return the characters of a property, if `from_text` would make the same of them."""
    text = value.to_bytes(4).rstrip(b"\0").decode("latin-1")
    return text if text.isascii() and text.isprintable() and text.strip() else None


def from_text(text: str) -> int | None:
    if len(text) > 4 or not text.isascii():
        return None
    return int.from_bytes(text.encode().ljust(4, b"\0"))


def read_persona(
    table: Table, base: Persona | None, source_of: Callable[[Table], str]
) -> Persona | None:
    """Return `base` with the changes that the table states."""
    table.allow_only([*abilities.PROPERTIES, *abilities.KINDS, *ITEMS])
    if not list(table):
        return base
    lists, properties = (dict(base.lists), dict(base.properties)) if base else ({}, {})
    items = dict(base.items) if base else {}
    for part in table:
        entry = table.table(part)
        if part in ITEMS:
            entry.allow_only(["list", *_ORIGIN])
            items[part] = Items(_items(entry, part), *_origin(entry, None, source_of))
        elif part in abilities.KINDS:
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
    return Persona(lists, properties, items)


def persona_tables(
    persona: Persona, base: Persona | None
) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the name and the keys of each table that differs from that of `base`."""
    base = base or Persona()
    for part, properties in persona.properties.items():
        if properties != base.properties.get(part):
            yield part, {**shown_properties(properties.values), **_origin_of(properties)}
    for kind, one in persona.lists.items():
        if one != base.lists.get(kind):
            yield kind, {**_listed(one), **_origin_of(one)}
    for part, items in persona.items.items():
        if items != base.items.get(part):
            yield part, {"list": plain_items(items), **_origin_of(items)}


def plain_items(items: Items) -> list[object]:
    return [one if isinstance(one, str) else asdict(one) for one in items.values]


def shown_properties(values: Mapping[str, int]) -> dict[str, str | int]:
    """Return properties with text in place of the numbers that are text."""
    texts = {name: _as_text(values[name]) for name in abilities.TEXTS if name in values}
    switches = {name: bool(values[name]) for name in abilities.SWITCHES if name in values}
    return {name: texts.get(name) or value for name, value in values.items()} | switches


def _listed(one: Abilities) -> dict[str, list[str]]:
    keys = ("only" if one.is_complete else "has", "lacks", "unknown")
    lists = {key: one.those(_ANSWERS[key]) for key in keys}
    return {key: names for key, names in lists.items() if names or key == "only"}


def _origin_of(part: Abilities | Properties | Items) -> dict[str, str]:
    return {"basis": part.basis, "source": part.source}


def _origin(
    entry: Table, old: Abilities | Properties | None, source_of: Callable[[Table], str]
) -> tuple[str, str]:
    """A changed table has both files' sources, and the less certain basis."""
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


def _items(entry: Table, part: str) -> tuple[Any, ...]:
    if part == "ek_certificates":
        certificates = tuple(map(_certificate, entry.tables("list")))
        if len({one.index for one in certificates}) < len(certificates):
            raise entry.error("list", "two certificates have one index")
        return certificates
    known = PCR_BANKS if part == "active_pcr_banks" else abilities.IDENTITY | abilities.LIMITS
    names = tuple(text.lower() for text in entry.texts("list"))
    for name in set(names) - known.keys():
        raise entry.error("list", f"{name!r:.80} is not known{suggestion(name, known)}")
    return names


def _certificate(entry: Table) -> EkCertificate:
    entry.allow_only(EkCertificate.__dataclass_fields__)
    if (index := entry.count("index")) >> 24 != 1:
        raise entry.error("index", "must be an NV index, such as 0x1c00002")
    sizes = {
        key: entry.count(key, _MAX_INDEX_BYTES) for key in ("size", "padded_to") if key in entry
    }
    return EkCertificate(index, entry.choice("key", EK_KEYS), **sizes)


def _value(entry: Table, name: str) -> int:
    if name in abilities.SWITCHES:
        return int(entry.flag(name, default=False))
    if name in abilities.TEXTS and isinstance(text := entry.value(name), str):
        if (value := from_text(text)) is None:
            raise entry.error(name, "holds at most four ASCII characters")
        return value
    value = entry.count(name, 0xFFFFFFFF)
    if value < _LEAST.get(name, 0):
        raise entry.error(name, f"must be at least {_LEAST[name]}")
    return value
