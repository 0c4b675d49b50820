"""The tests by name, and the keys that they share. Parameters are spelt as in TPMScan."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from swtpm_timing.tpm import tpm2 as templates
from swtpm_timing.tpm.tpm2 import Blob, Code, Tpm2
from swtpm_timing.tpm.tpm12 import Ordinal
from swtpm_timing.tpm.wire import TpmError

_ORDINALS = {ordinal.name.replace("_", ""): ordinal for ordinal in Ordinal}

Step = Callable[[], object]
"""Takes one sample. It may send other commands before and after the one that is timed."""


_RSA = ("RSA-1024", "RSA-2048", "RSA-3072")
_ECC = ("ECC-NIST_P224", "ECC-NIST_P256", "ECC-NIST_P384", "ECC-BN_P256", "ECC-SM2_P256")
_CIPHERS = ("AES-128", "AES-192", "AES-256", "SM4-128")
_MODES = ("CBC", "CFB", "CTR", "ECB", "OFB")
_HASHES = ("SHA1", "SHA256", "SHA384", "SHA512")
_USUAL = ("RSA-2048", "ECC-NIST_P256")


@dataclass(frozen=True, order=True)
class Test:
    """A command and how it is used: Test("TPM2_Sign", "key=RSA-2048;scheme=RSASSA;bytes=32")."""

    __test__: ClassVar[bool] = False  # pytest would collect it

    command: str
    parameters: str = ""

    @classmethod
    def named(cls, text: str) -> "Test":
        """Read a TPM 2.0 test as `str` gives it, without the command's prefix."""
        return cls(*f"TPM2_{text}".split())

    def __str__(self) -> str:
        return f"{self.command} {self.parameters}".strip()

    def get(self, name: str, default: str = "") -> str:
        pairs = (pair.partition("=") for pair in self.parameters.split(";"))
        return next((value for key, _, value in pairs if key == name), default)

    @property
    def code(self) -> int:
        version, _, name = self.command.partition("_")
        return Code[name] if version == "TPM2" else _ORDINALS[name.upper()]

    @property
    def data(self) -> bytes:
        """As many bytes as the test takes."""
        return b"\x5a" * int(self.get("bytes", "0"))


class Workbench:
    """A TPM 2.0, and the keys that tests share. Each is made once, since one may take a minute."""

    def __init__(self, tpm: Tpm2) -> None:
        self.tpm = tpm
        self.loaded_parent: int | None = None
        self._blobs: dict[bytes, Blob] = {}

    @classmethod
    @contextmanager
    def on(cls, tpm: Tpm2) -> Iterator["Workbench"]:
        bench = cls(tpm)
        yield bench
        bench.flush_parent()

    @property
    def parent(self) -> int:
        """Loaded when it is needed. It is a primary key, so it comes out the same each time."""
        if self.loaded_parent is None:
            try:
                self.loaded_parent = self.tpm.create_primary(templates.storage("ECC-NIST_P256"))
            except TpmError:  # some early chips have no ECC
                self.loaded_parent = self.tpm.create_primary(templates.storage("RSA-2048"))
        return self.loaded_parent

    def flush_parent(self) -> None:
        handle, self.loaded_parent = self.loaded_parent, None
        if handle:
            self.tpm.flush(handle)

    def blob(self, test: Test) -> Blob:
        template = self.template(test)
        if template not in self._blobs:
            self._blobs[template] = self.tpm.create(self.parent, template)
        return self._blobs[template]

    def key(self, test: Test) -> AbstractContextManager[int]:
        """Keep the test's key loaded."""
        return self.tpm.flushing(self.tpm.load(self.parent, self.blob(test)))

    @staticmethod
    def template(test: Test) -> bytes:
        key = test.get("key") or f"HMAC-{test.get('hash')}"
        return templates.ordinary(key, test.get("scheme"), test.get("mode", "NULL"))


