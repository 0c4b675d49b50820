"""A TPM 2.0, through the System API of tpm2-tss. Its hierarchies have the empty password.

The keys are children of the RSA EK, as `tpm2_createak` makes them. They stay loaded, and the agent
opens the TPM itself: the kernel's resource manager would load and save each around every command.
"""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import (
    CDLL,
    Array,
    Structure,
    byref,
    c_char,
    c_char_p,
    c_size_t,
    c_ubyte,
    c_uint16,
    c_uint32,
    c_void_p,
    create_string_buffer,
    string_at,
)
from struct import pack

from . import Failed

_PASSWORD, _NULL, _ENDORSEMENT = 0x40000009, 0x40000007, 0x4000000B
_EK, _EK_CERTIFICATE = 0x81010001, 0x01C00002  # TCG EK Credential Profile
_RSA, _SHA256, _NO_ALGORITHM, _RSASSA, _OAEP = 0x01, 0x0B, 0x10, 0x14, 0x17
_OWNER, _AES, _CFB, _EK_ATTRIBUTES = 0x40000001, 0x06, 0x43, 0x300B2
_EK_POLICY = bytes.fromhex("837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa")
_NO_SUCH_PARENT = ": 0x18b,"
_POLICY_SESSION = 1
# fixedTPM, fixedParent, sensitiveDataOrigin, userWithAuth, noDA
_IN_TPM, _RESTRICTED, _DECRYPT, _SIGN = 0x472, 0x10000, 0x20000, 0x40000

_TRY_AGAIN = (0x908, 0x90A, 0x922)  # TPM_RC_YIELDED, TPM_RC_TESTING, TPM_RC_RETRY
_PAUSES_S = (0, 0.02, 0.1, 0.5, 2)
_NV_PIECE_BYTES = 768
_PCRS_PER_READ = 8
_QUOTE_TRIES = 5
_STRUCTURE_BYTES = 4096  # more than any that is used here


class _Session(Structure):
    _fields_ = (
        ("handle", c_uint32),
        ("nonce", c_uint16 * 33),
        ("attributes", c_ubyte),
        ("hmac", c_uint16 * 33),
    )


class _Sessions(Structure):
    _fields_ = (("count", c_uint16), ("sessions", _Session * 3))


