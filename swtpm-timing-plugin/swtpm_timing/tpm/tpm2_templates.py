"""Algorithm numbers, and the public templates of TPM 2.0 keys named like "ECC-NIST_P256".

Every template has noDA: no use of such a key counts towards the TPM's lockout.
"""

import hashlib
from collections.abc import Mapping

from swtpm_timing.errors import Error
from swtpm_timing.profiles import abilities
from swtpm_timing.tpm.tpm2 import EMPTY, sized
from swtpm_timing.tpm.wire import u16, u32

ALGORITHMS = {name.upper(): number for name, number in abilities.named("algorithms").items()}
CURVES = {
    "NIST_P192": 0x01,
    "NIST_P224": 0x02,
    "NIST_P256": 0x03,
    "NIST_P384": 0x04,
    "NIST_P521": 0x05,
    "BN_P256": 0x10,
    "BN_P638": 0x11,
    "SM2_P256": 0x20,
}

NO_DA = 0x400
FIXED, MADE_INSIDE, USER_WITH_AUTH = 0x12, 0x20, 0x40
RESTRICTED, DECRYPT, SIGN = 0x10000, 0x20000, 0x40000


class UnknownAlgorithmError(Error):
    """A test names a key or a scheme that has no number here."""


def algorithm(name: str) -> bytes:
    return _number(name, ALGORITHMS)


def curve(key: str) -> bytes:
    return _number(key.removeprefix("ECC-"), CURVES)


def _number(name: str, numbers: Mapping[str, int]) -> bytes:
    if name not in numbers:
        raise UnknownAlgorithmError(f"unknown algorithm {name}")
    return u16(numbers[name])


def _bits(text: str) -> bytes:
    if not text.isdecimal() or int(text) > 0xFFFF:
        raise UnknownAlgorithmError(f"unknown key size {text}")
    return u16(int(text))


NULL, SHA256 = algorithm("NULL"), algorithm("SHA256")
AES_128_CFB = algorithm("AES") + u16(128) + algorithm("CFB")


def name_of(public: bytes) -> bytes:
    return SHA256 + hashlib.sha256(public).digest()


def signing_scheme(name: str, counter: bytes = EMPTY) -> bytes:
    return algorithm(name) + SHA256 + (counter if name == "ECDAA" else b"")


def ordinary(key: str, scheme: str = "NULL", mode: str = "NULL") -> bytes:
    """Return an unrestricted key that serves any scheme, but for ECDAA, which needs its own."""
    family, _, size = key.partition("-")
    if family == "HMAC":
        return _head("KEYEDHASH", MADE_INSIDE | SIGN) + algorithm("HMAC") + algorithm(size) + EMPTY
    if family not in ("RSA", "ECC"):
        cipher = algorithm(family) + _bits(size) + algorithm(mode)
        return _head("SYMCIPHER", MADE_INSIDE | SIGN | DECRYPT) + cipher + EMPTY
    if scheme == "ECDAA":
        return _asymmetric(key, SIGN, NULL + signing_scheme(scheme))
    return _asymmetric(key, SIGN | DECRYPT, NULL + NULL)


def storage(key: str, unique: bytes = b"") -> bytes:
    """Return a parent. As a primary key, it is another key for each `unique`."""
    return _asymmetric(key, FIXED | RESTRICTED | DECRYPT, AES_128_CFB + NULL, unique)


def sealed_data() -> bytes:
    return _head("KEYEDHASH", FIXED) + NULL + EMPTY


def _head(kind: str, attributes: int) -> bytes:
    return algorithm(kind) + SHA256 + u32(attributes | USER_WITH_AUTH | NO_DA) + EMPTY


def _asymmetric(key: str, attributes: int, schemes: bytes, unique: bytes = b"") -> bytes:
    family, _, size = key.partition("-")
    head = _head(family, attributes | MADE_INSIDE) + schemes
    if family == "RSA":
        return head + _bits(size) + u32(0) + sized(unique)
    return head + curve(key) + NULL + sized(unique) + EMPTY
