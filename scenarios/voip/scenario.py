"""Secure VoIP, after section 4.3 of Aaraj, Raghunathan, Ravi and Jha (DATE 2007).

Alice calls Bob through Kamailio. The privacy CA and the verifier run on the host.
"""

import re
import time
from contextlib import ExitStack, closing

from swtpm_timing import attestation
from swtpm_timing.scenarios.run import Run

from . import attacks
from .exchange import Exchange, frames_heard, talk
from .phone import PROGRAM, Phone
from .server import Server
from .trust import Platform, Verifier

UNUSED_ADDRESS = "10.0.3.254"  # on the link between the guests


def main(run: Run) -> None:
    host = run.guests["server"]
    with ExitStack() as stack:
        alice, bob = (
            stack.enter_context(
                closing(Phone(user, run.guests[user], str(host.address), run.parameters["seconds"]))
            )
            for user in ("alice", "bob")
        )
        with closing(Server(host)) as server:
            _untrusted(run, Exchange(server, None), alice, bob)

        platforms = [
            Platform(phone, stack.enter_context(attestation.start(phone.guest)))
            for phone in (alice, bob)
        ]
        _trusted(run, stack.enter_context(closing(Server(host))), *platforms)


def _untrusted(run: Run, exchange: Exchange, alice: Phone, bob: Phone) -> None:
    with run.baseline("plain-register"):
        exchange.register(alice)
        exchange.register(bob)
    with run.baseline("plain-call"):
        exchange.connect(exchange.invite(alice, bob), alice, bob)
        talk(alice, bob, run.parameters["seconds"])
    run.report("plain_frames_heard", frames_heard(alice, bob))
    alice.kill()
    bob.kill()


def _trusted(run: Run, server: Server, alice: Platform, bob: Platform) -> None:
    both, phones = (alice, bob), (alice.phone, bob.phone)
    ca = attestation.PrivacyCa(phone.guest.ek_issuer for phone in phones)
    # What is known to be good comes from the server's own copy of Debian's package.
    good_program = run.guests["server"].read(PROGRAM)
    verifier = Verifier(attestation.Verifier(run.tpm_version, ca.certificate), good_program, both)
    exchange = Exchange(server, verifier)
    attacks.without_attestation(run, exchange, *phones)
    alice.phone.kill()

    # A kernel's first use of a cipher takes seconds under TCG: keep that out of the phases.
    for phone in phones:
        phone.protect_with_a_random_key(run.parameters["protection"], UNUSED_ADDRESS)

    requests = {}
    with run.setup("enrol"):
        for one in both:
            requests[one], _ = one.agent.create_identity()
            one.certificate = ca.certify(requests[one], one.agent.activate, one.phone.user)
    with run.setup("create-key"):
        for one in both:
            one.decryption_key = one.agent.create_key()
    with run.phase("register"):
        for phone in phones:
            exchange.register(phone)
    times_ms = []
    with run.phase("attest-call", run.parameters["invites"] * len(phones)):  # one TPM each
        for left in reversed(range(run.parameters["invites"])):
            start = time.monotonic()
            invite = exchange.invite(*phones)
            times_ms.append((time.monotonic() - start) * 1000)
            if left:
                exchange.decline(invite, alice.phone)
    run.report_percentiles("attest_call", times_ms)
    with run.phase("session-key"):
        verifier.send_session_key(invite, run.parameters["protection"])
    with run.phase("call"):
        exchange.connect(invite, *phones)
        talk(*phones, run.parameters["seconds"])
    _check_protection(run, *phones)

    attacks.wrong_session_key(run, exchange, *phones)
    attacks.false_identity(run, exchange, ca, requests[alice], alice, bob)
    attacks.changed_client(run, exchange, alice, bob.phone)


def _check_protection(run: Run, alice: Phone, bob: Phone) -> None:
    """Check the audio, and ask Bob's kernel how it was protected."""
    frames = frames_heard(alice, bob)
    state = bob.guest.run(f"ip -s xfrm state list nokeys src {alice.guest.address}")
    packets = int(re.findall(r"lifetime current:\s+\d+\(bytes\), (\d+)\(packets\)", state)[0])
    run.check(packets >= frames, f"{frames} frames arrived, but only {packets} packets in ESP")
    run.report("frames_heard", frames)
    run.report("esp_packets", packets)
    run.report("esp_algorithms", " ".join(re.findall(r"(?:enc|auth-trunc) (\S+)", state)))
