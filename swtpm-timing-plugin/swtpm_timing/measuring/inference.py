"""Infers the work of a real TPM 2.0's commands from their bytes, of which it keeps nothing.

A command does the work of the same test on a swtpm, with the key that was seen to be loaded.
"""

import functools
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from swtpm_timing import pricing
from swtpm_timing.errors import Error
from swtpm_timing.measuring.workloads import shipped_work
from swtpm_timing.profiles import abilities
from swtpm_timing.tpm.connection import HEADER_SIZE, code_of
from swtpm_timing.tpm.wire import Reader
from swtpm_timing.traces.reader import Needs, Record, Swaps, context_work

_MAX_REMEMBERED = 4096
_SLOTS = 3
_PASSWORD, _TRANSIENT, _PERSISTENT, _SESSIONS = 0x40000009, 0x80, 0x81, (0x02, 0x03)
_USES = ("sealed", "sealed", "decrypt", "storage", "sign", "attestation", *["sign-decrypt"] * 2)
_CREATES = ("Create", "CreateLoaded", "CreatePrimary")
_OPEN_A_SEQUENCE = ("HashSequenceStart", "HMAC_Start")
_END_A_SEQUENCE = ("SequenceComplete", "EventSequenceComplete")
# The commands that compute with a key: the place of its handle, and the test that does the same.
_WITH_A_KEY = {
    **dict.fromkeys(("Sign", "VerifySignature", "Quote", "StartAuthSession"), (0, "")),
    **dict.fromkeys(("RSA_Encrypt", "RSA_Decrypt", "ECDH_KeyGen", "ECDH_ZGen"), (0, "")),
    **dict.fromkeys(("Certify", "GetTime", "GetSessionAuditDigest"), (1, "Certify")),
    **dict.fromkeys(("CertifyCreation", "NV_Certify"), (0, "Certify")),
    "ActivateCredential": (1, "StartAuthSession"),
    "Import": (0, "StartAuthSession"),
    "PolicySigned": (0, "VerifySignature"),
}
_SCHEMES = {"rsassa", "rsapss", "oaep", "rsaes", "ecdsa", "ecschnorr", "sm2", "ecdaa"}
_SESSION_OPS = {"hmac": 2, "sha256_block": 14}


@dataclass(frozen=True)
class _Key:
    """`kind` is as a variant begins: rsa2048, p256, keyedhash. `scheme` may be a hash."""

    kind: str
    scheme: str = ""
    number: int | None = None
    use: str | None = None


_UNSEEN = _Key("rsa2048")
_SESSION = _Key("session")


@dataclass
class Holdings:
    """What one open device holds, by handle. Only a resource manager swaps it."""

    is_managed: bool
    keys: dict[int, _Key] = field(default_factory=dict)


