"""Attestation by a post-quantum TPM, after Rampazzo et al. The verifier is on the host."""

import hashlib
import os
from dataclasses import replace

from swtpm_timing.guests import device
from swtpm_timing.papers.designs.post_quantum import Algorithm, PostQuantumTpm, check_quote
from swtpm_timing.scenarios.run import Run
from swtpm_timing.tpm.tpm2 import SHA256, Code
from swtpm_timing.tpm.wire import DEBUG_PCR, u32

PROGRAM = "/usr/bin/env"


def main(run: Run) -> None:
    algorithm = Algorithm[run.parameters["algorithm"].upper()]
    with run.baseline("unsigned-digest"):
        digest = bytes.fromhex(run.guest.run(f"sha256sum {PROGRAM}").split()[0])
    expected = {DEBUG_PCR: hashlib.sha256(bytes(32) + digest).digest()}

    with device.opened(run.guest) as connection:
        tpm = PostQuantumTpm(connection)

        def measure(program: bytes) -> None:
            tpm.tpm.call(Code.PCR_Extend, u32(1) + SHA256 + program, authorized=[DEBUG_PCR])

        with run.phase("create-key"):
            key = tpm.create(algorithm)
        with run.phase("sign-and-verify"):
            tpm.verify(key, digest, tpm.sign(key, digest))
        with run.phase("attest"):
            measure(digest)
            for _ in range(run.parameters["quotes"]):
                nonce = os.urandom(32)
                quote = tpm.quote(key, nonce, list(expected))
                check_quote(key, nonce, expected, quote)
        run.report("signature_bytes", sum(map(len, quote.signature)))

        with run.attack("replayed-quote", refused_with="does not verify"):
            check_quote(key, os.urandom(32), expected, quote)
        for place, scheme in enumerate(algorithm.schemes):
            halves = list(quote.signature)
            halves[place] = halves[place][::-1]
            with run.attack(f"forged-{scheme}", refused_with=f"{scheme} signature does not verify"):
                check_quote(key, nonce, expected, replace(quote, signature=halves))
        with run.attack("changed-program", refused_with="PCRs are not as expected"):
            measure(bytes(32))
            check_quote(key, nonce, expected, tpm.quote(key, nonce, list(expected)))
