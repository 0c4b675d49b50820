"""Turns the tool's names for its tests into ours.

Every form gives a command and then the same words: ["RSA", "2048", "0x0014"] for a signature.
"""

from collections.abc import Mapping, Sequence

from swtpm_timing.measuring.workloads import Test
from swtpm_timing.tpm.tpm2_templates import ALGORITHMS, CURVES

_BYTES = {
    "GetRandom": 32,
    "Sign": 32,
    "VerifySignature": 32,
    "RSA_Encrypt": 64,
    "RSA_Decrypt": 64,
    "Hash": 256,
    "HMAC": 256,
    "EncryptDecrypt": 256,
}
COMMANDS = (*_BYTES, "Create", "ZGen", "ECDH_KeyGen", "ECDH_ZGen")
MAX_BYTES = 1024

_SPELLINGS = {command.lower(): command for command in COMMANDS}


def identified(command: str, words: Sequence[str], size: int | None = None) -> Test | None:
    """Return the test, or None if it is not known."""
    command = _SPELLINGS.get(command.lower(), "")
    try:
        parameters = _parameters(command, [word.upper() for word in words])
    except (KeyError, ValueError):
        return None
    if command in _BYTES:
        if size is not None and size > MAX_BYTES:
            return None
        parameters += f";bytes={size or _BYTES[command]}"
    return Test(f"TPM2_{'ZGen_2Phase' if command == 'ZGen' else command}", parameters.lstrip(";"))


def first_phase(test: Test) -> Test | None:
    """Return the command that goes before this one, whose time is in the extra column."""
    if test.command == "TPM2_Sign" and test.get("scheme") == "ECDAA":
        return Test("TPM2_Commit", f"key={test.get('key')};scheme=ECDAA")
    if test.command == "TPM2_ZGen_2Phase":
        return Test("TPM2_EC_Ephemeral", test.parameters)
    return None


def _parameters(command: str, words: list[str]) -> str:
    match command, words:
        case "GetRandom", []:
            return ""
        case "HMAC", ([] | ["SHA-256"]):
            return "hash=SHA256"
        case "Hash", [algorithm]:
            return f"hash={_name(algorithm)}"
        case "EncryptDecrypt", [cipher, bits, mode, ("ENCRYPT" | "DECRYPT") as direction]:
            return f"key={_name(cipher)}-{int(bits)};mode={_name(mode)};dir={direction.lower()}"
        case (("Create" | "ECDH_KeyGen" | "ECDH_ZGen"), key):
            return f"key={_key(key)}"
        case (
            ("Sign" | "VerifySignature" | "RSA_Encrypt" | "RSA_Decrypt" | "ZGen"),
            [*key, scheme],
        ):
            return f"key={_key(key)};scheme={_name(scheme)}"
    raise KeyError(command)


def _key(words: list[str]) -> str:
    match words:
        case ["HMAC" | "KEYEDHASH"]:
            return "HMAC-SHA256"
        case ["RSA", bits]:
            return f"RSA-{int(bits)}"
        case ["SYMCIPHER", cipher, bits]:
            return f"{_name(cipher)}-{int(bits)}"
        case ["ECC", curve] | [curve]:
            return f"ECC-{_name(curve, CURVES)}"
    raise KeyError(words)


def _name(number: str, names: Mapping[str, int] = ALGORITHMS) -> str:
    return {value: name for name, value in names.items()}[int(number, 0)]
