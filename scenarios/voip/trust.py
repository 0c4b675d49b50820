"""Both ends of attestation: the machine under a phone, and the verifier that Kamailio asks."""

import os
from collections.abc import Iterable

from cryptography import x509

from swtpm_timing import attestation
from swtpm_timing.attestation.agent import APPLICATION_PCR
from swtpm_timing.errors import Refused

from .phone import RUNNING_PROGRAM, SESSION_KEY_BYTES, Phone
from .server import Party, Request

_KEY_FILE = "/run/voip-session-key"


class Platform:
    """A phone's machine. It is not trusted: an attack may change whatever it presents."""

    def __init__(self, phone: Phone, agent: attestation.Agent) -> None:
        self.phone = phone
        self.agent = agent
        self.certificate: bytes | None = None  # of its AIK
        self.decryption_key = b""
        self.last_quote: attestation.Quote | None = None
        self.replays = False

    def answer(self, nonce: bytes) -> attestation.Quote:
        """Measure the phone that is running now, and quote that."""
        if not (self.replays and self.last_quote):
            self.agent.reset()
            self.agent.measure(RUNNING_PROGRAM)
            self.last_quote = self.agent.quote(nonce)
        return self.last_quote

    def take_session_key(self, ciphertext: bytes, peer: Party, protection: str) -> None:
        self.agent.decrypt_to(ciphertext, _KEY_FILE)
        guest = self.phone.guest
        protect = f"/opt/voip/protect {protection} {guest.address} {peer.address}"
        guest.run(f"{protect} <{_KEY_FILE} && rm {_KEY_FILE}")


class Verifier:
    """Challenges the machines at the addresses that Kamailio names."""

    def __init__(
        self, verifier: attestation.Verifier, good_program: bytes, platforms: Iterable[Platform]
    ) -> None:
        version = verifier.tpm_version
        good = attestation.pcr_value(version, [attestation.digest(version, good_program)])
        self._expected = {APPLICATION_PCR: good}
        self._verifier = verifier
        self._platforms = {platform.phone.guest.address: platform for platform in platforms}

    def check(self, request: Request) -> None:
        """Refuse unless each party proves, now, that it runs the known-good program."""
        for party in request.parties:
            platform, certificate = self._find(party)
            nonce = os.urandom(32)
            self._verifier.check_quote(platform.answer(nonce), certificate, nonce, self._expected)
            holder = x509.load_der_x509_certificate(certificate).subject.rfc4514_string()
            if holder != f"CN={party.user}":
                raise Refused(f"the AIK certificate is not {party.user}'s")

    def send_session_key(self, request: Request, protection: str) -> None:
        """Give the two parties of a checked INVITE a new key, which only their TPMs can read."""
        session_key = os.urandom(SESSION_KEY_BYTES)
        for party, peer in zip(request.parties, reversed(request.parties), strict=True):
            platform, certificate = self._find(party)
            nonce = os.urandom(32)
            key = platform.agent.certify_key(platform.decryption_key, nonce)
            recipient = self._verifier.check_key(key, certificate, nonce)
            platform.take_session_key(recipient.encrypt(session_key), peer, protection)

    def _find(self, party: Party) -> tuple[Platform, bytes]:
        platform = self._platforms.get(party.address)
        if not (platform and platform.certificate):
            raise Refused(f"{party.user} has no AIK certificate")
        return platform, platform.certificate