def _each(commands: str, **choices: str | int | Sequence[str | int]) -> list[Test]:
    """Return every combination of the commands and of each parameter's values."""
    pairs = [
        [f"{name}={value}" for value in ([values] if isinstance(values, str | int) else values)]
        for name, values in choices.items()
    ]
    return [
        Test(f"TPM2_{command}", ";".join(parameters))
        for command in commands.split()
        for parameters in itertools.product(*pairs)
    ]


ALGTEST = (
    *_each("GetRandom", bytes=32),
    *_each("Hash", hash=(*_HASHES, "SHA3_256", "SHA3_384", "SM3_256"), bytes=256),
    *_each("HMAC", hash="SHA256", bytes=256),
    *_each("Create", key=(*_RSA, *_ECC, *_CIPHERS, "HMAC-SHA256")),
    *_each("Sign VerifySignature", key=_RSA, scheme=("RSASSA", "RSAPSS"), bytes=32),
    *_each("Sign VerifySignature", key=_ECC, scheme=("ECDSA", "ECSCHNORR", "SM2"), bytes=32),
    *_each("Sign", key=_ECC, scheme="ECDAA", bytes=32),
    *_each("Commit", key=_ECC, scheme="ECDAA"),
    *_each("RSA_Encrypt RSA_Decrypt", key=_RSA, scheme=("NULL", "OAEP", "RSAES"), bytes=64),
    *_each("ECDH_KeyGen ECDH_ZGen", key=_ECC),
    *_each("EC_Ephemeral ZGen_2Phase", key=_ECC, scheme=("ECDH", "SM2")),
    *_each("EncryptDecrypt", key=_CIPHERS, mode=_MODES, dir=("encrypt", "decrypt"), bytes=256),
)
"""What tpm2-algtest times."""

FURTHER = (
    *_each("CreatePrimary CreateLoaded", key=(*_USUAL, "ECC-NIST_P384", "RSA-3072")),
    *_each("CreateLoaded", key=("HMAC-SHA256", "AES-128")),
    *_each("Load", key=(*_USUAL, "HMAC-SHA256")),
    *_each("LoadExternal ReadPublic ContextSave ContextLoad", key=_USUAL),
    *_each("FlushContext", key="ECC-NIST_P256"),
    *_each("Unseal", bytes=32),
    *_each("Quote", key="RSA-2048", scheme="RSASSA", pcrs=8),
    *_each("Quote", key="ECC-NIST_P256", scheme="ECDSA", pcrs=8),
    *_each("Certify", key="RSA-2048", scheme="RSASSA"),
    *_each("Certify", key="ECC-NIST_P256", scheme="ECDSA"),
    *_each("GetRandom", bytes=8),
    *_each("GetCapability", properties=(1, 32)),
    *_each("ReadClock TestParms"),
    *_each("PCR_Read", pcrs=(1, 8)),
    *_each("PCR_Extend", hash="SHA256"),
    *_each("PCR_Event", bytes=64),
    *_each("StartAuthSession"),
    *_each("StartAuthSession", key=_USUAL),
    *_each("PolicyPCR", pcrs=8),
    *_each("PolicyCommandCode PolicyAuthValue PolicySecret PolicyGetDigest PolicyRestart"),
    *_each("Hash", hash="SHA256", bytes=(32, 1024)),
    *_each("HashSequenceStart HMAC_Start", hash="SHA256"),
    *_each("SequenceUpdate", hash=_HASHES, bytes=(128, 1024)),
    *_each("SequenceComplete", hash="SHA256", bytes=32),
    *_each("EncryptDecrypt2", key=_CIPHERS, mode=_MODES, dir=("encrypt", "decrypt"), bytes=256),
    *_each("NV_DefineSpace NV_UndefineSpace", bytes=32),
    *_each("NV_Write NV_Read", bytes=(32, 512)),
    *_each("NV_ReadPublic NV_Increment"),
)
"""What applications use besides, and nobody has published times for."""

CATALOGUE = ALGTEST + FURTHER
