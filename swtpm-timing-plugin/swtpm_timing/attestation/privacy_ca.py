"""A privacy CA: certifies that an AIK lives in a genuine TPM, without saying in which."""

import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from hmac import compare_digest
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from swtpm_timing.attestation import certificates, formats
from swtpm_timing.attestation.agent import Agent, AgentFailed
from swtpm_timing.attestation.evidence import Challenge, Identity, IdentityRequest
from swtpm_timing.errors import InputError, Refused

_NAME = "swtpm-timing privacy CA"
_VALID = timedelta(days=30)
_CLOCK_SKEW = timedelta(hours=1)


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
        tpm = formats.of(request.tpm_version)
        stranger = "the EK certificate is from an unknown TPM"
        ek = certificates.certified_key("EK", request.ek_certificate, self._ek_issuers, stranger)
        aik, secret = tpm.aik(request.aik_public), os.urandom(32)
        elsewhere = "the AIK is not in the EK's TPM"
        try:
            answer = activate(tpm.challenge(ek, request.aik_public, secret))
        except AgentFailed as error:
            raise Refused(f"{elsewhere}: {error}") from error
        if not compare_digest(answer, secret):
            raise Refused(f"{elsewhere}: the answer to the challenge is wrong")
        purpose = x509.ExtendedKeyUsage([certificates.PURPOSES["AIK"]])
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
