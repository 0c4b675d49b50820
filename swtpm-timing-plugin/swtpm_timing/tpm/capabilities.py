"""Which chip a TPM is and what it has: by asking it, or from what tpm2_getcap printed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from swtpm_timing.errors import Error, InputError
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.abilities import IDENTITY
from swtpm_timing.profiles.persona import Abilities, Persona, from_text
from swtpm_timing.tpm import tpm2
from swtpm_timing.tpm.connection import Connection, code_of
from swtpm_timing.tpm.tpm2 import CAPABILITY_PROPERTIES, TAG_NO_SESSIONS, Code, Tpm2
from swtpm_timing.tpm.tpm12 import CAPABILITY_VERSION, TAG_REPLY, Tpm12
from swtpm_timing.tpm.wire import TpmError, frame, u16, u32

# TCG TPM Vendor ID Registry.
VENDORS = {
    "ATML": "Atmel",
    "BRCM": "Broadcom",
    "GOOG": "Google",
    "IFX": "Infineon",
    "INTC": "Intel",
    "MSFT": "Microsoft",
    "NTC": "Nuvoton",
    "NTZ": "Nationz",
    "QCOM": "Qualcomm",
    "STM": "STMicroelectronics",
    "WEC": "Winbond",
}
_NOT_STARTED = 0x100


_ALGORITHMS, _COMMANDS, _PCRS, _CURVES = 0, 2, 5, 8
_FIRST_FIXED, _FIRST_VARIABLE = 0x100, 0x200
_PAGE = 256
_IN_A_PARAMETER = 0xC0  # the bits of a response code that blames a parameter


_NUMBER = r"(0x[0-9a-f]{1,8}|[0-9]{1,9})(?![.\w])"
_ENTRY = {
    "algorithms": r"(?:\bvalue|ALG_ID):\s*(0x[0-9a-f]{1,4})\b",
    "commands": r"(?:\bvalue|TPMA_CC):\s*(0x[0-9a-f]{1,8})\b",
    "curves": r"[:(]\s*(0x[0-9a-f]{1,4})\b",
}
GETCAP_FILES = {"algorithms": "algorithms", "commands": "commands", "curves": "ecc-curves"}
"""The word that tpm2_getcap takes for each kind of ability."""


@dataclass(frozen=True)
class Chip:
    """`manufacturer` is the TCG's code, such as IFX. What is not known is empty."""

    tpm_version: str
    manufacturer: str = ""
    model: str = ""
    firmware: str = ""

    @classmethod
    def from_properties(cls, values: Mapping[str, int]) -> "Chip":
        """Read a TPM 2.0's fixed properties, by their names in `abilities.IDENTITY`."""

        def joined(prefix: str) -> bytes:
            names = [name for name in IDENTITY if name.startswith(prefix) and name in values]
            return b"".join(u32(values[name]) for name in names)

        version = joined("firmware")
        parts = (int.from_bytes(version[at : at + 2]) for at in range(0, len(version), 2))
        firmware = ".".join(map(str, parts))
        return cls(
            "2.0", _text(joined("manufacturer")), model_of(_text(joined("vendor_string"))), firmware
        )

    @property
    def vendor(self) -> str:
        return VENDORS.get(self.manufacturer.upper(), self.manufacturer)

    def __str__(self) -> str:
        name = " ".join(dict.fromkeys(filter(None, [self.vendor, self.model])))
        firmware = f", firmware {self.firmware}" if self.firmware else ""
        return f"{name} TPM {self.tpm_version}{firmware}".strip()


def model_of(vendor_string: str) -> str:
    """Nuvoton follows its model with a build number in binary, and with "rls"."""
    return re.sub(r"^(NPCT\d\dx).*rls$", r"\1", vendor_string)


def identify(connection: Connection) -> Chip:
    """Send a TPM 2.0 command. A TPM 1.2 is recognised by the tag of its error."""
    first = IDENTITY["manufacturer"]
    question = u32(CAPABILITY_PROPERTIES) + u32(first) + u32(1)
    answer = connection.transmit(frame(TAG_NO_SESSIONS, Code.GetCapability, question))
    if answer.startswith(u16(TAG_REPLY)):
        reply = Tpm12(connection).capability(CAPABILITY_VERSION)
        reply.take(2)
        firmware = ".".join(map(str, reply.take(4)))
        reply.take(3)  # specLevel, errataRev
        return Chip("1.2", _text(reply.take(4)), firmware=firmware)
    if not answer.startswith(u16(TAG_NO_SESSIONS)):
        raise Error("what answered is not a TPM")
    if code_of(answer) == _NOT_STARTED:
        raise Error("the TPM has not been started; run `tpm2_startup -c` first")
    return Chip.from_properties(fixed_properties(Tpm2(connection)))


