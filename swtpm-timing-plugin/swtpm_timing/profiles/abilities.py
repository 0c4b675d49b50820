"""The names and numbers of a TPM 2.0's commands, algorithms, curves and properties."""

import functools
import re

from swtpm_timing import pricing
from swtpm_timing.errors import InputError, suggestion

KINDS = ("commands", "algorithms", "curves", "key_sizes", "pcr_banks")
"""In the order of the plugin's `enum kind`."""

IDENTITY = {
    "family_indicator": 0x100,
    "level": 0x101,
    "revision": 0x102,
    "day_of_year": 0x103,
    "year": 0x104,
    "manufacturer": 0x105,
    **{f"vendor_string_{part}": 0x105 + part for part in (1, 2, 3, 4)},
    "vendor_tpm_type": 0x10A,
    "firmware_version_1": 0x10B,
    "firmware_version_2": 0x10C,
    "context_hash": 0x11A,
    "context_sym": 0x11B,
    "context_sym_size": 0x11C,
    "ps_family_indicator": 0x123,
    "ps_level": 0x124,
    "ps_revision": 0x125,
    "ps_day_of_year": 0x126,
    "ps_year": 0x127,
    "modes": 0x12D,
}
"""The TPM_PT properties that a persona reports in place of libtpms's."""

LIMITS = {
    "input_buffer": 0x10D,
    "hr_transient_min": 0x10E,
    "hr_persistent_min": 0x10F,
    "hr_loaded_min": 0x110,
    "active_sessions_max": 0x111,
    "context_gap_max": 0x114,
    "nv_counters_max": 0x116,
    "nv_index_max": 0x117,
    "max_command_size": 0x11E,
    "max_response_size": 0x11F,
    "max_digest": 0x120,
    "split_max": 0x128,
    "nv_buffer_max": 0x12C,
}
"""The properties that a persona reports only where they are below libtpms's."""

ROOM = {"persistent_keys": 0x10000, "counters": 0x10001, "nv_bytes": 0x10002}
"""How much a new chip holds. Numbers from 0x10000 are those of preload/persona/persona.h."""

QUIRKS = {
    "longest_pss_salt": 0x10003,
    "properties_run_on": 0x10004,
    "long_nv_read_rc": 0x10005,
    "algorithm_set": 0x20C,
}
SWITCHES = ("longest_pss_salt", "properties_run_on")

LOCKOUT = {"max_auth_fail": 0x20F, "lockout_interval": 0x210, "lockout_recovery": 0x211}
"""Those of a new TPM. Its owner can change them."""

PROPERTIES = {
    "identity": IDENTITY,
    "limits": LIMITS,
    "room": ROOM,
    "quirks": QUIRKS,
    "lockout": LOCKOUT,
}
TEXTS = ("family_indicator", "manufacturer", *(f"vendor_string_{part}" for part in (1, 2, 3, 4)))
"""The properties that hold four characters."""

_VENDOR_BIT = 0x20000000
CODE_BITS = _VENDOR_BIT | 0xFFFF
"""The bits of a TPMA_CC that are the command's code."""

_CIPHERS = ("aes", "camellia", "sm4", "tdes")
_USUAL_KEY_SIZES = (
    *(f"rsa{bits}" for bits in (1024, 2048, 3072, 4096)),
    *(f"{cipher}{bits}" for cipher in ("aes", "camellia") for bits in (128, 192, 256)),
    *("sm4128", "tdes128", "tdes192"),
)


def name_of(kind: str, number: int) -> str:
    """Name anything but a key size. A command's number may be its whole TPMA_CC."""
    return pricing.ability_name(KINDS.index(kind), number & CODE_BITS)


@functools.cache
def named(kind: str) -> dict[str, int]:
    """Return the number of each name. Of key sizes, only the usual ones are listed."""
    if kind == "key_sizes":
        return {name: number_of(kind, name) for name in _USUAL_KEY_SIZES}
    numbers = [*range(0x11F, 0x200), _VENDOR_BIT] if kind == "commands" else range(0x100)
    names = ((name_of(kind, number), number) for number in numbers)
    return {name: number for name, number in names if "0x" not in name}


def algorithm_of(key_size: str) -> str | None:
    found = re.fullmatch(rf"(rsa|{'|'.join(_CIPHERS)})([1-9][0-9]{{1,3}})", key_size)
    return found[1] if found else None


def number_of(kind: str, name: str) -> int:
    """The name must be spelt as `spelling_of` returns it."""
    if kind == "key_sizes":
        algorithm = algorithm_of(name) or ""
        return named("algorithms")[algorithm] << 16 | int(name.removeprefix(algorithm))
    return named(kind)[name] if name in named(kind) else int(name.removeprefix("TPM2_"), 16)


def spelling_of(kind: str, text: str) -> str | None:
    """Return a name as traces spell it, or None. Any case will do, and so will a number in hex."""
    if text in named(kind):
        return text
    text = re.sub("^tpm2?_(cc_|alg_|ecc_(?=nist|bn|sm2))?", "", text.strip().lower())
    if kind == "key_sizes":
        text = text.replace("-", "").replace("_", "")
        return text if algorithm_of(text) else None
    if re.fullmatch("0x[0-9a-f]{1,8}", text):
        return name_of(kind, int(text, 16))
    if kind == "curves":  # also as tpm2-tools takes them (ecc384) and prints them (NIST_P384)
        text = re.sub("^(nist_p|ecc)", "p", text).replace("bn_p", "bn").replace("sm2_p256", "sm2")
    return next((name for name in named(kind) if name.removeprefix("TPM2_").lower() == text), None)


def find(text: str) -> tuple[str, str]:
    """Return the kind and the name of a command, algorithm, curve or key size."""
    # TPM2_HMAC is a command, and hmac an algorithm.
    is_command = re.match("tpm2?_(?!alg_|ecc_(nist|bn|sm2))", text.lower())
    for kind in KINDS[:1] if is_command else ("algorithms", "curves", "key_sizes", "commands"):
        if name := spelling_of(kind, text):
            return kind, name
    hint = suggestion(text, [name for kind in KINDS for name in named(kind)])
    raise InputError(f"{text!r:.80} is no command, algorithm, curve or key size{hint}")
