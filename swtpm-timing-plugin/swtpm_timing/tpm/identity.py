"""Which chip a TPM says it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from swtpm_timing.errors import Error
from swtpm_timing.profiles.abilities import IDENTITY
from swtpm_timing.tpm.capabilities import fixed_properties
from swtpm_timing.tpm.connection import Connection, code_of
from swtpm_timing.tpm.tpm2 import CAPABILITY_PROPERTIES, TAG_NO_SESSIONS, Code, Tpm2
from swtpm_timing.tpm.tpm12 import CAPABILITY_VERSION, TAG_REPLY, Tpm12
from swtpm_timing.tpm.wire import frame, u16, u32

# TCG TPM Vendor ID Registry.
_VENDORS = {
    "ATML": "Atmel",
    "BRCM": "Broadcom",
    "GOOG": "Google",
    "IFX": "Infineon",
    "INTC": "Intel",
    "MSFT": "Microsoft",
    "NTC": "Nuvoton",
    "NTZ": "Nationz",
    "QCOM": "Qualcomm",
    "STM": "STMicroelectronics",
    "WEC": "Winbond",
}
_NOT_STARTED = 0x100


@dataclass(frozen=True)
class Chip:
    """`manufacturer` is the TCG's code, such as IFX. What is not known is empty."""

    tpm_version: str
    manufacturer: str = ""
    model: str = ""
    firmware: str = ""

    @classmethod
    def from_properties(cls, values: Mapping[str, int]) -> "Chip":
        """Read a TPM 2.0's fixed properties, by their names in `abilities.IDENTITY`."""

        def joined(prefix: str) -> bytes:
            names = [name for name in IDENTITY if name.startswith(prefix) and name in values]
            return b"".join(u32(values[name]) for name in names)

        version = joined("firmware")
        parts = (int.from_bytes(version[at : at + 2]) for at in range(0, len(version), 2))
        firmware = ".".join(map(str, parts))
        return cls(
            "2.0", _text(joined("manufacturer")), model_of(_text(joined("vendor_string"))), firmware
        )

    @property
    def vendor(self) -> str:
        return _VENDORS.get(self.manufacturer.upper(), self.manufacturer)

    def __str__(self) -> str:
        name = " ".join(dict.fromkeys(filter(None, [self.vendor, self.model])))
        firmware = f", firmware {self.firmware}" if self.firmware else ""
        return f"{name} TPM {self.tpm_version}{firmware}".strip()


def model_of(vendor_string: str) -> str:
    """Nuvoton follows its model with a build number in binary, and with "rls"."""
    return re.sub(r"^(NPCT\d\dx).*rls$", r"\1", vendor_string)


def identify(connection: Connection) -> Chip:
    """Send a TPM 2.0 command. A TPM 1.2 is recognised by the tag of its error."""
    first = IDENTITY["manufacturer"]
    question = u32(CAPABILITY_PROPERTIES) + u32(first) + u32(1)
    answer = connection.transmit(frame(TAG_NO_SESSIONS, Code.GetCapability, question))
    if answer.startswith(u16(TAG_REPLY)):
        reply = Tpm12(connection).capability(CAPABILITY_VERSION)
        reply.take(2)
        firmware = ".".join(map(str, reply.take(4)))
        reply.take(3)  # specLevel, errataRev
        return Chip("1.2", _text(reply.take(4)), firmware=firmware)
    if not answer.startswith(u16(TAG_NO_SESSIONS)):
        raise Error("what answered is not a TPM")
    if code_of(answer) == _NOT_STARTED:
        raise Error("the TPM has not been started; run `tpm2_startup -c` first")
    return Chip.from_properties(fixed_properties(Tpm2(connection)))


def _text(letters: bytes) -> str:
    return " ".join("".join(chr(letter) for letter in letters if 0x20 <= letter < 0x7F).split())
