"""Checks quotes and certified keys. Each way to fail is a `Refused` with its own reason."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import padding

from swtpm_timing.attestation import certificates, formats
from swtpm_timing.attestation.evidence import CertifiedKey, Quote
from swtpm_timing.errors import InputError, Refused

_PCRS = range(24)


def digest(tpm_version: str, data: bytes) -> bytes:
    """Hash as the PCRs do: with SHA-1 on TPM 1.2, and SHA-256 on TPM 2.0."""
    return hashlib.new(formats.of(tpm_version).hash.name, data).digest()


def pcr_value(tpm_version: str, digests: Iterable[bytes]) -> bytes:
    """Return what a PCR holds that started at zero and was extended with these."""
    value = bytes(formats.of(tpm_version).hash.digest_size)
    for one in digests:
        value = digest(tpm_version, value + one)
    return value


@dataclass(frozen=True)
class Recipient:
    """A key that was verified to live in a TPM. Get one from `Verifier.check_key`."""

    tpm_version: str
    public: bytes

    def encrypt(self, plaintext: bytes) -> bytes:
        """Return what `Agent.decrypt` turns back into a short secret, on that TPM alone."""
        tpm = formats.of(self.tpm_version)
        if not 0 < len(plaintext) <= tpm.max_plaintext_bytes:
            raise InputError(f"a TPM's key encrypts 1 to {tpm.max_plaintext_bytes} bytes")
        return tpm.encrypt(self.public, plaintext)


class Verifier:
    """Trusts the AIKs that one privacy CA certified. Each check needs a fresh nonce."""

    def __init__(self, tpm_version: str, authority: x509.Certificate) -> None:
        self.tpm_version = tpm_version
        self._tpm = formats.of(tpm_version)
        self._authority = authority

    def check_quote(
        self, quote: Quote, certificate: bytes, nonce: bytes, expected: Mapping[int, bytes | None]
    ) -> dict[int, bytes]:
        """Return the values of the `expected` PCRs. One that maps to None may hold anything."""
        self._check_signature("quote", quote, certificate)
        size = self._tpm.hash.digest_size
        if any(pcr not in _PCRS or len(value) != size for pcr, value in quote.pcrs.items()):
            raise Refused("the quote is malformed: it has a value that no PCR can hold")
        quoted_nonce, covers = self._tpm.quoted(quote)
        self._check_nonce("quote", quoted_nonce, nonce)
        if not covers:
            raise Refused("the PCR values are not those that were quoted")
        for pcr, wanted in sorted(expected.items()):
            if pcr not in quote.pcrs:
                raise Refused(f"the quote leaves out PCR {pcr}")
            if wanted is not None and quote.pcrs[pcr] != wanted:
                values = f"{quote.pcrs[pcr].hex()}, not {wanted.hex()}"
                raise Refused(f"PCR {pcr} differs from its known-good value: it is {values}")
        return {pcr: quote.pcrs[pcr] for pcr in expected}

    def check_key(self, key: CertifiedKey, certificate: bytes, nonce: bytes) -> Recipient:
        """Return a way to encrypt to a key that was made in the AIK's TPM and cannot leave it."""
        self._check_signature("key's certification", key, certificate)
        certified_nonce, same = self._tpm.certified(key.attested, key.public)
        self._check_nonce("key's certification", certified_nonce, nonce)
        if not same:
            raise Refused("the key is not the one that was certified")
        return Recipient(self.tpm_version, key.public)

    def _check_signature(self, what: str, signed: Quote | CertifiedKey, certificate: bytes) -> None:
        stranger = "the AIK certificate is not from the privacy CA"
        aik = certificates.certified_key("AIK", certificate, [self._authority], stranger)
        try:
            aik.verify(signed.signature, signed.attested, padding.PKCS1v15(), self._tpm.hash)
        except InvalidSignature:
            raise Refused(f"the {what} is not signed by the certified AIK") from None

    def _check_nonce(self, what: str, signed: bytes, nonce: bytes) -> None:
        if signed != digest(self.tpm_version, nonce):
            raise Refused(f"the {what} is not fresh: it answers another nonce")
