"""The TPM oracle, after section VI of Gunupudi and Tate (SPECTS 2010).

The guest is first the source of one key, and then a destination of another. The other parties are
untimed swtpms on the host, so each phase holds the time of one TPM in one role.
"""

import hmac
import os
from contextlib import ExitStack
from typing import Any

from swtpm_timing.guests import device
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs import oracle, oracle2
from swtpm_timing.scenarios.run import Run
from swtpm_timing.tpm import swtpm

QUESTION = bytes(128)

# TPM_MIGRATE_FAIL; TPM_RC_VALUE from TPM2_PolicyOR.
NOT_LISTED = {"1.2": "0x20000105 with error 0xf$", "2.0": "0x171 with error 0x1c4$"}


def others(stack: ExitStack, tpm_version: str, count: int) -> list[Any]:
    if tpm_version == "2.0":
        tpms = [stack.enter_context(swtpm.started("2.0")) for _ in range(count)]
        return [oracle2.Party(tpm.connection) for tpm in tpms]
    owned = stack.enter_context(designs.owned_state())
    tpms = [stack.enter_context(designs.untimed("1.2", ["oracle"], owned)) for _ in range(count)]
    return [oracle.Party(tpm.connection) for tpm in tpms]


def main(run: Run) -> None:
    with ExitStack() as stack:
        outsider, *peers = others(stack, run.tpm_version, run.parameters["parties"])
        connection = stack.enter_context(device.opened(run.guest))
        nonce = os.urandom(20)

        with run.baseline("key-in-memory"):
            hmac.digest(os.urandom(20), QUESTION, "sha1")
        with run.phase("enrol"):
            guest: Any = (oracle2 if run.tpm_version == "2.0" else oracle).Party(connection)

        members = [party.member for party in (guest, *peers)]
        with run.phase("source"):
            key = guest.create(members, nonce)
            blobs = [guest.export(key, members, peer.member) for peer in peers]
        with run.phase("query"):
            answer = guest.query(key.handle, QUESTION)
        for peer, blob in zip(peers, blobs, strict=True):
            handle = peer.install(key, members, nonce, blob)
            run.check(peer.query(handle, QUESTION) == answer, "a peer computes another function")
            peer.unload(handle)
        with run.attack("unlisted-tpm", refused_with=NOT_LISTED[run.tpm_version]):
            guest.export(key, members, outsider.member)

        members.reverse()
        key = peers[-1].create(members, nonce)
        blob = peers[-1].export(key, members, guest.member)
        with run.phase("destination"):
            handle = guest.install(key, members, nonce, blob)
        expected = peers[-1].query(key.handle, QUESTION)
        run.check(guest.query(handle, QUESTION) == expected, "the guest computes another function")
