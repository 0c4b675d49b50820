"""Asks a TPM 2.0 what it has. No question changes the TPM."""

from collections.abc import Iterator

from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import Abilities, Persona
from swtpm_timing.tpm import tpm2_templates
from swtpm_timing.tpm.tpm2 import CAPABILITY_PROPERTIES, Code, Tpm2
from swtpm_timing.tpm.wire import TpmError, u16, u32

_ALGORITHMS, _COMMANDS, _PCRS, _CURVES = 0, 2, 5, 8
_FIRST_FIXED, _FIRST_VARIABLE = 0x100, 0x200
_PAGE = 256
_IN_A_PARAMETER = 0xC0  # the bits of a response code that blames a parameter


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
    cipher = tpm2_templates.NULL
    if abilities.algorithm_of(name) != "rsa":
        cipher, bits = u16(algorithm) + u16(bits) + tpm2_templates.algorithm("CFB"), 2048
    parameters = tpm2_templates.algorithm("RSA") + cipher + tpm2_templates.NULL + u16(bits) + u32(0)
    try:
        tpm.call(Code.TestParms, parameters)
    except TpmError as error:
        return False if error.rc & _IN_A_PARAMETER == _IN_A_PARAMETER else None
    return True
