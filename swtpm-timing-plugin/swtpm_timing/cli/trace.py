"""`trace`: the commands that read traces."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support.outfile import make_folder, replacing
from swtpm_timing.cli.option_flags import option_flags, profiles_flag, traces_argument
from swtpm_timing.cli.output import json_option, print_json, print_table, say, warn
from swtpm_timing.cli.summary_output import Overview, print_chips
from swtpm_timing.errors import InputError
from swtpm_timing.launch.preloading import check_trace
from swtpm_timing.options import PRICING_OPTIONS
from swtpm_timing.profiles import Profile
from swtpm_timing.profiles.store import real_chips
from swtpm_timing.traces.checking import ChipVerdict, Demands
from swtpm_timing.traces.export import FORMATS, write_trace
from swtpm_timing.traces.reader import require_alike
from swtpm_timing.traces.repricing import repriced_header, repriced_totals

_WORDS = {True: "works", False: "refuses", None: "unknown"}


@click.command("check")
@traces_argument
@profiles_flag
@click.option("--all", "everything", is_flag=True, help="Every TPM 2.0. This is the default.")
@json_option
def check_command(
    files: Sequence[Path], names: Sequence[str], everything: bool, as_json: bool
) -> None:
    """Say which chips would have refused a recorded command, and why.

    A TRACE may be a folder of traces. The status is 1 if a chip named by --profile would refuse.
    """
    named = [profiles.load(name) for name in names]
    for chip in named:
        chip.require_version("2.0")
    demands = _demands(traces.read_all(files))
    others = real_chips() if everything or not named else []
    rest = [chip for chip in others if chip.tpm_version == "2.0" and chip not in named]
    verdicts = [demands.verdict(chip) for chip in named + rest]
    if as_json:
        print_json([asdict(verdict) for verdict in verdicts])
    else:
        _print(verdicts, in_full=len(named))
        if demands.has_asked and any(verdict.refused for verdict in verdicts):
            say(
                "\nThe program asked what the TPM supports, so it may avoid what a chip lacks."
                " To find out, run it with that chip's --profile, and without --no-persona."
            )
    if any(verdict.refused for verdict in verdicts[: len(named)]):
        raise SystemExit(1)


def _demands(all_traces: Sequence[traces.Trace]) -> Demands:
    demands = Demands()
    with warnings.catch_warnings(record=True) as cuts:
        warnings.simplefilter("always", traces.TruncatedTraceWarning)
        for trace in all_traces:
            if trace.header["tpm_version"] != "2.0":
                raise InputError(f"{trace.path}: only the abilities of a TPM 2.0 are modelled")
            demands.has_room_needs &= "closes" in trace.header and "chip" not in trace.header
            demands.add(trace, str(trace.path))
    for cut in cuts:
        warn(str(cut.message))
        demands.is_cut_off = True
    return demands


def _print(verdicts: Sequence[ChipVerdict], in_full: int) -> None:
    """Print every cause for the first `in_full` verdicts, and one for each of the others."""
    rows = []
    for number, verdict in enumerate(verdicts):
        causes = [
            f"{one.command} ({one.count}x, from command {one.seq}): {one.reason}"
            for one in verdict.refused or verdict.unknown
        ]
        causes = causes + ([] if verdict.refused else verdict.doubts) or [""]
        if number >= in_full and len(causes) > 1:
            causes = [f"{causes[0]} (and {len(causes) - 1} more)"]
        rows.append([verdict.profile, _WORDS[verdict.works], causes[0]])
        rows += [["", "", cause] for cause in causes[1:]]
    print_table(["profile", "answer", "why"], rows)


@click.group("trace", commands=[check_command])
def trace_group() -> None:
    """Sum up, reprice, check, import or export a trace."""


@trace_group.command("summary")
@traces_argument
@json_option
def summary_command(files: Sequence[Path], as_json: bool) -> None:
    """Show where the time went, command by command. A TRACE may be a folder of traces."""
    found = traces.read_all(files)
    require_alike(found)
    if as_json:
        print_json(Overview(found).as_json())
    else:
        Overview(found).print()


@trace_group.command("reprice")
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
def reprice_command(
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
            with replacing(target, private=True) as destination:
                own = replace(trace.options, **given)
                header = repriced_header(trace, chips[0], own)
                records = traces.reprice(trace, chips[0], own)
                write_trace(destination, header, records, not trace.gap())

    each = [repriced_totals(one, chips, replace(one.options, **given)) for one in found]
    summaries = list(zip(chips, map(traces.add_up, zip(*each, strict=True)), strict=True))
    if everything:
        summaries.sort(key=lambda pair: pair[1].expected_ms)
    if as_json:
        print_json(
            [{"profile": c.name, "options": options.pricing, **asdict(s)} for c, s in summaries]
        )
        return
    print_chips([(chip.name, summary) for chip, summary in summaries])


def _targets(found: Sequence[traces.Trace], output: Path) -> list[tuple[traces.Trace, Path]]:
    is_folder = len(found) > 1 or output.is_dir()
    targets = [(trace, output / trace.path.name if is_folder else output) for trace in found]
    sources = {trace.path.resolve() for trace in found}
    if any(t.resolve() in sources or (t.exists() and t.samefile(s.path)) for s, t in targets):
        raise InputError("--output takes a file other than the trace itself")
    if len({target for _, target in targets}) < len(targets):
        raise InputError(f"two of the traces have one name, so they cannot both go into {output}")
    if is_folder:
        make_folder(output)
    return targets


def _chips(found: Sequence[traces.Trace], names: Sequence[str], everything: bool) -> list[Profile]:
    header, versions = found[0].header, {trace.header["tpm_version"] for trace in found}
    chips = [profiles.load(name) for name in names]
    if everything:
        if len(versions) > 1:
            raise InputError("no chip is both a TPM 1.2 and a TPM 2.0: give the traces of one")
        chips += [one for one in real_chips() if one.tpm_version in versions and one.has_times]
    if not chips:
        chips = [profiles.find(header["profile"])]
        if profiles.digest(chips[0]) != header["digest"] and not found[0].is_recorded:
            warn(f"the profile {chips[0].name} has changed since this trace was recorded")
    for chip in chips:
        for version in versions:
            chip.require_version(version)
    return chips


@trace_group.command("import")
@click.argument("capture", type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The trace.")
def import_command(capture: Path, output: Path) -> None:
    """Make a trace from the pcapng file that tpm2-tss's pcap TCTI wrote.

    The capture holds passwords and secrets in the clear. The trace holds none.
    """
    from swtpm_timing.measuring import recording  # slow to import

    check_trace(output)
    with replacing(output, private=True) as file:
        recording.import_capture(capture, file)
    if output.is_file():
        with warnings.catch_warnings(action="ignore"):  # A cut has been reported.
            Overview([traces.read(output)]).print()


@trace_group.command("export")
@traces_argument
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="By default perfetto for an output that ends in .json, and else csv.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="By default, print it.")
def export_command(files: Sequence[Path], kind: str | None, output: Path | None) -> None:
    """Write traces as CSV, or as a timeline for Perfetto. A TRACE may be a folder of traces."""
    found = traces.read_all(files)
    write = FORMATS[kind or ("perfetto" if output and output.suffix.lower() == ".json" else "csv")]
    if not output:
        write(found, sys.stdout)
        return
    if output.exists() and any(output.samefile(trace.path) for trace in found):
        raise InputError(f"{output} is the trace itself; name another file")
    with replacing(output, private=True) as destination:
        write(found, destination)
