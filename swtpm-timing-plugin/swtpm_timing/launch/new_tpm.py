"""How a new TPM 2.0 comes: with the chip's lockout settings, PCR banks and EK certificates.

This writes the steps. The plugin runs them, if swtpm starts on no state (preload/setup/setup.h).

An EK exists only once swtpm runs, so the plugin completes each draft: it fills in the serial
number and the key, and signs. That needs fixed offsets, which is why the DER is written here.
"""

import base64
import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from swtpm_timing._support import paths
from swtpm_timing.errors import InputError
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import PCR_BANKS
from swtpm_timing.profiles import Profile, abilities
from swtpm_timing.profiles.persona import EkCertificate, Persona

_ENDORSEMENT, _LOCKOUT, _PLATFORM = 0x4000000B, 0x4000000A, 0x4000000C
_EVICT_CONTROL, _NV_UNDEFINE_SPACE, _NV_DEFINE_SPACE, _PCR_ALLOCATE = 0x120, 0x122, 0x12A, 0x12B
_CREATE_PRIMARY, _NV_WRITE, _DICTIONARY_ATTACK_PARAMETERS = 0x131, 0x137, 0x13A
_STARTUP, _SHUTDOWN, _FLUSH_CONTEXT = 0x144, 0x145, 0x165
_FIRST_OBJECT = 0x80000000
_STOCK_LOCKOUT = (3, 1000, 1000)
_EMPTY = bytes(2)
_RSA, _AES, _SHA256, _SHA384, _NULL, _ECC, _CFB = 0x01, 0x06, 0x0B, 0x0C, 0x10, 0x23, 0x43

# ppwrite, writedefine, ppread, ownerread, authread, no_da and platformcreate.
_INDEX_ATTRIBUTES = 0x42072001

_USUAL = (
    EkCertificate(0x01C00002, "rsa2048"),
    EkCertificate(0x01C0000A, "p256"),
)
_SWTPM_SETUPS_INDICES = (0x01C00002, 0x01C0000A, 0x01C00016, 0x01C0001C, 0x01C08000)
_SWTPM_SETUPS_KEYS = (0x81010001, 0x81010002, 0x81010016, 0x8101001C)

# PolicyA of the EK Credential Profile's low range of templates, and PolicyB of its high range.
_POLICY_A = bytes.fromhex("837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa")
_POLICY_B = bytes.fromhex(
    "b26e7d28d11a50bc53d882bcf5fd3a1a074148bb35d3b4e4"
    "cb1c0ad9bde419cacb47ba09699646150f9fc000f3f80e12"
)


CA_NAME = "swtpm-timing test CA, for tests only"
_KEY_BYTES = {"rsa2048": 256, "rsa3072": 384, "p256": 64, "p384": 96}

_BOOLEAN, _INTEGER, _BITS, _OCTETS, _DER_NULL, _OID, _UTF8, _ASCII = 1, 2, 3, 4, 5, 6, 12, 22
_UTC_TIME, _GENERALIZED_TIME, _SEQUENCE, _SET, _EXPLICIT = 23, 24, 0x30, 0x31, 0xA0
_CURVES = {"p256": "1.2.840.10045.3.1.7", "p384": "1.3.132.0.34"}
_COMMENT = b"This is an emulated TPM. Anybody can sign as its CA."
_LIBTPMS = {"manufacturer": int.from_bytes(b"IBM\0"), "vendor_string_1": int.from_bytes(b"SW  ")}

# What the plugin replaces; preload/setup/steps.c has the same sizes.
_SERIAL, _SIGNATURE, _KEY_BYTE = b"\xfe" * 12, bytes(71), b"\xfd"


def steps(
    profile: Profile,
    settings: Settings,
    *,
    after_swtpm_setup: bool = False,
    keeps_banks: bool = False,
) -> str:
    """Return the text, which is empty if libtpms's own TPM will do."""
    persona = settings.persona_of(profile)
    usual = persona if persona and settings.start != "blank" else Persona()
    banks = active_banks(persona, settings)
    lines = [_allocation(banks)] if banks and not keeps_banks else []
    if usual.values.keys() & abilities.LOCKOUT:
        numbers = (
            usual.values.get(k, one)
            for k, one in zip(abilities.LOCKOUT, _STOCK_LOCKOUT, strict=True)
        )
        parameters = struct.pack(">3I", *numbers)
        lines.append(_step("run", _DICTIONARY_ATTACK_PARAMETERS, [_LOCKOUT], parameters))
    certificates = usual.items_of("ek_certificates")
    if replaces := after_swtpm_setup and usual is persona:
        lines += _removals()
    if certificates is None and (settings.start == "machine" or replaces):
        certificates = _USUAL
    for certificate in certificates or ():
        kind = "key_sizes" if certificate.key.startswith("rsa") else "curves"
        if certificate.key == "chain" or usual.has(kind, certificate.key) is not False:
            lines += _storing(certificate, usual.values)
    if not lines:
        return ""
    startup, shutdown = (_step("run", code, [], bytes(2)) for code in (_STARTUP, _SHUTDOWN))
    return "\n".join([startup, *lines, shutdown, ""])


