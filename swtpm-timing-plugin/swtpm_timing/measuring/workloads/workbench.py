"""What a test is, and the keys that tests share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from swtpm_timing.tpm import tpm2_templates as templates
from swtpm_timing.tpm.tpm2 import Blob, Code, Tpm2
from swtpm_timing.tpm.tpm12 import Ordinal
from swtpm_timing.tpm.wire import TpmError

_ORDINALS = {ordinal.name.replace("_", ""): ordinal for ordinal in Ordinal}

Step = Callable[[], object]
"""Takes one sample. It may send other commands before and after the one that is timed."""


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
    """A TPM with a parent key loaded. Each kind of key is made once: one may take a minute."""

    def __init__(self, tpm: Tpm2, parent: int) -> None:
        self.tpm = tpm
        self.parent = parent
        self._blobs: dict[bytes, Blob] = {}

    @classmethod
    @contextmanager
    def on(cls, tpm: Tpm2) -> Iterator["Workbench"]:
        try:
            parent = tpm.create_primary(templates.storage("ECC-NIST_P256"))
        except TpmError:  # some early chips have no ECC
            parent = tpm.create_primary(templates.storage("RSA-2048"))
        with tpm.flushing(parent):
            yield cls(tpm, parent)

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
