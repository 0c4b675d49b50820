"""Reads what tpm2_getcap printed, in the layout of any version of tpm2-tools since 3.0."""

import re

from swtpm_timing.errors import InputError
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import from_text

_NUMBER = r"(0x[0-9a-f]{1,8}|[0-9]{1,9})(?![.\w])"
_ENTRY = {
    "algorithms": r"(?:\bvalue|ALG_ID):\s*(0x[0-9a-f]{1,4})\b",
    "commands": r"(?:\bvalue|TPMA_CC):\s*(0x[0-9a-f]{1,8})\b",
    "curves": r"[:(]\s*(0x[0-9a-f]{1,4})\b",
}
FILES = {"algorithms": "algorithms", "commands": "commands", "curves": "ecc-curves"}
"""The word that tpm2_getcap takes for each kind of ability."""


def properties(text: str) -> dict[str, int]:
    """Return those of `properties-fixed` that a persona can have. Other lines are passed over."""
    values: dict[str, int] = {}
    _, *parts = re.split(r"\bTPM2?_PT_(\w+)\s*:", text, flags=re.IGNORECASE)
    for name, lines in zip(map(str.lower, parts[::2]), parts[1::2], strict=True):
        is_known = name in abilities.IDENTITY or name in abilities.LIMITS
        value = _value(name, lines) if is_known else None
        if value is not None and values.setdefault(name, value) != value:
            raise InputError(f"TPM2_PT_{name.upper()} has two values; give one TPM's at a time")
    return values


def listed(kind: str, text: str) -> list[str]:
    numbers = re.findall(_ENTRY[kind], text, re.IGNORECASE)
    return [abilities.name_of(kind, int(number, 16)) for number in numbers]


def _value(name: str, lines: str) -> int | None:
    if found := re.match(rf"[\s>]*(?:(?:raw|as UINT32):\s*)?{_NUMBER}", lines, re.IGNORECASE):
        return _number(found[1])
    if name in abilities.TEXTS:
        found = re.match(r'[\s>]*(?:(?:value|as string):\s*)?"(.{0,4})"', lines, re.IGNORECASE)
        return from_text(found[1]) if found else None
    if name == "revision" and (found := re.match(r"[\s>]*(?:value:\s*)?(\d)\.(\d\d)\b", lines)):
        return int(found[1] + found[2])
    found = re.match(rf"[\s>]*value:\s*{_NUMBER}", lines, re.IGNORECASE)
    return _number(found[1]) if found else None


def _number(text: str) -> int:
    return int(text, 16 if text[:2].lower() == "0x" else 10)