def active_banks(persona: Persona | None, settings: Settings) -> Sequence[str]:
    """Return the banks that `pcr_banks` chooses, or else the chip's usual ones, if it has any."""
    if not (chosen := settings.options.pcr_banks):
        return (
            settings.start != "blank" and persona and persona.items_of("active_pcr_banks")
        ) or ()
    for bank in chosen.split(","):
        if persona and persona.has("pcr_banks", bank) is False:
            raise InputError(f"pcr_banks names {bank}, and this chip has no such bank")
    return chosen.split(",")


def _allocation(banks: Sequence[str]) -> str:
    selections = [
        struct.pack(">HB3s", algorithm, 3, b"\xff\xff\xff" * (bank in banks))
        for bank, algorithm in PCR_BANKS.items()
    ]
    return _step("run", _PCR_ALLOCATE, [_PLATFORM], len(selections).to_bytes(4), *selections)


def _removals() -> Iterator[str]:
    for index in _SWTPM_SETUPS_INDICES:
        yield _step("try", _NV_UNDEFINE_SPACE, [_PLATFORM, index])
    for key in _SWTPM_SETUPS_KEYS:
        yield _step("try", _EVICT_CONTROL, [_PLATFORM, key], key.to_bytes(4))


def _storing(certificate: EkCertificate, identity: Mapping[str, int]) -> Iterator[str]:
    index, key = certificate.index, certificate.key
    if key == "chain":
        content = base64.b64decode(paths.EK_CA.read_text().split("-----")[2])
        yield _definition(index, len(content))
        yield _step("run", _NV_WRITE, [_PLATFORM, index], _sized(content), bytes(2))
        return
    draft = _draft(key, certificate.size, identity)
    content = draft.der.ljust(certificate.padded_to or 0, b"\xff")
    yield _definition(index, len(content))
    creation = _sized(_EMPTY + _EMPTY), _sized(_template(key)), _EMPTY, bytes(4)
    numbers = index, draft.serial_offset, draft.key_offset, _KEY_BYTES[key]
    words = _ca_key().hex(), *(f"{number:08x}" for number in numbers), content.hex()
    yield " ".join([_step("certify", _CREATE_PRIMARY, [_ENDORSEMENT], *creation), *words])
    yield _step("run", _FLUSH_CONTEXT, [], _FIRST_OBJECT.to_bytes(4))


def _definition(index: int, size: int) -> str:
    public = struct.pack(">IHI2sH", index, _SHA256, _INDEX_ATTRIBUTES, _EMPTY, size)
    return _step("run", _NV_DEFINE_SPACE, [_PLATFORM], _EMPTY, _sized(public))


def _template(key: str) -> bytes:
    """Return template L-1, L-2, H-6 or H-3 of the EK Credential Profile."""
    low = struct.pack(">HI34s4H", _SHA256, 0x300B2, _sized(_POLICY_A), _AES, 128, _CFB, _NULL)
    high = struct.pack(">HI50s4H", _SHA384, 0x300F2, _sized(_POLICY_B), _AES, 256, _CFB, _NULL)
    rsa, ecc = _RSA.to_bytes(2), _ECC.to_bytes(2)
    return {
        "rsa2048": rsa + low + struct.pack(">HI", 2048, 0) + _sized(bytes(256)),
        "p256": ecc + low + struct.pack(">HH", 3, _NULL) + _sized(bytes(32)) * 2,
        "rsa3072": rsa + high + struct.pack(">HI", 3072, 0) + _EMPTY,
        "p384": ecc + high + struct.pack(">HH", 4, _NULL) + _EMPTY * 2,
    }[key]


def _step(verb: str, code: int, handles: Sequence[int], *parameters: bytes) -> str:
    """The first handle, if there is one, is authorised with the empty password."""
    password = struct.pack(">II5x", 9, 0x40000009) if handles else b""
    body = b"".join([*(handle.to_bytes(4) for handle in handles), password, *parameters])
    header = struct.pack(">HII", 0x8002 if handles else 0x8001, 10 + len(body), code)
    return f"{verb} {(header + body).hex()}"


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


@dataclass(frozen=True)
class _Draft:
    der: bytes
    serial_offset: int
    key_offset: int


def _ca_key() -> bytes:
    """Return the CA's private key, in DER. It is the digest of the CA's name, and so no secret."""
    scalar = hashlib.sha256(CA_NAME.encode()).digest()
    curve = _der(_EXPLICIT, _oid(_CURVES["p256"]))
    return _sequence(_der(_INTEGER, b"\1"), _der(_OCTETS, scalar), curve)


