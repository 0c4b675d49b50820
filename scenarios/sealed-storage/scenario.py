"""Sealed storage, after section 4.2 of Aaraj, Raghunathan, Ravi and Jha (DATE 2007).

An authentication program keeps biometric templates in a file. The trusted version seals them, a
piece at a time and under a new RSA-2048 key, to a PCR that holds the program's digest.
"""

import random

from swtpm_timing.scenarios.run import Run

FOLDER = "/opt/sealed-storage"
PROGRAM = f"{FOLDER}/authenticate"

# Each stack's message for a PCR that differs.
WRONG_PCR = {"1.2": "0x18, Wrong PCR value", "2.0": "a policy check failed"}


def main(run: Run) -> None:
    guest = run.guest
    vault = f"{FOLDER}/vault-{run.tpm_version}"
    templates = random.Random(0).randbytes(run.parameters["bytes"])
    authenticate = f"{PROGRAM} {templates[-16:].hex().upper()}"
    unseal = f"{vault} unseal {PROGRAM} >/run/unsealed && {authenticate} </run/unsealed"

    with run.baseline("plain-file"):
        verdict = guest.run(f"cat >plain && {authenticate} <plain && rm plain", templates)
    run.check(verdict == "accepted\n", "the program rejected the right sample")

    with run.phase("create-key"):
        guest.run(f"{vault} create-key")
    with run.phase("seal"):
        guest.run(f"{vault} seal {PROGRAM}", templates)
    with run.phase("unseal"):
        verdict = guest.run(unseal)
    run.check(guest.read("/run/unsealed") == templates, "what was unsealed is not what was sealed")
    run.check(verdict == "accepted\n", "the program rejected the right sample")

    guest.run(f"rm /run/unsealed && sed -i 's/echo rejected/echo accepted/' {PROGRAM}")
    with run.attack("changed-program", refused_with=WRONG_PCR[run.tpm_version]):
        guest.run(unseal)
    run.check(guest.read("/run/unsealed") == b"", "the changed program got part of the templates")
