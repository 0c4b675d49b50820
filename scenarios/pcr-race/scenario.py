"""IMA extends PCR 10 while stock tools unseal and quote.

TPM2_PolicyPCR notes the TPM's one counter of PCR updates, and TPM2_Unseal fails if that has moved,
whichever PCR moved it. A quote holds only a digest of the PCRs, so their values are read
separately.
"""

import re
import select
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import median

from swtpm_timing import traces
from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest
from swtpm_timing.guests.ssh import CommandFailed
from swtpm_timing.scenarios.run import Run

CLIENT = "/opt/pcr-race/client"
CHURN = "/opt/pcr-race/churn"
IMA_COUNT = "/sys/kernel/security/ima/runtime_measurements_count"

# How each tool says that it lost the race. Any other failure ends the run.
LOST = {
    "systemd-creds": "Failed to unseal.*PCR have changed since checked",
    "tpm2-unseal": "PCR have changed since checked",
    "tpm2-quote": "Error validating calculated PCR composite with quote",
}
# The commands between which an extend makes it lose.
WINDOW = {
    "systemd-creds": ("TPM2_PolicyPCR", "TPM2_Unseal"),
    "tpm2-unseal": ("TPM2_PolicyPCR", "TPM2_Unseal"),
    "tpm2-quote": ("TPM2_Quote", "TPM2_PCR_Read"),
}
RETRY = "A PCR value changed during the TPM2 policy session"
WRONG_PCR = {
    "systemd-creds": "Current policy digest does not match stored policy digest",
    "tpm2-unseal": "a policy check failed",
}


def main(run: Run) -> None:
    guest, rounds = run.guest, run.parameters["rounds"]
    secret = guest.run("cat secret")

    with run.baseline("plain-file"):
        guest.run(f"for round in $(seq {rounds}); do {CLIENT} plain-file; done")
    with run.phase("ima-at-rest"):
        for tool in LOST:
            run.check(_try(run, tool, secret) == (False, 0), f"{tool} met a race with IMA at rest")

    for tool in LOST:
        before = int(guest.read(IMA_COUNT))
        with run.phase(tool) as span, _churn(guest, run.parameters["extends_per_second"]):
            outcomes = [_try(run, tool, secret) for _ in range(rounds)]
        extends = int(guest.read(IMA_COUNT)) - before
        prefix = tool.replace("-", "_")
        run.report(f"{prefix}_failures", sum(failed for failed, _ in outcomes))
        run.report(f"{prefix}_retries", sum(retries for _, retries in outcomes))
        run.report(f"{prefix}_ima_extends", extends)
        run.report(f"{prefix}_ima_extends_per_s", round(extends / span.elapsed_ms * 1000, 1))
        if guest.trace:
            [seqs] = span.seqs.values()
            records = (record for record in traces.read(guest.trace) if record.seq in seqs)
            elapsed, charged = zip(*_windows(records, *WINDOW[tool]), strict=True)
            run.report(f"{prefix}_window_ms", round(median(elapsed), 1))
            run.report(f"{prefix}_window_charged_ms", round(median(charged), 1))

    # Whatever IMA did, each tool now loses the race exactly once. Stock swtpm has no faults.
    for tool in LOST if guest.trace else ():
        guest.set_faults(f"{WINDOW[tool][1]},extend_pcr=10,nth=1")
        with run.phase(f"forced-{tool}"):
            outcome = _try(run, tool, secret)
        expected = (False, 1) if tool == "systemd-creds" else (True, 0)
        run.check(outcome == expected, f"{tool} did not meet the forced race as it should")
        run.check(_try(run, tool, secret) == (False, 0), f"{tool} failed when it was run again")

    # No retry may get past a change of the PCR that the secret is sealed to.
    guest.run(f"tpm2 pcrextend -T device:/dev/tpmrm0 7:sha256={'00' * 32}")
    for tool, reason in WRONG_PCR.items():
        with run.attack(f"changed-pcr-7-{tool}", refused_with=reason):
            guest.run(f"{CLIENT} {tool}")


def _try(run: Run, tool: str, secret: str) -> tuple[bool, int]:
    """Run a tool once. Return whether it failed in the end, and how often it retried."""
    # The log is wanted after a success too, when `run` returns standard output alone.
    command = f"{CLIENT} {tool} 2>log && cat log || {{ cat log >&2; exit 1; }}"
    try:
        output = run.guest.run(command)
    except CommandFailed as error:
        if not re.search(LOST[tool], error.stderr):
            raise
        return True, error.stderr.count(RETRY)
    run.check(tool not in WRONG_PCR or output.startswith(secret), f"{tool} gave another secret")
    return False, output.count(RETRY)


def _windows(
    records: Iterable[traces.Record], opens: str, closes: str
) -> Iterator[tuple[float, float]]:
    """Yield each window's width on the host's clock, and the charge for the tool's part of it."""
    opened, charged_ms = None, 0.0
    for record in records:
        if record.command == opens:
            opened, charged_ms = record.time, 0.0
        elif record.command == closes and opened is not None:
            yield (record.time - opened) * 1000, charged_ms
            opened = None
        if record.command != "TPM2_PCR_Extend":
            charged_ms += record.charged_ms


@contextmanager
def _churn(guest: Guest, per_second: float) -> Iterator[None]:
    with guest.spawn(f"exec {CHURN} {per_second}") as process:
        assert process.stdout
        if not select.select([process.stdout], [], [], guest.timeout_s)[0]:
            raise Error(f"churn did not begin within {guest.timeout_s:g} s")
        yield
        try:
            complaint = process.communicate(timeout=guest.timeout_s)[1]
        except subprocess.TimeoutExpired:
            raise Error(f"churn did not end within {guest.timeout_s:g} s") from None
        if process.returncode:
            raise CommandFailed(CHURN, process.returncode, complaint.decode(errors="replace"))
