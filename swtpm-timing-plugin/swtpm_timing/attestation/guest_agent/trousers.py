"""A TPM 1.2, through TrouSerS. Its owner and its SRK have the well-known secret."""

from ctypes import (
    CDLL,
    Structure,
    byref,
    c_char_p,
    c_ubyte,
    c_uint32,
    c_void_p,
    cast,
    string_at,
)

from . import Failed

_WELL_KNOWN = bytes(20)

# From tss/tss_defines.h
_POLICY, _RSAKEY, _ENCDATA, _PCRS, _NV = 1, 2, 3, 4, 7
_POLICY_USAGE, _SECRET_MODE_SHA1, _ENCDATA_BIND, _PS_TYPE_SYSTEM, _ALG_AES = 1, 0x1000, 2, 2, 0x25
_KEY_IDENTITY, _KEY_BIND, _KEY_LEGACY, _KEY_2048 = 0x30, 0x50, 0x60, 0x300
_KEY_BLOB, _KEY_PUBLIC, _KEY_MODULUS = (0x40, 0x8), (0x40, 0x10), (0x140, 0x2000)
_ENCDATA_BLOB, _NV_INDEX = (0x8, 0x1), (0x1, 0)

# TCG PC Client Specific Implementation Specification, 7.4: the index, and what precedes the DER.
_EK_CERTIFICATE = 0x1000F000
_HEADER_BYTES = 7
_NV_PIECE_BYTES = 1024


class _Uuid(Structure):
    _fields_ = (("fields", c_ubyte * 10), ("node", c_ubyte * 6))


class _Validation(Structure):
    _fields_ = (
        ("version", c_ubyte * 4),
        ("nonce_size", c_uint32),
        ("nonce", c_void_p),
        ("data_size", c_uint32),
        ("data", c_void_p),
        ("signature_size", c_uint32),
        ("signature", c_void_p),
    )


