"""What the privacy CA, Kamailio and the phones' kernels must refuse."""

import dataclasses
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from swtpm_timing.attestation import IdentityRequest, PrivacyCa
from swtpm_timing.scenarios.run import Run

from .exchange import Exchange, frames_heard, talk
from .phone import PROGRAM, Phone
from .trust import Platform

CHANGED = "403 PCR 23 differs from its known-good value"


def without_attestation(run: Run, exchange: Exchange, alice: Phone, bob: Phone) -> None:
    """Before anyone has an AIK."""
    with run.attack("unattested-register", refused_with="403 alice has no AIK certificate"):
        exchange.register(alice)
    alice.launch(register=False)
    with run.attack("unattested-invite", refused_with="403 the caller is not registered"):
        alice.dial(bob)
        alice.await_connection()


def wrong_session_key(run: Run, exchange: Exchange, alice: Phone, bob: Phone) -> None:
    """Alice keeps the last call's key, and Bob's kernel gets another."""
    bob.protect_with_a_random_key(run.parameters["protection"], alice.guest.address)
    with run.attack("wrong-session-key", refused_with=r"\b0 frames of audio arrived"):
        exchange.connect(exchange.invite(alice, bob), alice, bob)
        talk(alice, bob, 0)
        frames_heard(alice, bob)


def false_identity(
    run: Run,
    exchange: Exchange,
    ca: PrivacyCa,
    request: IdentityRequest,
    alice: Platform,
    bob: Platform,
) -> None:
    """`request` is the one that got Alice's AIK its certificate."""
    home_made = _from_an_unknown_maker(request.ek_certificate)
    with run.attack("unknown-tpm", refused_with="the EK certificate is from an unknown TPM"):
        ca.certify(dataclasses.replace(request, ek_certificate=home_made), alice.agent.activate)
    borrowed = bob.agent.ek_certificate()
    with run.attack("borrowed-ek", refused_with="the AIK is not in the EK's TPM"):
        ca.certify(dataclasses.replace(request, ek_certificate=borrowed), alice.agent.activate)

    genuine = alice.certificate
    with run.attack(
        "unknown-aik", refused_with="403 the AIK certificate is not from the privacy CA"
    ):
        own_ca = PrivacyCa([alice.phone.guest.ek_issuer])
        alice.certificate = own_ca.certify(request, alice.agent.activate, alice.phone.user)
        exchange.register(alice.phone)
    alice.certificate = genuine


def changed_client(run: Run, exchange: Exchange, alice: Platform, bob: Phone) -> None:
    """Alice's phone changes after it registered. Her last quote is of the good one."""
    alice.phone.kill()
    alice.phone.guest.run(f"echo eavesdropper >>{PROGRAM}")
    alice.phone.launch(register=False)
    alice.replays = True
    with run.attack("replayed-quote", refused_with="403 the quote is not fresh"):
        exchange.invite(alice.phone, bob)
    alice.replays = False
    with run.attack("changed-caller", refused_with=CHANGED):
        exchange.invite(alice.phone, bob)
    with run.attack("changed-callee", refused_with=CHANGED):
        exchange.invite(bob, alice.phone)
    with run.attack("changed-client", refused_with=CHANGED):
        exchange.register(alice.phone)


def _from_an_unknown_maker(ek_certificate: bytes) -> bytes:
    """Return an EK certificate that is like this one in all but who signed it."""
    model = x509.load_der_x509_certificate(ek_certificate)
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=unknown maker"),
        subject_name=model.subject,
        public_key=model.public_key(),
        serial_number=model.serial_number,
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
        extensions=list(model.extensions),
    )
    signed = builder.sign(rsa.generate_private_key(65537, 2048), hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.DER)
