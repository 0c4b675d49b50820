"""What a chip has, and what it says about itself."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from swtpm_timing.profiles import abilities


@dataclass(frozen=True)
class Abilities:
    """Of one kind. `known` has True, False, or None where it is not known.

    If the list `is_complete`, the chip lacks whatever is not in it.
    """

    known: Mapping[str, bool | None]
    is_complete: bool
    basis: str
    source: str

    @classmethod
    def only(cls, names: Iterable[str], source: str) -> "Abilities":
        """Return a list that a chip gave."""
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
class Persona:
    """`lists` are by `abilities.KINDS`, and `properties` by `abilities.PROPERTIES`."""

    lists: Mapping[str, Abilities] = field(default_factory=dict)
    properties: Mapping[str, Properties] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        lists: Mapping[str, Abilities],
        values: Mapping[str, int],
        source: str,
        basis: str = "measured",
    ) -> "Persona":
        """Keep those of a chip's properties that a persona has, and the lists that say anything."""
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

    def has(self, kind: str, name: str) -> bool | None:
        """Return None if it is not known."""
        algorithm = {"key_sizes": abilities.algorithm_of(name), "pcr_banks": name}.get(kind)
        if algorithm and self.has("algorithms", algorithm) is False:
            return False
        return self.lists[kind].has(name) if kind in self.lists else None

    def has_room(self, limit: str, size: int) -> bool | None:
        most = self.values.get(limit)
        return size <= most if most else None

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


def as_text(value: int) -> str | None:
    """Return the characters of a property, if `from_text` would make the same of them."""
    text = value.to_bytes(4).rstrip(b"\0").decode("latin-1")
    return text if text.isascii() and text.isprintable() and text.strip() else None


def from_text(text: str) -> int | None:
    if len(text) > 4 or not text.isascii():
        return None
    return int.from_bytes(text.encode().ljust(4, b"\0"))