def _draft(key: str, size: int | None, identity: Mapping[str, int]) -> _Draft:
    """Return a certificate for a TPM with these fixed properties, of `size` bytes if given."""
    identity = identity if "manufacturer" in identity else _LIBTPMS
    der = _certificate(key, identity, spaces=0)
    if size:
        if size < len(der):
            raise InputError(f"a certificate for a {key} EK needs {len(der)} bytes, not {size}")
        spaces = size - len(der)
        while (short := size - len(_certificate(key, identity, spaces))) < 0:
            spaces -= 1
        # A length that outgrows its field skips a size, for which the serial number makes up.
        der = _certificate(key, identity, spaces, short)
    return _Draft(der, der.index(_SERIAL), der.index(_KEY_BYTE * _KEY_BYTES[key]))


def _certificate(key: str, identity: Mapping[str, int], spaces: int, zeros: int = 0) -> bytes:
    ecdsa_with_sha256 = _sequence(_oid("1.2.840.10045.4.3.2"))
    signed = _sequence(
        _der(_EXPLICIT, _der(_INTEGER, b"\2")),
        _der(_INTEGER, b"\1", bytes(zeros), _SERIAL),
        ecdsa_with_sha256,
        _name({"2.5.4.3": CA_NAME}),
        _sequence(_der(_UTC_TIME, b"700101000000Z"), _der(_GENERALIZED_TIME, b"99991231235959Z")),
        _name({}),
        _public_key(key),
        _der(_EXPLICIT + 3, _extensions(key, identity, _COMMENT + b" " * spaces)),
    )
    return _sequence(signed, ecdsa_with_sha256, _der(_BITS, b"\0", _SIGNATURE))


def _public_key(key: str) -> bytes:
    blank = _KEY_BYTE * _KEY_BYTES[key]
    if key in _CURVES:
        algorithm = _sequence(_oid("1.2.840.10045.2.1"), _oid(_CURVES[key]))
        return _sequence(algorithm, _der(_BITS, b"\0\4", blank))
    numbers = _sequence(_der(_INTEGER, b"\0", blank), _der(_INTEGER, b"\1\0\1"))
    algorithm = _sequence(_oid("1.2.840.113549.1.1.1"), _der(_DER_NULL))
    return _sequence(algorithm, _der(_BITS, b"\0", numbers))


def _extensions(key: str, identity: Mapping[str, int], comment: bytes) -> bytes:
    model = b"".join(identity.get(f"vendor_string_{n}", 0).to_bytes(4) for n in (1, 2, 3, 4))
    tpm = {
        "2.23.133.2.1": f"id:{identity['manufacturer']:08X}",
        "2.23.133.2.2": bytes(c for c in model if 32 <= c < 127).decode().strip() or "unknown",
        "2.23.133.2.3": f"id:{identity.get('firmware_version_1', 0):08X}",
    }
    agreement, encipherment = b"\3\x08", b"\5\x20"
    issuer_id = hashlib.sha1(CA_NAME.encode()).digest()
    return _sequence(
        _extension("2.5.29.17", _sequence(_der(_EXPLICIT + 4, _name(tpm))), is_critical=True),
        _extension("2.5.29.19", _sequence(), is_critical=True),
        _extension(
            "2.5.29.15",
            _der(_BITS, agreement if key in _CURVES else encipherment),
            is_critical=True,
        ),
        _extension("2.5.29.35", _sequence(_der(0x80, issuer_id))),
        _extension("2.5.29.37", _sequence(_oid("2.23.133.8.1"))),
        _extension("2.16.840.1.113730.1.13", _der(_ASCII, comment)),
    )


def _extension(oid: str, value: bytes, *, is_critical: bool = False) -> bytes:
    return _sequence(_oid(oid), _der(_BOOLEAN, b"\xff") * is_critical, _der(_OCTETS, value))


def _name(parts: Mapping[str, str]) -> bytes:
    pairs = (_sequence(_oid(oid), _der(_UTF8, text.encode())) for oid, text in parts.items())
    return _sequence(*(_der(_SET, pair) for pair in pairs))


def _oid(dotted: str) -> bytes:
    first, second, *rest = map(int, dotted.split("."))
    digits = []
    for number in (40 * first + second, *rest):
        digits += [number >> shift & 0x7F | 0x80 for shift in (14, 7) if number >> shift]
        digits.append(number & 0x7F)
    return _der(_OID, bytes(digits))


def _sequence(*parts: bytes) -> bytes:
    return _der(_SEQUENCE, *parts)


def _der(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes(1 if len(content) < 0x100 else 2)
    return bytes([tag, 0x80 + len(length)]) + length + content
