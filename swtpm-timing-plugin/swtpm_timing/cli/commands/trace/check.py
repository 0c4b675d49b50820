import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from swtpm_timing import profiles, traces
from swtpm_timing.cli.option_flags import profiles_flag, traces_argument
from swtpm_timing.cli.output import json_option, print_json, print_table, warn
from swtpm_timing.errors import InputError
from swtpm_timing.plugin import profile_cache
from swtpm_timing.traces.checking import Demands, Verdict

_WORDS = {True: "works", False: "refuses", None: "unknown"}


@click.command("check")
@traces_argument
@profiles_flag
@click.option("--all", "everything", is_flag=True, help="Every TPM 2.0. This is the default.")
@json_option
def command(files: Sequence[Path], names: Sequence[str], everything: bool, as_json: bool) -> None:
    """Say which chips would have refused a recorded command, and why.

    A TRACE may be a folder of traces. The status is 1 if a chip named by --profile would refuse.
    """
    named = [profiles.load(name) for name in names]
    for chip in named:
        chip.require_version("2.0")
    demands = _demands(traces.read_all(files))
    others = profile_cache.installed() if everything or not named else []
    rest = [chip for chip in others if chip.tpm_version == "2.0" and chip not in named]
    verdicts = [demands.verdict(chip) for chip in named + rest]
    if as_json:
        print_json([asdict(verdict) for verdict in verdicts])
    else:
        _print(verdicts, in_full=len(named))
        if demands.has_asked and any(verdict.refused for verdict in verdicts):
            click.echo(
                "\nThe program asked what the TPM has, so on such a chip it may take another path."
                " To find out, run it with --persona."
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
            demands.add(trace, str(trace.path))
    for cut in cuts:
        warn(str(cut.message))
        demands.is_cut_off = True
    return demands


def _print(verdicts: Sequence[Verdict], in_full: int) -> None:
    """Print every cause for the first `in_full` verdicts, and one for each of the others."""
    rows: list[Sequence[object]] = []
    for number, verdict in enumerate(verdicts):
        findings = verdict.refused or verdict.unknown
        causes: list[Sequence[object]] = [(f.command, f.seq, f.count, f.reason) for f in findings]
        causes = causes or [("", "", "", doubt) for doubt in verdict.doubts] or [("",) * 4]
        if number >= in_full and len(causes) > 1:
            causes = [(*causes[0][:3], f"{causes[0][3]} (and {len(causes) - 1} more)")]
        rows.append([verdict.profile, _WORDS[verdict.works], *causes[0]])
        rows += [["", "", *cause] for cause in causes[1:]]
    print_table(["profile", "answer", "command", "first", "count", "why"], rows)