def _text(letters: bytes) -> str:
    return " ".join("".join(chr(letter) for letter in letters if 0x20 <= letter < 0x7F).split())


def fixed_properties(tpm: Tpm2) -> dict[str, int]:
    """Return those that a persona can have, by name."""
    found = {}
    for number, value in _entries(tpm, CAPABILITY_PROPERTIES, 4, 4, _FIRST_FIXED):
        if number >= _FIRST_VARIABLE:
            break
        found[number] = value
    names = abilities.IDENTITY | abilities.LIMITS
    return {name: found[number] for name, number in names.items() if number in found}


def command_attributes(tpm: Tpm2) -> list[int]:
    """Return the TPMA_CC of each command."""
    return [number for number, _ in _entries(tpm, _COMMANDS, 4, 0)]


def persona(tpm: Tpm2, source: str) -> Persona:
    numbers = {
        "commands": command_attributes(tpm),
        "algorithms": [number for number, _ in _entries(tpm, _ALGORITHMS, 2, 4)],
        "pcr_banks": _banks(tpm),
    }
    if abilities.named("algorithms")["ecc"] in numbers["algorithms"]:
        numbers["curves"] = [number for number, _ in _entries(tpm, _CURVES, 2, 0)]
    lists = {
        kind: Abilities.only((abilities.name_of(kind, number) for number in found), source)
        for kind, found in numbers.items()
    }
    sizes = {
        name: _has_key_size(tpm, name)
        for name in abilities.named("key_sizes")
        if lists["algorithms"].has(abilities.algorithm_of(name) or "")
    }
    lists["key_sizes"] = Abilities(sizes, False, "measured", source)
    return Persona.of(lists, fixed_properties(tpm), source)


def _entries(
    tpm: Tpm2, capability: int, number_size: int, value_size: int, first: int = 0
) -> Iterator[tuple[int, int]]:
    """Yield a number and a value for each entry of a list, which may take several pages."""
    while True:
        reply = tpm.call(Code.GetCapability, u32(capability) + u32(first) + u32(_PAGE))
        has_more, _, count = reply.number(1), reply.number(4), reply.number(4)
        page = [(reply.number(number_size), reply.number(value_size)) for _ in range(count)]
        yield from page
        if not has_more or not page or (last := page[-1][0] & abilities.CODE_BITS) < first:
            return
        first = last + 1


def _banks(tpm: Tpm2) -> list[int]:
    """Return the hash of each bank, whether it is in use or not."""
    reply = tpm.call(Code.GetCapability, u32(_PCRS) + u32(0) + u32(_PAGE))
    reply.take(5)  # moreData, capability
    return [(reply.number(2), reply.sized(1))[0] for _ in range(reply.number(4))]


def _has_key_size(tpm: Tpm2, name: str) -> bool | None:
    """A cipher is tried as that of an RSA parent, since some chips make no symmetric keys."""
    algorithm, bits = divmod(abilities.number_of("key_sizes", name), 1 << 16)
    cipher = tpm2.NULL
    if abilities.algorithm_of(name) != "rsa":
        cipher, bits = u16(algorithm) + u16(bits) + tpm2.algorithm("CFB"), 2048
    parameters = tpm2.algorithm("RSA") + cipher + tpm2.NULL + u16(bits) + u32(0)
    try:
        tpm.call(Code.TestParms, parameters)
    except TpmError as error:
        return False if error.rc & _IN_A_PARAMETER == _IN_A_PARAMETER else None
    return True


def getcap_properties(text: str) -> dict[str, int]:
    """Return those of `properties-fixed` that a persona can have. Other lines are passed over."""
    values: dict[str, int] = {}
    _, *parts = re.split(r"\bTPM2?_PT_(\w+)\s*:", text, flags=re.IGNORECASE)
    for name, lines in zip(map(str.lower, parts[::2]), parts[1::2], strict=True):
        is_known = name in abilities.IDENTITY or name in abilities.LIMITS
        value = _value(name, lines) if is_known else None
        if value is not None and values.setdefault(name, value) != value:
            raise InputError(f"TPM2_PT_{name.upper()} has two values; give one TPM's at a time")
    return values


def getcap_list(kind: str, text: str) -> list[str]:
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
