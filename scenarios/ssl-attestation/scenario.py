"""Secure web browsing, after section 4.4 of Aaraj, Raghunathan, Ravi and Jha (DATE 2007).

A certificate says who a server is. A quote, bound to the TLS connection, says what it serves.
"""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from swtpm_timing import attestation
from swtpm_timing.attestation.agent import APPLICATION_PCR
from swtpm_timing.scenarios.run import Run

from . import tls
from .client import Policy, Site, Visit
from .impostor import Impostor

# As the role attested_nginx has them.
PORT = 8443
TLS_FILES = "/etc/nginx/ssl-attestation"
AGENT_SOCKET = "/run/ssl-attestation.sock"
AIK_CERTIFICATE = "/run/ssl-attestation-aik.der"
ACCESS_LOG = "/var/log/nginx/ssl-attestation.log"
PAGE = "/var/www/ssl-attestation/index.html"
APPLICATION = (
    "/usr/sbin/nginx",
    "/etc/nginx/conf.d/ssl-attestation.conf",
    "/usr/local/share/lua/5.1/ssl_attestation.lua",
    PAGE,
)


def main(run: Run) -> None:
    guest, clients = run.guest, run.parameters["clients"]
    certificate = guest.read(f"{TLS_FILES}.pem")
    site = Site(guest.port(PORT), tls.client_context(certificate), guest.timeout_s)
    ca = attestation.PrivacyCa([guest.ek_issuer])
    policy = Policy(attestation.Verifier(run.tpm_version, ca.certificate), known_good(run))
    page = site.visit(None).page  # an emulated CPU is slow the first time that it runs any code

    with run.baseline("plain-sessions"):
        browse(run, "plain", site, None, page, 1)
    with run.baseline("plain-queue"):
        browse(run, "plain_queue", site, None, page, clients)

    with attestation.start(guest, AGENT_SOCKET) as agent:
        with run.setup("enrol"):
            request, _ = agent.create_identity()
            aik_certificate = ca.certify(request, agent.activate)
            guest.write(AIK_CERTIFICATE, aik_certificate)
        with run.setup("measure"):
            agent.reset()
            for path in APPLICATION:
                agent.measure(path, watch=True)
        with run.phase("sessions", run.parameters["sessions"]):
            browse(run, "attested", site, policy, page, 1)
        with run.phase("queue", run.parameters["sessions"] * clients):
            browse(run, "attested_queue", site, policy, page, clients)

        served = guest.read(ACCESS_LOG)
        impersonate(run, Impostor(site, certificate, guest.read(f"{TLS_FILES}.key")), policy)

        with run.attack("uncertified-aik", "the AIK certificate is not from the privacy CA"):
            own_ca = attestation.PrivacyCa([guest.ek_issuer])
            guest.write(AIK_CERTIFICATE, own_ca.certify(request, agent.activate))
            site.visit(policy)
        guest.write(AIK_CERTIFICATE, aik_certificate)

        guest.run(f"sed -i 's|action=\"/|action=\"https://thief.invalid/|' {PAGE}")
        with run.attack("changed-content", "PCR 23 differs from its known-good value"):
            site.visit(policy)
        run.check(guest.read(ACCESS_LOG) == served, "a client asked a refused server for the page")


def known_good(run: Run) -> dict[int, bytes]:
    """Take the reference from the guest as it was built, before anything has touched it."""
    tool = "sha1sum" if run.tpm_version == "1.2" else "sha256sum"
    lines = run.guest.run(" ".join([tool, *APPLICATION])).splitlines()
    digests = [bytes.fromhex(line.split()[0]) for line in lines]
    return {APPLICATION_PCR: attestation.pcr_value(run.tpm_version, digests)}


def browse(
    run: Run, name: str, site: Site, policy: Policy | None, page: bytes, clients: int
) -> None:
    """Let some clients make their sessions at the same time, and report their times."""

    def client(_number: int) -> list[Visit]:
        return [site.visit(policy) for _ in range(run.parameters["sessions"])]

    start = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        visits = [visit for own in pool.map(client, range(clients)) for visit in own]
    elapsed_s = time.monotonic() - start
    run.check(all(visit.page == page for visit in visits), "a client got another page")
    handshake_ms = statistics.median(visit.handshake_ms for visit in visits)
    run.report(f"{name}_handshake_ms", round(handshake_ms, 1))
    if policy:
        run.report_percentiles(name, [visit.handshake_ms for visit in visits])
    run.report(f"{name}_sessions_per_s", round(len(visits) / elapsed_s, 3))


def impersonate(run: Run, impostor: Impostor, policy: Policy) -> None:
    with run.attack("replay", "the quote is a replay"):
        recorded = impostor.relay(os.urandom(32))
        with impostor.serving(lambda _nonce, _binding: recorded) as fake:
            fake.visit(policy)
    with (
        run.attack("relay", "the quote is bound to another TLS connection"),
        impostor.serving(impostor.relay) as fake,
    ):
        fake.visit(policy)
    with (
        run.attack("disguised-relay", "the quote is not fresh"),
        impostor.serving(impostor.relay_and_lie) as fake,
    ):
        fake.visit(policy)
