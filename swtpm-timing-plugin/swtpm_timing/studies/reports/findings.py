"""What a maintainer should know of a study, beside the savings of `traces.savings`."""

from collections.abc import Iterator, Sequence

from swtpm_timing._support import measurements
from swtpm_timing.studies.reports.ranking import Chip, Rank
from swtpm_timing.studies.reports.tally import Tally
from swtpm_timing.studies.results import Finished
from swtpm_timing.traces.savings import Finding
from swtpm_timing.traces.units import duration, listing


def time_outs(ranks: Sequence[Rank], tpm_version: str, studied: Sequence[str]) -> Iterator[Finding]:
    """Name the chips on which one call can exceed a guest's time-out; the study's own first."""
    ranks = sorted(ranks, key=lambda rank: (rank.profile not in studied, -rank.worst_ms))
    commands = sorted(ranks[0].worst_by_command_ms) if ranks else []
    for guest in measurements.figures("guest-time-limits")["guest"]:
        if guest["tpm_version"] != tpm_version:
            continue
        for command in commands:
            limit_ms = guest["commands_ms"].get(command, guest.get("other_ms"))
            over = [
                f"{rank.profile} ({duration(rank.worst_by_command_ms[command])})"
                for rank in ranks
                if limit_ms and rank.worst_by_command_ms[command] > limit_ms
            ]
            if over:
                text = (
                    f"{guest['name']} gives up on {command} after {duration(limit_ms)}."
                    f" At worst it takes longer on {listing(over)}."
                )
                yield Finding("time-out", [command], text)


def refusals(runs: Sequence[tuple[Chip, Tally]]) -> Iterator[Finding]:
    """Name the chips that would refuse a command, in the order given, for each cause."""
    causes: dict[tuple[str, str], list[str]] = {}
    for chip, tally in runs:
        for one in tally.demands.verdict(chip.profile).refused:
            causes.setdefault((one.command, one.reason), []).append(chip.profile.name)
    for (command, reason), names in causes.items():
        yield Finding("refused", [command], f"{listing(names)} would refuse {command}: {reason}.")


def lacking(tally: Tally, chip: Chip) -> Iterator[Finding]:
    """Warn if a chip's own run was charged for work that the chip cannot do."""
    persona = chip.profile.persona
    if persona and (ms := tally.demands.charged_in_vain(persona)):
        refused = tally.demands.verdict(chip.profile).refused
        commands = sorted({one.command for one in refused})
        text = (
            f"{duration(ms)} of the time on {chip.profile.name} is charged for {listing(commands)},"
            f" which that chip would refuse: {listing(sorted({one.reason for one in refused}))}."
            " The real chip would fail there, or be asked for other work. To see which, set"
            " persona = true."
        )
        yield Finding(
            "lacking", commands, text, round(ms, 6), chip.profile.name, [], "Set persona = true."
        )


def variation(runs: Sequence[Finished], tallies: Sequence[Tally]) -> Iterator[Finding]:
    """Say so if the runs of one workload did not all send the same commands."""
    commands = sorted({command for tally in tallies for command in tally.fingerprints})
    varying = [one for one in commands if len({each.fingerprints[one] for each in tallies}) > 1]
    if not varying:
        return
    ways = []
    for command in varying:
        counts = [
            sum(row.count for row in run.tpm.commands if row.command == command) for run in runs
        ]
        if min(counts) < max(counts):
            ways.append(f"{command} ran {min(counts)} to {max(counts)} times")
        else:
            ways.append(f"{command} differed in its sizes, work or outcome")
    text = (
        f"The commands vary between the {len(runs)} runs: {listing(ways)}. So the charged time"
        " can differ when the study is run again, even with the same seeds."
    )
    yield Finding("varies", varying, text)


def idle_time(tally: Tally, chips: Sequence[Chip]) -> Iterator[Finding]:
    """Say so if a chip's charges depend on idle time, because of its pool of primes."""
    for chip in chips:
        for op, cost in chip.profile.costs.items():
            keys = [(work, count) for work, count in tally.works if op in work.ops]
            if cost.pool_primes and 2 * sum(count for _, count in keys) > cost.pool_primes:
                text = (
                    f"{chip.profile.name} looks for primes while idle, and this run needs more than"
                    " it keeps ready. So its charges depend on the guest's speed, and vary."
                )
                yield Finding("varies", sorted({work.command for work, _ in keys}), text)
