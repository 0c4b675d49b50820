"""Decides, outside the guest, whether it booted what it should have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from swtpm_timing.attestation import Quote, Verifier
from swtpm_timing.errors import Refused

from . import logs
from .known_good import KnownGood

_MAX_NAMED = 20


@dataclass(frozen=True)
class Evidence:
    quote: Quote
    event_log: bytes
    ima_log: bytes


@dataclass(frozen=True)
class Appraiser:
    verifier: Verifier
    aik_certificate: bytes
    good: KnownGood

    @property
    def pcrs(self) -> list[int]:
        return [*self.good.stages, logs.IMA_PCR]

    def check(self, evidence: Evidence, nonce: bytes) -> tuple[int, int]:
        """Return how many events and files the quote covers, or raise `Refused` naming the rest."""
        version = self.verifier.tpm_version
        wanted = dict.fromkeys(self.pcrs)
        quoted = self.verifier.check_quote(evidence.quote, self.aik_certificate, nonce, wanted)
        files = logs.replay_ima(version, evidence.ima_log, quoted.pop(logs.IMA_PCR))
        events = logs.replay_events(version, evidence.event_log, quoted)
        if found := list(dict.fromkeys(differences(self.good, events, files))):
            more = f" and {len(found) - _MAX_NAMED} more" if found[_MAX_NAMED:] else ""
            raise Refused(
                f"the boot is not known to be good: {', '.join(found[:_MAX_NAMED])}{more}"
            )
        return sum(map(len, events.values())), len(files)


def differences(
    good: KnownGood, events: Mapping[int, Sequence[bytes]], files: Sequence[logs.File]
) -> Iterator[str]:
    for pcr, stages in good.stages.items():
        if len(events[pcr]) != len(stages):
            yield f"{len(events[pcr])} measurements in PCR {pcr} instead of {len(stages)}"
            continue
        for stage, digest in zip(stages, events[pcr], strict=True):
            if stage.digest not in (None, digest):
                yield f"changed {stage.name}"
    for file in files:
        name = ascii(file.path[:200])[1:-1]  # the guest chose it
        if file.sha256 is None:
            yield f"{name} written while in use"
        elif file.path not in good.files:
            yield f"unknown {name}"
        elif file.sha256 not in good.files[file.path]:
            yield f"changed {name}"
