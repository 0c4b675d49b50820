"""Picks the structures of a TPM version. Both classes have the same methods."""

from swtpm_timing.attestation.formats2 import Tpm2Formats
from swtpm_timing.attestation.formats12 import Tpm12Formats
from swtpm_timing.errors import Refused
from swtpm_timing.pricing import TPM_VERSIONS


def of(tpm_version: str) -> Tpm12Formats | Tpm2Formats:
    if tpm_version not in TPM_VERSIONS:
        raise Refused(f"there is no TPM version {tpm_version!r}")
    return Tpm12Formats() if tpm_version == "1.2" else Tpm2Formats()
