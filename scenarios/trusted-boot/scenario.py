"""Trusted boot, after section 4.1 of Aaraj, Raghunathan, Ravi and Jha (DATE 2007).

OVMF measures GRUB, GRUB the kernel and the initrd, and the kernel's IMA each module and program.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from swtpm_timing import attestation
from swtpm_timing.guests import machines
from swtpm_timing.guests.guest import Guest
from swtpm_timing.scenarios.run import Run
from swtpm_timing.tpm import event_log

from . import known_good
from .appraisal import Appraiser, Evidence

IMA_LOG = "/sys/kernel/security/ima/binary_runtime_measurements"

LOADED_BY_GRUB = {"kernel": "vmlinuz", "initrd": "initrd.img"}
PROGRAM = "/usr/bin/ip"  # runs in each boot, as the module dummy is loaded in each
ADDED = bytes(4)  # appended, this leaves each of these files working


def main(run: Run) -> None:
    guest = run.guest
    good = known_good.of(guest.hardware)
    authority = attestation.PrivacyCa([guest.ek_issuer])
    verifier = attestation.Verifier(run.tpm_version, authority.certificate)

    if run.parameters["baseline"]:
        with machines.twin_without_tpm(guest) as twin, run.baseline("boot-without-tpm"):
            twin.power_on()
    with run.phase("measured-boot"):
        _boot(guest, guest.power_on)
    if run.tpm_version == "1.2":
        with run.phase("take-ownership"):
            guest.run("tpm_takeownership --owner-well-known --srk-well-known")
    with ExitStack() as stack:
        with run.phase("enrol"):
            agent = stack.enter_context(attestation.start(guest))
            identity = authority.enrol(agent)
        appraiser = Appraiser(verifier, identity.certificate, good)
        with run.phase("attest"):
            nonce = os.urandom(32)
            honest = collect(guest, agent.quote(nonce, appraiser.pcrs))
            events, files = appraiser.check(honest, nonce)
            stack.close()
    run.report("replayed_boot_events", events)
    run.report("replayed_ima_files", files)

    if run.parameters["tamper"] != "nothing":
        _tamper(run, appraiser, identity)
    with run.attack("replayed-quote", refused_with="the quote is not fresh"):
        appraiser.check(honest, os.urandom(32))


def _tamper(run: Run, appraiser: Appraiser, identity: attestation.Identity) -> None:
    """Boot with changed files. Then forge the logs, with the good digests in place of theirs."""
    guest, image = run.guest, run.guest.hardware.image
    module = next(path for path in appraiser.good.files if path.endswith("/dummy.ko"))
    chosen = run.parameters["tamper"]
    early = {what: name for what, name in LOADED_BY_GRUB.items() if chosen in (what, "all")}
    by_ima = {"module": module, "program": PROGRAM}
    late = [path for what, path in by_ima.items() if chosen in (what, "all")]
    paths = [*(f"/{name}" for name in early.values()), *late]
    guest.run(f"tee --append {shlex.join(paths)}", ADDED)

    nonce = os.urandom(32)
    named = ", ".join(f"changed {name}" for name in [*early, *late])
    with run.attack("tampered-boot", refused_with=f"(?<=good: ){re.escape(named)}$"):
        _boot(guest, guest.reboot)
        with attestation.start(guest) as agent:
            agent.load_identity(identity)
            evidence = collect(guest, agent.quote(nonce, appraiser.pcrs))
        appraiser.check(evidence, nonce)

    if early:
        originals = [(image.folder / name).read_bytes() for name in early.values()]
        log = _doctor(
            evidence.event_log, originals, lambda x: attestation.digest(run.tpm_version, x)
        )
        with run.attack("doctored-event-log", refused_with="the event log does not replay.* PCR 9"):
            appraiser.check(replace(evidence, event_log=log), nonce)
    if late:
        originals = [image.read(path) for path in late]
        log = _doctor(evidence.ima_log, originals, lambda x: hashlib.sha256(x).digest())
        with run.attack("doctored-ima-log", refused_with="the IMA log does not replay.* PCR 10"):
            appraiser.check(replace(evidence, ima_log=log), nonce)


def _boot(guest: Guest, start: Callable[[], None]) -> None:
    start()
    if guest.hardware.tpm_version == "1.2":
        guest.run("systemctl start tcsd")  # it is starting already: this waits for it


def collect(guest: Guest, quote: attestation.Quote) -> Evidence:
    return Evidence(quote, guest.read(event_log.PATH), guest.read(IMA_LOG))


def _doctor(log: bytes, originals: list[bytes], digest: Callable[[bytes], bytes]) -> bytes:
    for original in originals:
        log = log.replace(digest(original + ADDED), digest(original))
    return log
