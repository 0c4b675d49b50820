"""Reads the firmware's event log and IMA's log, and replays them against quoted PCRs.

A TPM vouches for digests and their order, and for nothing else. So what the log says about
an event, its type and description, are dropped here: a guest can change them at will.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from swtpm_timing import attestation
from swtpm_timing.attestation.structures import parsing
from swtpm_timing.errors import Refused
from swtpm_timing.tpm import event_log
from swtpm_timing.tpm.event_log import SHA1_BYTES, Log

IMA_PCR = 10


@dataclass(frozen=True)
class File:
    """What IMA measured. Without a `sha256` it is a violation: the file was being written."""

    path: str
    sha256: bytes | None


def replay_events(version: str, log: bytes, quoted: Mapping[int, bytes]) -> dict[int, list[bytes]]:
    """Return the digests that each quoted PCR was extended with, in order."""
    digests = defaultdict(list)
    with parsing("event log"):
        for event in event_log.extends(version, log):
            digests[event.pcr].append(event.digest)
    for pcr, value in sorted(quoted.items()):
        if attestation.pcr_value(version, digests[pcr]) != value:
            raise Refused(f"the event log does not replay to the quoted PCR {pcr}")
    return {pcr: digests[pcr] for pcr in quoted}


def replay_ima(version: str, log: bytes, quoted: bytes) -> list[File]:
    """Return the files that a quote covers. The log is read after it, and may have grown since."""
    value, files = attestation.pcr_value(version, []), []
    with parsing("IMA log"):
        entries = Log(log)
        while entries.rest:
            entries.expect(IMA_PCR.to_bytes(4, "little"), f"it uses another PCR than {IMA_PCR}")
            violation = not any(entries.take(SHA1_BYTES))
            entries.field()  # the template's name: ima-ng and ima-sig start with the same fields
            data = entries.field()
            files.append(_file(Log(data), violation))
            digest = b"\xff" * len(value) if violation else attestation.digest(version, data)
            value = attestation.digest(version, value + digest)
            if value == quoted:
                return files[1:]  # the first, boot_aggregate, only repeats the firmware's PCRs
    raise Refused(f"the IMA log does not replay to the quoted PCR {IMA_PCR}")


def _file(template: Log, violation: bool) -> File:
    digest, name = template.field(), template.field().removesuffix(b"\0")
    path = name.decode(errors="surrogateescape")
    return File(path, None if violation else digest.removeprefix(b"sha256:\0"))
