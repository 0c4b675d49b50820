from collections.abc import Mapping, Sequence
from dataclasses import asdict

import click

from swtpm_timing.cli import completion
from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.errors import Error
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.papers.reproduce import chips
from swtpm_timing.papers.reproduce.chips import Errors

_CHECKS = {
    "calibration": ("fitted", chips.calibration),
    "machine_left_out": ("machine out", chips.without_each_machine),
    "computer_left_out": ("model out", chips.without_each_computer),
    "command_left_out": ("command out", chips.without_each_command),
}
_UNMEASURED = ("derived", "assumed")

_Table = Mapping[str, Mapping[str, Errors | None]]


@click.command("chips")
@click.argument("names", nargs=-1, metavar="[PROFILE]...", shell_complete=completion.profiles)
@json_option
def command(names: Sequence[str], as_json: bool) -> None:
    """The error of each profile made from TPMScan's figures, or of those named."""
    library = Library.shipped()
    chosen = chips.tpmscan_chips(library, names)
    found = {}
    for key, (title, check) in _CHECKS.items():
        progress(f"Predicting the runs of {len(chosen)} profiles: {title}")
        found[key] = [each for chip in chosen for each in check(library, chip)]

    def errors_of(among: set[str]) -> dict[str, Errors | None]:
        return {key: Errors.of(p for p in found[key] if p.profile in among) for key in found}

    by_profile = {chip.name: errors_of({chip.name}) for chip in chosen}
    overall = errors_of({chip.name for chip in chosen})
    several = errors_of({chip.name for chip in chosen if chip.run_count >= chips.SEVERAL_RUNS})

    def by_basis(name: str | None) -> dict[str, Errors | None]:
        left_out = [p for p in found["command_left_out"] if name in (None, p.command)]
        return {basis: Errors.of(p for p in left_out if p.basis == basis) for basis in _UNMEASURED}

    by_command = {n: by_basis(n) for n in sorted({p.command for p in found["command_left_out"]})}
    if as_json:
        print_json(
            {
                "profiles": [{"name": name, **_json(row)} for name, row in by_profile.items()],
                "commands": [{"command": name, **_json(row)} for name, row in by_command.items()],
                "overall": _json(overall | by_basis(None)),
                "several_runs": _json(several),
            }
        )
    else:
        totals = {"all": overall, f"all with {chips.SEVERAL_RUNS} runs or more": several}
        _print("profile", [title for title, _ in _CHECKS.values()], by_profile | totals)
        click.echo(
            "\nErrors in percent of a test's mean time on one machine. `fitted` is calibration:"
            "\nit shows only how machines differ. The others are validation, on times kept out of"
            "\nthe fit: one run, all runs on one model of computer, or one command. The last again,"
            "\nby command and by the basis that the charge then had:\n"
        )
        _print("command left out", _UNMEASURED, by_command | {"all": by_basis(None)})
    # The target is for the library as a whole; one firmware's two machines may differ by more.
    machines = several["machine_left_out"]
    if not names and machines and not machines.meets_target:
        raise Error(
            f"with a machine left out, the median error is over {chips.MEDIAN_TARGET_PERCENT}%"
            f" or the 90th percentile over {chips.P90_TARGET_PERCENT}%"
        )


def _json(row: Mapping[str, Errors | None]) -> dict[str, object]:
    return {key: asdict(errors) if errors else None for key, errors in row.items()}


def _print(subject: str, titles: Sequence[str], rows: _Table) -> None:
    print_table(
        [
            f"\n{subject}",
            *(h for title in titles for h in (f"{title}:\ntests", "\nmedian", "\np90")),
        ],
        [
            [name, *(cell for errors in row.values() for cell in _cells(errors))]
            for name, row in rows.items()
        ],
    )


def _cells(errors: Errors | None) -> Sequence[object]:
    return (errors.count, errors.median_percent, errors.p90_percent) if errors else [None] * 3