class Tpm12:
    HASH = "sha1"

    def __init__(self) -> None:
        self._tspi = CDLL("libtspi.so.1")
        self._tspi.Trspi_Error_String.restype = c_char_p
        self._context = self._handle("Context_Create")
        self._call("Context_Connect", self._context, None)
        self._tpm = self._handle("Context_GetTpmObject", self._context)
        self._policy = self._new(_POLICY, _POLICY_USAGE)
        self._call("Policy_SetSecret", self._policy, _SECRET_MODE_SHA1, *_sized(_WELL_KNOWN))
        self._authorised(self._tpm)
        srk = _Uuid(node=(0, 0, 0, 0, 0, 1))
        self._srk = self._handle("Context_LoadKeyByUUID", self._context, _PS_TYPE_SYSTEM, srk)
        self._authorised(self._srk)
        self._keys: dict[str, int] = {}

    def close(self) -> None:
        self._call("Context_Close", self._context)

    def ek_certificate(self) -> list[bytes]:
        store = self._authorised(self._new(_NV, 0))
        self._call("SetAttribUint32", store, *_NV_INDEX, _EK_CERTIFICATE)
        data = self._bytes("NV_ReadValue", store, 0, size=_HEADER_BYTES)
        end = 5 + int.from_bytes(data[3:5])
        for offset in range(_HEADER_BYTES, end, _NV_PIECE_BYTES):
            size = min(_NV_PIECE_BYTES, end - offset)
            data += self._bytes("NV_ReadValue", store, offset, size=size)
        return [data[_HEADER_BYTES:]]

    def create_identity(self) -> list[bytes]:
        # TrouSerS makes an AIK only while it encrypts a request to a CA. The CA here takes the
        # request's parts in the clear, as on TPM 2.0, so any modulus will do.
        nobody = self._new(_RSAKEY, _KEY_LEGACY | _KEY_2048)
        self._call("SetAttribData", nobody, *_KEY_MODULUS, *_sized(b"\xff" * 256))
        aik = self._new(_RSAKEY, _KEY_IDENTITY | _KEY_2048)
        arguments = (self._tpm, self._srk, nobody, 0, None, aik, _ALG_AES)
        self._bytes("TPM_CollateIdentityRequest", *arguments)
        return [self._bytes("GetAttribData", aik, *part) for part in (_KEY_PUBLIC, _KEY_BLOB)]

    def load_identity(self, blob: bytes) -> None:
        self._load("AIK", blob)

    def activate(self, for_ek: bytes, credential: bytes) -> list[bytes]:
        arguments = (self._tpm, self._key("AIK"), *_sized(for_ek), *_sized(credential))
        return [self._bytes("TPM_ActivateIdentity", *arguments)]

    def reset(self, pcr: int) -> None:
        selection = self._selection([pcr])
        self._call("TPM_PcrReset", self._tpm, selection)
        self._call("Context_CloseObject", self._context, selection)

    def extend(self, pcr: int, digest: bytes) -> None:
        self._bytes("TPM_PcrExtend", self._tpm, pcr, *_sized(digest), None)

    def quote(self, nonce: bytes, pcrs: list[int]) -> tuple[bytes, bytes, list[bytes]]:
        selection = self._selection(pcrs)
        attested, signature = self._signed(
            "TPM_Quote", nonce, self._tpm, self._key("AIK"), selection
        )
        values = [self._bytes("PcrComposite_GetPcrValue", selection, pcr) for pcr in pcrs]
        self._call("Context_CloseObject", self._context, selection)
        return attested, signature, values

    def create_key(self) -> list[bytes]:
        key = self._new(_RSAKEY, _KEY_BIND | _KEY_2048)  # not migratable, unless asked
        self._call("Key_CreateKey", key, self._srk, 0)
        self._load("decryption key", self._bytes("GetAttribData", key, *_KEY_BLOB))
        return [self._bytes("GetAttribData", key, *_KEY_PUBLIC)]

    def certify_key(self, nonce: bytes) -> list[bytes]:
        return self._signed("Key_CertifyKey", nonce, self._key("decryption key"), self._key("AIK"))

    def decrypt(self, ciphertext: bytes) -> list[bytes]:
        bound = self._new(_ENCDATA, _ENCDATA_BIND)
        self._call("SetAttribData", bound, *_ENCDATA_BLOB, *_sized(ciphertext))
        return [self._bytes("Data_Unbind", bound, self._key("decryption key"))]

    def _load(self, role: str, blob: bytes) -> None:
        if role in self._keys:
            self._call("Key_UnloadKey", self._keys.pop(role))
        arguments = (self._context, self._srk, *_sized(blob))
        self._keys[role] = self._handle("Context_LoadKeyByBlob", *arguments)

    def _key(self, role: str) -> int:
        if role not in self._keys:
            raise Failed(f"no {role} is loaded")
        return self._keys[role]

    def _selection(self, pcrs: list[int]) -> int:
        selection = self._new(_PCRS, 0)
        for pcr in pcrs:
            self._call("PcrComposite_SelectPcrIndex", selection, pcr)
        return selection

    def _new(self, kind: int, flags: int) -> int:
        return self._handle("Context_CreateObject", self._context, kind, flags)

    def _authorised(self, handle: int) -> int:
        self._call("Policy_AssignToObject", self._policy, handle)
        return handle

    def _signed(self, name: str, nonce: bytes, *handles: int) -> list[bytes]:
        result = _Validation(nonce_size=len(nonce), nonce=cast(c_char_p(nonce), c_void_p))
        self._call(name, *handles, byref(result))
        return [
            self._take(result.data, result.data_size),
            self._take(result.signature, result.signature_size),
        ]

    def _handle(self, name: str, *arguments: object) -> int:
        handle = c_uint32()
        self._call(name, *arguments, byref(handle))
        return handle.value

    def _bytes(self, name: str, *arguments: object, size: int = 0) -> bytes:
        length, data = c_uint32(size), c_void_p()
        self._call(name, *arguments, byref(length), byref(data))
        return self._take(data.value or 0, length.value)

    def _take(self, address: int, size: int) -> bytes:
        data = string_at(address, size)
        self._tspi.Tspi_Context_FreeMemory(self._context, c_void_p(address))
        return data

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._tspi, f"Tspi_{name}")(*arguments):
            reason = self._tspi.Trspi_Error_String(result).decode()
            raise Failed(f"Tspi_{name}: {result:#x}, {reason}")


def _sized(data: bytes) -> tuple[int, bytes]:
    return len(data), data
