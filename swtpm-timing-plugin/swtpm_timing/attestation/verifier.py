"""The host's side of attestation: a privacy CA, which certifies that an AIK is in a genuine TPM
without saying in which, and a verifier of quotes and keys. Each failure is a `Refused`.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hmac import compare_digest
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from OpenSSL import crypto

from swtpm_timing.attestation import structures
from swtpm_timing.attestation.agent import Agent, AgentFailed
from swtpm_timing.attestation.structures import (
    CertifiedKey,
    Challenge,
    Identity,
    IdentityRequest,
    Quote,
)
from swtpm_timing.errors import InputError, Refused

_NAME = "swtpm-timing privacy CA"
_VALID = timedelta(days=30)
_CLOCK_SKEW = timedelta(hours=1)
_PCRS = range(24)
# The TCG's extended key usages.
_PURPOSES = {
    "EK": x509.ObjectIdentifier("2.23.133.8.1"),
    "AIK": x509.ObjectIdentifier("2.23.133.8.3"),
}


class PrivacyCa:
    """A new authority, which knows the TPMs whose EK certificates one of `ek_issuers` signed.

    Those are PEM files. Its own key exists in this object only.
    """

    def __init__(self, ek_issuers: Iterable[Path]) -> None:
        self._ek_issuers = [_read(path) for path in ek_issuers]
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.certificate = self._issue(
            _NAME, self._key.public_key(), x509.BasicConstraints(True, 0)
        )

    def enrol(self, agent: Agent, name: str = "AIK") -> Identity:
        """Have a guest make an AIK, and certify it. It stays loaded in the agent."""
        request, blob = agent.create_identity()
        return Identity(self.certify(request, agent.activate, name), blob)

    def certify(
        self, request: IdentityRequest, activate: Callable[[Challenge], bytes], name: str = "AIK"
    ) -> bytes:
        """Return an AIK's certificate, in DER, if `activate` finds the secret in a challenge."""
        tpm = structures.of(request.tpm_version)
        unknown_issuer = "the EK certificate is from an unknown TPM"
        ek = _certified_key("EK", request.ek_certificate, self._ek_issuers, unknown_issuer)
        aik, secret = tpm.aik(request.aik_public), os.urandom(32)
        elsewhere = "the AIK is not in the EK's TPM"
        try:
            answer = activate(tpm.challenge(ek, request.aik_public, secret))
        except AgentFailed as error:
            raise Refused(f"{elsewhere}: {error}") from error
        if not compare_digest(answer, secret):
            raise Refused(f"{elsewhere}: the answer to the challenge is wrong")
        purpose = x509.ExtendedKeyUsage([_PURPOSES["AIK"]])
        return self._issue(name, aik, purpose).public_bytes(serialization.Encoding.DER)

    def _issue(
        self, name: str, key: rsa.RSAPublicKey | ec.EllipticCurvePublicKey, use: x509.ExtensionType
    ) -> x509.Certificate:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=_common_name(_NAME),
            subject_name=_common_name(name),
            public_key=key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + _VALID,
        )
        return builder.add_extension(use, critical=True).sign(self._key, hashes.SHA256())


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _read(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} must hold an EK issuer's certificate in PEM: {error}") from None


def digest(tpm_version: str, data: bytes) -> bytes:
    """Hash as the PCRs do: with SHA-1 on TPM 1.2, and SHA-256 on TPM 2.0."""
    return hashlib.new(structures.of(tpm_version).hash.name, data).digest()


def pcr_value(tpm_version: str, digests: Iterable[bytes]) -> bytes:
    """Return what a PCR holds that started at zero and was extended with these."""
    value = bytes(structures.of(tpm_version).hash.digest_size)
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
        tpm = structures.of(self.tpm_version)
        if not 0 < len(plaintext) <= tpm.max_plaintext_bytes:
            raise InputError(f"a TPM's key encrypts 1 to {tpm.max_plaintext_bytes} bytes")
        return tpm.encrypt(self.public, plaintext)


class Verifier:
    """Trusts the AIKs that one privacy CA certified. Each check needs a fresh nonce."""

    def __init__(self, tpm_version: str, authority: x509.Certificate) -> None:
        self.tpm_version = tpm_version
        self._tpm = structures.of(tpm_version)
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
        unknown_issuer = "the AIK certificate is not from the privacy CA"
        aik = _certified_key("AIK", certificate, [self._authority], unknown_issuer)
        try:
            aik.verify(signed.signature, signed.attested, padding.PKCS1v15(), self._tpm.hash)
        except InvalidSignature:
            raise Refused(f"the {what} is not signed by the certified AIK") from None

    def _check_nonce(self, what: str, signed: bytes, nonce: bytes) -> None:
        if signed != digest(self.tpm_version, nonce):
            raise Refused(f"the {what} is not fresh: it answers another nonce")


def _certified_key(
    kind: str, der: bytes, issuers: Iterable[x509.Certificate], unknown_issuer: str
) -> rsa.RSAPublicKey:
    """Return the key in a valid certificate from one of `issuers`. OpenSSL checks the chain."""
    store = crypto.X509Store()
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)  # an issuer need not be a root
    for issuer in issuers:
        store.add_cert(crypto.X509.from_cryptography(issuer))
    try:
        signed = crypto.load_certificate(crypto.FILETYPE_ASN1, der)
        crypto.X509StoreContext(store, signed).verify_certificate()
        certificate = signed.to_cryptography()
        key = certificate.public_key()
        usages = [item.value for item in certificate.extensions]
    except crypto.X509StoreContextError as error:
        raise Refused(f"{unknown_issuer}: {error}") from None
    except (crypto.Error, UnsupportedAlgorithm, ValueError):
        raise Refused(f"the {kind} certificate is malformed") from None
    if not any(isinstance(one, x509.ExtendedKeyUsage) and _PURPOSES[kind] in one for one in usages):
        raise Refused(f"the certificate is not one for an {kind}")
    if not isinstance(key, rsa.RSAPublicKey) or key.key_size != 2048:
        raise Refused(f"the {kind} is not an RSA-2048 key")
    return key
