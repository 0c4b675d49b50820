from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support.outfile import replacing
from swtpm_timing.cli.option_flags import option_flags, profiles_flag
from swtpm_timing.cli.output import json_option, print_json, print_table, warn
from swtpm_timing.errors import InputError
from swtpm_timing.options import PRICING_OPTIONS
from swtpm_timing.pricing import BASES
from swtpm_timing.profiles import Profile
from swtpm_timing.traces.export import write_trace
from swtpm_timing.traces.repricing import repriced_header


@click.command("reprice")
@click.argument("file", type=click.Path(path_type=Path))
@profiles_flag
@click.option("--all", "everything", is_flag=True, help="Every chip of the trace's TPM version.")
@option_flags(PRICING_OPTIONS)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write the repriced trace.")
@json_option
def command(
    file: Path,
    names: tuple[str, ...],
    everything: bool,
    given: dict[str, Any],
    output: Path | None,
    as_json: bool,
) -> None:
    """Price a recorded run under other profiles, with no TPM and no VM.

    The profile and each option that you leave out are the trace's own.
    """
    trace = traces.read(file)
    options = replace(trace.options, **given)
    chips = _chips(trace, names, everything)
    if output:
        if len(chips) != 1 or (output.exists() and output.samefile(file)):
            raise InputError("--output takes one profile, and a file other than the trace itself")
        with replacing(output) as destination:
            header = repriced_header(trace, chips[0], options)
            write_trace(destination, header, traces.reprice(trace, chips[0], options))

    summaries = [(chip, traces.summarize(traces.reprice(trace, chip, options))) for chip in chips]
    if everything:
        summaries.sort(key=lambda pair: pair[1].charged_ms)
    if as_json:
        print_json(
            [{"profile": c.name, "options": asdict(options), **asdict(s)} for c, s in summaries]
        )
        return
    print_table(
        ["profile", "commands", "charged ms", "mJ", *(f"% {basis}" for basis in BASES)],
        [
            [chip.name, summary.count, summary.charged_ms, summary.charged_mj]
            + [100 * ms / (summary.charged_ms or 1) for ms in summary.basis_ms.values()]
            for chip, summary in summaries
        ],
    )


def _chips(trace: traces.Trace, names: tuple[str, ...], everything: bool) -> list[Profile]:
    version = trace.header["tpm_version"]
    chips = [profiles.load(name) for name in names]
    if everything:
        chips += [p for p in map(profiles.find, profiles.names()) if p.tpm_version == version]
    if not chips:
        chips = [profiles.find(trace.header["profile"])]
        if profiles.digest(chips[0]) != trace.header["digest"]:
            warn(f"the profile {chips[0].name} has changed since this trace was recorded")
    for chip in chips:
        chip.require_version(version)
    return chips
