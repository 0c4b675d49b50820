from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support.outfile import replacing
from swtpm_timing.cli.option_flags import option_flags, profiles_flag, traces_argument
from swtpm_timing.cli.output import json_option, print_json, print_table, warn
from swtpm_timing.errors import InputError
from swtpm_timing.options import PRICING_OPTIONS
from swtpm_timing.plugin import profile_cache
from swtpm_timing.pricing import BASES
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges
from swtpm_timing.traces.export import write_trace
from swtpm_timing.traces.repricing import repriced_header, repriced_totals
from swtpm_timing.traces.settings import require_alike


@click.command("reprice")
@traces_argument
@profiles_flag
@click.option("--all", "everything", is_flag=True, help="Every chip of the trace's TPM version.")
@option_flags(PRICING_OPTIONS)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Write the repriced trace, or several into this folder.",
)
@json_option
def command(
    files: Sequence[Path],
    names: tuple[str, ...],
    everything: bool,
    given: dict[str, Any],
    output: Path | None,
    as_json: bool,
) -> None:
    """Price a recorded run under other profiles, with no TPM and no VM.

    A TRACE may be a folder of traces. The profile and each option that you leave out are the
    traces' own.
    """
    found = traces.read_all(files)
    require_alike(found, but=[*given, *["profile"] * bool(names or everything)])
    options = replace(found[0].options, **given)
    chips = _chips(found, names, everything)
    if output:
        if len(chips) != 1:
            raise InputError("--output takes one profile")
        for trace, target in _targets(found, output):
            with replacing(target) as destination:
                own = replace(trace.options, **given)
                header = repriced_header(trace, chips[0], own)
                write_trace(destination, header, traces.reprice(trace, chips[0], own))

    each = [repriced_totals(one, chips, replace(one.options, **given)) for one in found]
    summaries = list(zip(chips, map(traces.add_up, zip(*each, strict=True)), strict=True))
    if everything:
        summaries.sort(key=lambda pair: pair[1].charged_ms)
    if as_json:
        print_json(
            [{"profile": c.name, "options": asdict(options), **asdict(s)} for c, s in summaries]
        )
        return
    print_table(
        [
            "profile",
            "commands",
            "charged ms",
            "mJ",
            *(f"% {basis}" for basis in BASES),
            "real chip ms",
        ],
        [
            [chip.name, summary.count, summary.charged_ms, summary.charged_mj]
            + [100 * ms / (summary.charged_ms or 1) for ms in summary.basis_ms.values()]
            + [ranges.shown(summary.charged_low_ms, summary.charged_high_ms)]
            for chip, summary in summaries
        ],
    )
    if summaries[1:]:
        click.echo("\nChips whose ranges overlap cannot be told apart for this run.")


def _targets(found: Sequence[traces.Trace], output: Path) -> list[tuple[traces.Trace, Path]]:
    is_folder = len(found) > 1 or output.is_dir()
    targets = [(trace, output / trace.path.name if is_folder else output) for trace in found]
    sources = {trace.path.resolve() for trace in found}
    if any(t.resolve() in sources or (t.exists() and t.samefile(s.path)) for s, t in targets):
        raise InputError("--output takes a file other than the trace itself")
    if len({target for _, target in targets}) < len(targets):
        raise InputError(f"two of the traces have one name, so they cannot both go into {output}")
    if is_folder:
        output.mkdir(parents=True, exist_ok=True)
    return targets


def _chips(found: Sequence[traces.Trace], names: Sequence[str], everything: bool) -> list[Profile]:
    header, versions = found[0].header, {trace.header["tpm_version"] for trace in found}
    chips = [profiles.load(name) for name in names]
    if everything:
        if len(versions) > 1:
            raise InputError("no chip is both a TPM 1.2 and a TPM 2.0: give the traces of one")
        chips += [p for p in profile_cache.installed() if p.tpm_version in versions]
    if not chips:
        chips = [profiles.find(header["profile"])]
        if profiles.digest(chips[0]) != header["digest"]:
            warn(f"the profile {chips[0].name} has changed since this trace was recorded")
    for chip in chips:
        for version in versions:
            chip.require_version(version)
    return chips