class Tpm2:
    HASH = "sha256"

    def __init__(self) -> None:
        os.environ.setdefault("TSS2_LOG", "all+none")  # failures go into the replies
        self._sys, self._mu = CDLL("libtss2-sys.so.1"), CDLL("libtss2-mu.so.0")
        self._decode = CDLL("libtss2-rc.so.0").Tss2_RC_Decode
        self._decode.restype = c_char_p
        name, tcti = os.environ.get("TPM2TOOLS_TCTI", "device:/dev/tpm0"), c_void_p()
        loader = CDLL("libtss2-tctildr.so.0")
        self._check(name, loader.Tss2_TctiLdr_Initialize(name.encode(), byref(tcti)))
        size = c_size_t(self._sys.Tss2_Sys_GetContextSize(c_size_t(0)))
        self._context = create_string_buffer(size.value)
        self._check("Initialize", self._sys.Tss2_Sys_Initialize(self._context, size, tcti, None))
        self._keys: dict[str, int] = {}

    def close(self) -> None:
        for role in list(self._keys):
            self._unload(role)

    def ek_certificate(self) -> list[bytes]:
        public = _split(self._call("NV_ReadPublic", _EK_CERTIFICATE, None, _out(), _out()))[0]
        end, data = int.from_bytes(public[-2:]), b""
        index = (_EK_CERTIFICATE, _EK_CERTIFICATE, _sessions(_PASSWORD))
        for offset in range(0, end, _NV_PIECE_BYTES):
            size = min(_NV_PIECE_BYTES, end - offset)
            data += self._call("NV_Read", *index, size, offset, _out())[2:]
        return [data]

    def create_identity(self) -> list[bytes]:
        return self._create(_RESTRICTED | _SIGN, _RSASSA)

    def load_identity(self, blob: bytes) -> None:
        self._load("AIK", blob)

    def activate(self, for_ek: bytes, credential: bytes) -> list[bytes]:
        handles = (self._key("AIK"), _EK)
        blobs = (self._tpm2b("ID_OBJECT", credential), self._tpm2b("ENCRYPTED_SECRET", for_ek))
        with self._ek_session() as session:
            sessions = _sessions(_PASSWORD, session)
            return [self._call("ActivateCredential", *handles, sessions, *blobs, _out())[2:]]

    def reset(self, pcr: int) -> None:
        self._call("PCR_Reset", pcr, _sessions(_PASSWORD))

    def extend(self, pcr: int, digest: bytes) -> None:
        digests = self._structure("TPML_DIGEST_VALUES", pack(">IH", 1, _SHA256) + digest)
        self._call("PCR_Extend", pcr, _sessions(_PASSWORD), digests)

    def quote(self, nonce: bytes, pcrs: list[int]) -> tuple[bytes, bytes, list[bytes]]:
        """A quote has only a digest of the values: ask again if one changes before it is read."""
        for _ in range(_QUOTE_TRIES):
            key = (self._key("AIK"), _sessions(_PASSWORD))
            attested, signature = self._signed("Quote", key, nonce, self._selection(pcrs))
            values = list(self._read(pcrs))
            if attested.endswith(hashlib.sha256(b"".join(values)).digest()):
                return attested, signature, values
        raise Failed(f"the PCRs changed during each of {_QUOTE_TRIES} quotes")

    def create_key(self) -> list[bytes]:
        self._unload("decryption key")  # with it, the AIK and the EK, a TPM may be full
        public, blob = self._create(_DECRYPT, _OAEP)
        self._load("decryption key", blob)
        return [public]

    def certify_key(self, nonce: bytes) -> list[bytes]:
        keys = (self._key("decryption key"), self._key("AIK"), _sessions(_PASSWORD, _PASSWORD))
        return self._signed("Certify", keys, nonce)

    def decrypt(self, ciphertext: bytes) -> list[bytes]:
        key = (self._key("decryption key"), _sessions(_PASSWORD))
        message, scheme = self._tpm2b("PUBLIC_KEY_RSA", ciphertext), self._none("TPMT_RSA_DECRYPT")
        return [self._call("RSA_Decrypt", *key, message, scheme, None, _out())[2:]]

    def _create(self, attributes: int, scheme: int) -> list[bytes]:
        """Return a new key's TPMT_PUBLIC, and the blob to load it from."""
        head = pack(">HHIH", _RSA, _SHA256, _IN_TPM | attributes, 0)
        template = head + pack(">HHHHIH", _NO_ALGORITHM, scheme, _SHA256, 2048, 0, 0)
        inputs = (self._tpm2b("SENSITIVE_CREATE", bytes(4)), self._tpm2b("PUBLIC", template))
        outputs = [_out() for _ in range(5)]

        def create() -> bytes:
            with self._ek_session() as session:
                parent = (_EK, _sessions(session))
                return self._call("Create", *parent, *inputs, None, self._selection([]), *outputs)

        try:
            reply = create()
        except Failed as error:
            if _NO_SUCH_PARENT not in str(error):
                raise
            self._persist_ek()
            reply = create()
        private, rest = _split(reply)
        public = _split(rest)[0]
        return [public, _sized(private) + public]

    def _persist_ek(self) -> None:
        """A chip comes with its EK's certificate, but the key itself has yet to be derived."""
        head = pack(">HHI", _RSA, _SHA256, _EK_ATTRIBUTES) + _sized(_EK_POLICY)
        rest = pack(">HHHHHI", _AES, 128, _CFB, _NO_ALGORITHM, 2048, 0) + _sized(bytes(256))
        inputs = (self._tpm2b("SENSITIVE_CREATE", bytes(4)), self._tpm2b("PUBLIC", head + rest))
        handle, outputs = c_uint32(), [_out() for _ in range(5)]
        more = (None, self._selection([]), byref(handle), *outputs)
        self._call("CreatePrimary", _ENDORSEMENT, _sessions(_PASSWORD), *inputs, *more)
        try:
            self._call("EvictControl", _OWNER, handle, _sessions(_PASSWORD), _EK)
        finally:
            self._call("FlushContext", handle)

    def _load(self, role: str, blob: bytes) -> None:
        self._unload(role)
        private, public = _split(blob)
        parts, handle = (self._tpm2b("PRIVATE", private), self._tpm2b("PUBLIC", public)), c_uint32()
        with self._ek_session() as session:
            self._call("Load", _EK, _sessions(session), *parts, byref(handle), _out())
        self._keys[role] = handle.value

    def _unload(self, role: str) -> None:
        if role in self._keys:
            self._call("FlushContext", self._keys.pop(role))

    def _key(self, role: str) -> int:
        if role not in self._keys:
            raise Failed(f"no {role} is loaded")
        return self._keys[role]

    @contextmanager
    def _ek_session(self) -> Iterator[int]:
        """Satisfy the EK's policy, for one command. The TPM ends the session if that succeeds."""
        handle, nonce = c_uint32(), self._tpm2b("NONCE", os.urandom(16))
        kind = (_POLICY_SESSION, self._none("TPMT_SYM_DEF"), _SHA256)
        self._call("StartAuthSession", _NULL, _NULL, None, nonce, None, *kind, byref(handle), None)
        try:
            handles = (_ENDORSEMENT, handle, _sessions(_PASSWORD))
            self._call("PolicySecret", *handles, None, None, None, 0, _out(), _out())
            yield handle.value
        except Failed:
            self._call("FlushContext", handle)
            raise

    def _read(self, pcrs: list[int]) -> Iterator[bytes]:
        for first in range(0, len(pcrs), _PCRS_PER_READ):
            some = pcrs[first : first + _PCRS_PER_READ]
            reply = self._call("PCR_Read", None, self._selection(some), _out(), _out(), _out())
            digests = reply[18:]  # after a counter, the selection and a count
            if not digests:
                raise Failed("the TPM's SHA-256 bank is not active")
            while digests:
                value, digests = _split(digests)
                yield value

    def _signed(
        self, name: str, keys: Sequence[object], nonce: bytes, *more: object
    ) -> list[bytes]:
        data, scheme = self._tpm2b("DATA", nonce), self._none("TPMT_SIG_SCHEME")
        attested, signature = _split(self._call(name, *keys, data, scheme, *more, _out(), _out()))
        return [attested, signature[6:]]  # after its scheme, hash and size

    def _selection(self, pcrs: list[int]) -> Array[c_char]:
        bits = sum(1 << pcr for pcr in pcrs).to_bytes(3, "little")
        wire = pack(">IHB", 1, _SHA256, 3) + bits if pcrs else bytes(4)
        return self._structure("TPML_PCR_SELECTION", wire)

    def _none(self, kind: str) -> Array[c_char]:
        return self._structure(kind, pack(">H", _NO_ALGORITHM))

    def _tpm2b(self, kind: str, content: bytes) -> Array[c_char]:
        return self._structure(f"TPM2B_{kind}", _sized(content))

    def _structure(self, kind: str, wire: bytes) -> Array[c_char]:
        """Let the library lay out a structure from its form on the wire."""
        structure = _out()
        unmarshal = getattr(self._mu, f"Tss2_MU_{kind}_Unmarshal")
        self._check(kind, unmarshal(wire, c_size_t(len(wire)), None, structure))
        return structure

    def _call(self, name: str, *arguments: object) -> bytes:
        """Run a command, and return its response's parameters as they were on the wire."""
        function = getattr(self._sys, f"Tss2_Sys_{name}")
        for pause in _PAUSES_S:
            if (result := function(self._context, *arguments, None)) not in _TRY_AGAIN:
                break
            time.sleep(pause)
        self._check(f"TPM2_{name}", result)
        size, data = c_size_t(), c_void_p()
        self._check(name, self._sys.Tss2_Sys_GetRpBuffer(self._context, byref(size), byref(data)))
        return string_at(data, size.value)

    def _check(self, what: str, result: int) -> None:
        if result:
            raise Failed(f"{what}: {result:#x}, {self._decode(result).decode()}")


def _sessions(*handles: int) -> object:
    return byref(_Sessions(len(handles), tuple(_Session(handle) for handle in handles)))


def _out() -> Array[c_char]:
    return create_string_buffer(_STRUCTURE_BYTES)


def _sized(data: bytes) -> bytes:
    return pack(">H", len(data)) + data


def _split(data: bytes) -> tuple[bytes, bytes]:
    """Return the content of the TPM2B at the front, and the rest."""
    end = 2 + int.from_bytes(data[:2])
    return data[2:end], data[end:]