class Observer:
    """Turns the commands of one TPM into the lines of a trace."""

    def __init__(self) -> None:
        self.count = 0
        self._end = 0.0
        self._key_count = 0
        self._known: dict[Hashable, _Key] = {}  # by public area, saved context or lasting handle

    def record(
        self, held: Holdings, request: bytes, response: bytes, time: float, ms: float
    ) -> Record:
        command, rc = _name(code_of(request)), code_of(response)
        sessions, parameters, needs = pricing.parse_request(request)
        before = dict(held.keys)
        fields: dict[str, Any] = {"ops": {}, "assumed_work": not rc}
        with suppress(Error):  # It is cut short, or its parameters are encrypted.
            if not rc:
                fields = self._follow(held, command[5:], request, parameters, response)
                fields["ops"] = dict(fields["ops"] + _end_sessions(held, sessions))
        ended = len(before.keys() - held.keys.keys())
        swaps = Swaps(_kinds(before), _kinds(held.keys), ended)
        idle_ms = max(time - self._end, 0) * 1000 if self.count else 0.0
        self.count, self._end = self.count + 1, time + ms / 1000
        return Record(
            **fields,
            seq=self.count,
            time=round(time, 6),
            command=command,
            rc=rc,
            in_bytes=len(request),
            out_bytes=len(response),
            needs=_named(needs),
            charged_ms=round(ms, 6),
            delivered_ms=round(ms, 6),
            basis="measured",
            idle_ms=round(idle_ms, 6),
            swaps=swaps if held.is_managed and (before or held.keys) else None,
        )

    def _follow(
        self, held: Holdings, command: str, request: bytes, parameters: bytes, response: bytes
    ) -> dict[str, Any]:
        """Note what a command has loaded or flushed, and return the fields of its work."""
        first, made = _handle(request), _handle(response)
        place, like = _WITH_A_KEY.get(command, (None, ""))
        key = None
        if command in (*_CREATES, "Load", "LoadExternal"):
            key = self._new_key(command, first, parameters, response)
            held.keys |= {} if command == "Create" else {made: key}
        elif command == "ContextLoad":
            usual = _SESSION if made >> 24 in _SESSIONS else _UNSEEN
            key = held.keys[made] = self._known.get(hash(request[HEADER_SIZE:]), usual)
        elif command == "ContextSave":
            key = self._remember(hash(response[HEADER_SIZE:]), held.keys.get(first, _UNSEEN))
        elif command in _OPEN_A_SEQUENCE:
            held.keys[made] = _Key("sequence", _hash_in(parameters))
        elif command == "SequenceUpdate":
            key = held.keys.get(first)
        elif command == "ReadPublic":
            self._learn(held, first, self._key_of(_parameters_of(response, 0).sized(2)))
        elif command == "EvictControl":
            self._learn(held, int.from_bytes(request[-4:]), held.keys.get(_handle(request, 1)))
        elif place is not None and (handle := _handle(request, place)) >> 24 >= _TRANSIENT:
            key = held.keys.get(handle) or self._known.get(handle, _UNSEEN)

        if command == "StartAuthSession":
            held.keys[made] = _SESSION
        elif command == "FlushContext" or (command == "ContextSave" and first >> 24 in _SESSIONS):
            held.keys.pop(first, None)
        elif command in _END_A_SEQUENCE:
            held.keys.pop(_handle(request, _END_A_SEQUENCE.index(command)), None)
        while len(held.keys) > 2 * _SLOTS:  # A capture may lack the commands that flushed some.
            del held.keys[next(iter(held.keys))]

        ops, variant = _work(like or command, key, parameters, response)
        fields = {"ops": Counter(ops), "assumed_work": ops is None or key is _UNSEEN or bool(like)}
        fields |= {"variant": variant}
        if key and key.number and not command.startswith("Context"):
            fields |= {"key": key.number, "key_use": key.use}
            fields |= {"template": f"{key.number:08x}"} if command == "CreatePrimary" else {}
        if command in ("PCR_Extend", "PCR_Event") and first < 24:
            fields["pcr"] = first
        return fields

    def _new_key(self, command: str, parent: int, parameters: bytes, response: bytes) -> _Key:
        reader = (
            _parameters_of(response, command != "Create")
            if command in _CREATES[:2]
            else Reader(parameters)
        )
        reader.sized(2)  # the secret part
        return self._key_of(reader.sized(2), parent if command == "CreatePrimary" else None)

    def _key_of(self, public: bytes, hierarchy: int | None = None) -> _Key:
        if known := self._known.get(identity := hash((public, hierarchy))):
            return known
        self._key_count += 1
        use = _USES[int.from_bytes(public[4:8]) >> 16 & 7]
        return self._remember(identity, _Key(*_kind_and_scheme(public), self._key_count, use))

    def _learn(self, held: Holdings, handle: int, key: _Key | None) -> None:
        if key and handle >> 24 == _PERSISTENT:
            self._remember(handle, key)
        elif key and held.keys.get(handle) is _UNSEEN:
            held.keys[handle] = key

    def _remember(self, name: Hashable, key: _Key) -> _Key:
        if len(self._known) == _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[name] = key
        return key


def _handle(message: bytes, place: int = 0) -> int:
    return int.from_bytes(message[HEADER_SIZE + 4 * place : HEADER_SIZE + 4 * place + 4])


def _parameters_of(response: bytes, handles: int) -> Reader:
    return Reader(response[HEADER_SIZE + 4 * handles + 4 * (response[1] == 2) :])


def _kinds(keys: dict[int, _Key]) -> tuple[str, ...]:
    return tuple(sorted((key.kind for key in keys.values()), key=_SESSION.kind.__eq__))


@functools.lru_cache(maxsize=1024)
def _name(code: int) -> str:
    return pricing.spelling_of(f"TPM2_{code:#010x}") or ""


