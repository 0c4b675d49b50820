"""Prices a recorded run again, as another chip would have been charged for the same work."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.profiles import Profile
from swtpm_timing.traces.batches import batches
from swtpm_timing.traces.reader import Record, Trace
from swtpm_timing.traces.summary import Accumulator, Summary


def reprice(records: Iterable[Record], profile: Profile, options: Options) -> Iterator[Record]:
    """Yield the records with new charges. What the clock showed stays as it was recorded."""
    pricer = compiler.pricer(profile, options)
    has_energy = profile.has_energy
    for record in records:
        charge = pricer.charge(record.work)
        yield msgspec.structs.replace(
            record,
            charged_ms=charge.time_ms,
            basis=charge.basis,
            assumed_ms=charge.assumed_ms,
            mean_ms=None if charge.mean_ms == charge.time_ms else charge.mean_ms,
            inflated_ms=charge.inflated_ms,
            changed=None,
            charged_mj=round(charge.energy_mj, 6) if has_energy else None,
        )


def repriced_totals(trace: Trace, chips: Sequence[Profile], options: Options) -> list[Summary]:
    """Return `summarize(reprice(...))` for each chip, from one reading of the trace."""
    accumulator = Accumulator([(compiler.pricer(chip, options), chip.has_energy) for chip in chips])
    for batch in batches(trace):
        accumulator.add(batch)
    return accumulator.summaries()


def repriced_header(trace: Trace, profile: Profile, options: Options) -> dict[str, Any]:
    return trace.header | {
        "profile": profile.name,
        "digest": profiles.digest(profile),
        "options": asdict(options),
        "recorded_under": trace.header.get("recorded_under", trace.header["profile"]),
    }
