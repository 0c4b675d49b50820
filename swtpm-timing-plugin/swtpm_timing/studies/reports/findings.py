"""What a maintainer should know of a study, beside the savings of `traces.savings`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from msgspec.structs import replace

from swtpm_timing._support.messages import duration, listing
from swtpm_timing.profiles import store
from swtpm_timing.scenarios.boot_phases import IMA, IMA_FOLDERS
from swtpm_timing.studies.reports.series import Series
from swtpm_timing.studies.results import Finished
from swtpm_timing.traces.checking import Demands
from swtpm_timing.traces.repricing import PricedChip, Rank
from swtpm_timing.traces.savings import Finding
from swtpm_timing.traces.tally import Tally


def time_outs(ranks: Sequence[Rank], tpm_version: str, studied: Sequence[str]) -> Iterator[Finding]:
    """Name the chips on which one call can exceed a guest's time-out; the study's own first."""
    ranks = sorted(ranks, key=lambda rank: (rank.profile not in studied, -rank.worst_ms))
    commands = sorted(ranks[0].worst_by_command_ms) if ranks else []
    for guest in store.figures("guest-time-limits")["guest"]:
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


def refusals(runs: Sequence[tuple[PricedChip, Tally]]) -> Iterator[Finding]:
    """Name the chips that would refuse a command, in the order given, for each cause."""
    causes: dict[tuple[str, str], list[str]] = {}
    for chip, tally in runs:
        for one in _demands(tally).verdict(chip.profile).refused:
            causes.setdefault((one.command, one.reason), []).append(chip.profile.name)
    for (command, reason), names in causes.items():
        yield Finding("refused", [command], f"{listing(names)} would refuse {command}: {reason}.")


def lacking(tally: Tally, chip: PricedChip) -> Iterator[Finding]:
    """Warn if a chip's own run was charged for work that the chip cannot do."""
    persona = chip.profile.persona
    if persona and (ms := _demands(tally).charged_in_vain(persona)):
        refused = _demands(tally).verdict(chip.profile).refused
        commands = sorted({one.command for one in refused})
        text = (
            f"{duration(ms)} of the time on {chip.profile.name} is charged for {listing(commands)},"
            f" which that chip would refuse: {listing(sorted({one.reason for one in refused}))}."
            " The real chip would fail there, or be asked for other work. To see which, remove"
            " persona = false."
        )
        yield Finding(
            "lacking", commands, text, round(ms, 6), chip.profile.name, [], "Turn the persona on."
        )


def variation(runs: Sequence[Finished], tallies: Sequence[Tally]) -> Iterator[Finding]:
    """Say so if runs that should be alike did not all send the same commands.

    Software adapts to a persona, so a run under one is held only against its own repeats.
    """
    alike: dict[str | None, list[tuple[Finished, Tally]]] = {}
    for run, tally in zip(runs, tallies, strict=True):
        chip = run.cell.profile if run.cell.options.persona else None
        alike.setdefault(chip, []).append((run, tally))
    found = (_variation(*zip(*group, strict=True)) for group in alike.values())
    return islice(chain.from_iterable(found), 1)


def _variation(runs: Sequence[Finished], tallies: Sequence[Tally]) -> Iterator[Finding]:
    sums = [_sums(tally) for tally in tallies]
    commands = sorted({command for one in sums for command in one})
    varying = [name for name in commands if any(one[name] != sums[0][name] for one in sums)]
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
        f"The commands vary between {len(runs)} runs: {listing(ways)}. So the charged time"
        " can differ when the study is run again, even with the same seeds."
    )
    yield Finding("varies", varying, text)


def _sums(tally: Tally) -> defaultdict[str, Counter[object]]:
    """Return each command's bytes and ops, summed by its variant and outcome."""
    sums: defaultdict[str, Counter[object]] = defaultdict(Counter)
    for group in tally.groups:
        first = group.first
        kind = first.variant, first.rc, None if first.rc else first.template
        sums[first.command].update({(kind, op): count for op, count in group.counts.items()})
    return sums


def _demands(tally: Tally) -> Demands:
    demands = Demands()
    for group in tally.groups:
        demands.add([replace(group.first, charged_ms=group.expected_ms)], group.trace)
    return demands


def idle_time(tally: Tally, chips: Sequence[PricedChip]) -> Iterator[Finding]:
    """Say so if a chip's charges depend on idle time, because of its pool of primes."""
    for chip in chips:
        for op, cost in chip.profile.costs.items():
            keys = [(work, count) for work, count in tally.works() if op in work.ops]
            if cost.pool_primes and 2 * sum(count for _, count in keys) > cost.pool_primes:
                text = (
                    f"{chip.profile.name} looks for primes while idle, and this run needs more than"
                    " it keeps ready. So its charges depend on the guest's speed, and vary."
                )
                yield Finding("varies", sorted({work.command for work, _ in keys}), text)


def ima(all_series: Sequence[Series]) -> Iterator[Finding]:
    """Say what IMA's extends cost on the chip where that is most, and what it measured."""
    found = []
    for series in all_series:
        booting = (phase for phase in series.phases if phase.kind == "trusted")
        if own := [unit for phase in booting for unit in phase.units if unit.name == IMA]:
            found.append(
                (sum(one.charged_ms for one in own), sum(one.count for one in own), series)
            )
    for ms, count, series in sorted(found, key=lambda one: one[0])[-1:]:
        if folders := series.metrics.get(IMA_FOLDERS):
            advice = "A narrower ima_policy measures fewer."
            text = (
                f"IMA measures {count:.0f} files until the machine is ready, which takes"
                f" {duration(ms)} on {series.profile}. Most are in {folders}. {advice}"
            )
            yield Finding("ima", ["TPM2_PCR_Extend"], text, ms, series.profile, [], advice)