@functools.lru_cache(maxsize=1024)
def _named(needs: tuple[tuple[int, int, int], ...]) -> Needs:
    found: dict[str, Any] = {}
    for kind, number, size in needs:
        name = pricing.ability_name(kind, number)
        if kind < len(abilities.KINDS):
            found[abilities.KINDS[kind]] = (*found.get(abilities.KINDS[kind], ()), name)
        else:
            found.setdefault("limits", {})[name] = size
    return Needs(**found)


def _algorithm(reader: Reader) -> str:
    return abilities.name_of("algorithms", reader.number(2))


def _hash_in(parameters: bytes) -> str:
    """Return the hash that follows a command's first buffer."""
    (reader := Reader(parameters)).sized(2)
    return name if f"{(name := _algorithm(reader))}_block" in pricing.OPS else "sha256"


def _kind_and_scheme(public: bytes) -> tuple[str, str]:
    reader = Reader(public)
    kind = _algorithm(reader)
    reader.take(6)  # nameAlg, objectAttributes
    reader.sized(2)  # authPolicy
    if kind == "keyedhash":
        return kind, ""
    if (cipher := _algorithm(reader)) != "null":
        cipher += str(reader.number(2))
        reader.take(2)
    if kind == "symcipher":
        return cipher, ""
    scheme = _algorithm(reader)
    reader.take({"null": 0, "rsaes": 0, "ecdaa": 4}.get(scheme, 2))
    number = reader.number(2)
    name = f"rsa{number}" if kind == "rsa" else abilities.name_of("curves", number)
    if not {f"rsa_sign_{number}", f"ecc_sign_{name}"} & {*pricing.OPS} or kind not in (
        "rsa",
        "ecc",
    ):
        raise Error("this is no key that has a price")
    return name, scheme


def _end_sessions(held: Holdings, area: bytes) -> Counter[str]:
    """Forget the sessions that a command has ended, and return the work of all that it used."""
    ops, reader = Counter[str](), Reader(area)
    while reader.rest:
        handle, _nonce, attributes = reader.number(4), reader.sized(2), reader.number(1)
        if reader.sized(2) and handle != _PASSWORD:
            ops.update(_SESSION_OPS)
        if not attributes & 1:  # continueSession
            held.keys.pop(handle, None)
    return ops


def _work(
    command: str, key: _Key | None, parameters: bytes, response: bytes
) -> tuple[dict[str, int] | None, str]:
    """Return a command's ops, if any test is like it, and its variant."""
    kind = key.kind if key else ""
    if command in ("ContextLoad", "ContextSave"):
        return dict(context_work(f"TPM2_{command}", kind).ops), ""
    if command in ("Hash", "SequenceUpdate"):
        name = _hash_in(parameters) if command == "Hash" else key.scheme if key else ""
        ticket = {"hmac": 1, "sha512_block": 4} if command == "Hash" else {}
        blocks = len(parameters) // (64 if name in ("sha1", "sha256") else 128) + 1
        return ticket | {f"{name or 'sha256'}_block": blocks}, name
    scheme = ""
    if key and command in ("Sign", "VerifySignature", "RSA_Encrypt", "RSA_Decrypt"):
        reader = _parameters_of(response, 0) if command == "Sign" else Reader(parameters)
        reader.sized(2 * (command != "Sign"))
        scheme = next((one for one in (_algorithm(reader), key.scheme) if one in _SCHEMES), "null")
    names_key = key and command not in ("Load", "LoadExternal")
    return _ops_of_test(command, kind, scheme), ":".join(
        filter(None, [kind, scheme])
    ) if names_key else ""


@functools.cache
def _ops_of_test(command: str, kind: str, scheme: str) -> dict[str, int] | None:
    family = (
        "RSA-2048"
        if kind[:3] == "rsa"
        else "ECC-NIST_P256"
        if f"ecc_sign_{kind}" in pricing.OPS
        else "HMAC-SHA256"
        if kind
        else ""
    )
    tests = [(test, work) for test, work in _tests().items() if test.command == f"TPM2_{command}"]
    tests.sort(
        key=lambda one: (one[0].get("key") != family, one[0].get("scheme").lower() != scheme)
    )
    for _, work in (one for one in tests[:1] if not one[1].rc):
        size = kind.removeprefix("rsa")
        sized = {
            op: f"{op.rpartition('_')[0]}_{size}" for op in work.ops if op[:4] in ("rsa_", "ecc_")
        }
        if set(sized.values()) <= set(pricing.OPS):
            return {sized.get(op, op): count for op, count in work.ops.items()}
    return None


_tests = functools.cache(shipped_work)
