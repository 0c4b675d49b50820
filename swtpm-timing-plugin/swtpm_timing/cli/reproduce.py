"""`reproduce`: a paper's table, or published times, beside our own figures."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple

import click

from swtpm_timing._support import system
from swtpm_timing.cli import completion
from swtpm_timing.cli.output import json_option, print_json, print_table, progress, say
from swtpm_timing.cli.reproduce_designs import oracle_command, post_quantum_command, wallet_command
from swtpm_timing.errors import Error
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.options import MAX_SEED, MODES
from swtpm_timing.papers import energy_tables, ftpm_tables, gunupudi_tate_tables, validation
from swtpm_timing.papers.energy_tables import APPLICATIONS, Comparison
from swtpm_timing.papers.validation import Errors
from swtpm_timing.traces import ranges
from swtpm_timing.virt.lab import temporary_lab

_COLUMNS = {
    "chip": "\nchip",
    "command": "\ncommand",
    "real_ms": "paper:\nreal",
    "model_ms": "paper:\nmodel",
    "simulator_ms": "paper:\nsimulator",
    "paper_profile_ms": "ours:\n-paper",
    "model_error_ms": "minus\nmodel",
    "full_profile_ms": "ours:\nfull",
    "real_error_ms": "minus\nreal",
}


_NOTABLE_SHARE = 0.05
_LISTED_SHARE = 0.001


_RATIOS = (
    "\noperation",
    "paper: fastest discrete\n/ slowest firmware",
    "\nours",
    "median\n/ median",
    "fastest\n/ fastest",
    "median ms:\ndiscrete",
    "\nfirmware",
    "\nbasis",
)
_CANDIDATES = ("prime", "paper: median", "ours", "paper: mean", "ours", "paper: worst", "ours")


_CHECKS = {
    "calibration": ("fitted", validation.calibration),
    "machine_left_out": ("machine out", validation.without_each_machine),
    "computer_left_out": ("model out", validation.without_each_computer),
    "command_left_out": ("command out", validation.without_each_command),
}
_UNMEASURED = ("derived", "assumed")

_Table = Mapping[str, Mapping[str, Errors | None]]


@click.group("reproduce", commands=[oracle_command, wallet_command, post_quantum_command])
def reproduce_group() -> None:
    """Set a paper's table beside our own figures."""


@reproduce_group.command("commands")
@click.option(
    "--mode",
    type=click.Choice(MODES),
    default="delay",
    show_default=True,
    help="Time each command at the client (delay), or only read its charge (account).",
)
@click.option("--repeats", type=click.IntRange(1, 1000), default=5, show_default=True)
@json_option
def commands_command(mode: str, repeats: int, as_json: bool) -> None:
    """Gunupudi and Tate's tables II and III: eight commands on four TPM 1.2 chips."""
    if mode == "delay":
        progress(f"Timing eight commands under eight profiles; about {7 * repeats + 5} s")
    cells = gunupudi_tate_tables.measure_commands(mode, repeats)
    if as_json:
        derived = ("model_error_ms", "real_error_ms", "holds")
        print_json([asdict(cell) | {key: getattr(cell, key) for key in derived} for cell in cells])
    else:
        print_table(
            list(_COLUMNS.values()), [[getattr(cell, key) for key in _COLUMNS] for cell in cells]
        )
        method = "as charged" if mode == "account" else f"at swtpm's socket, median of {repeats}"
        say(
            f"\nMilliseconds; ours {method}. The full profiles are corrected to the real times,"
            " so their agreement is calibration: it shows that the plugin delivers them."
        )
    if missed := [f"{cell.command} on {cell.chip}" for cell in cells if not cell.holds]:
        raise Error(
            f"more than {gunupudi_tate_tables.MODEL_TOLERANCE_MS} ms from the model, or 1 ms and 1%"
            f" from the real chip: {', '.join(missed)}; is this host busy?"
        )


@reproduce_group.command("energy")
@json_option
def energy_command(as_json: bool) -> None:
    """Table 1 of Aaraj et al.: time and energy of a software TPM, with RSA and with ECC."""
    cells = energy_tables.cells()
    ratios = energy_tables.ratios(cells)
    if as_json:
        print_json({"cells": list(map(asdict, cells)), "ratios": list(map(asdict, ratios))})
        return
    headers = [
        "command",
        "RSA bits",
        "bytes",
        "profile",
        "paper ms",
        "our ms",
        "paper mJ",
        "our mJ",
    ]
    print_table(headers, map(astuple, cells), decimals=2)
    click.echo()
    headers = ["RSA / ECC", "paper", "ours", "ours, with the paper's TPM_Init"]
    print_table(headers, map(astuple, ratios), decimals=2)
    say(
        "\nOurs are mean charges, from profiles fitted to this table: agreement is calibration."
        " A dash is unreadable in the paper's scan, or not modelled: see docs/accuracy.md."
    )


@reproduce_group.command("applications")
@click.argument("names", nargs=-1, type=click.Choice(list(APPLICATIONS)))
@json_option
def applications_command(names: tuple[str, ...], as_json: bool) -> None:
    """Table 3 of Aaraj et al.: four applications in VMs, with RSA and with ECC."""
    chosen = [name for name in APPLICATIONS if name in names or not names]
    system.require(system.UEFI)
    with temporary_lab() as lab:
        comparisons = list(energy_tables.run(lab, chosen, progress))
    ratios = energy_tables.mean_ratios(comparisons) if len(chosen) == len(APPLICATIONS) else None
    if as_json:
        print_json({"applications": list(map(asdict, comparisons)), "ratios": ratios})
        return

    print_table(
        ["application", "profile", "paper s", "our s", "%", "paper J", "our J", "%"],
        [
            [
                one.application,
                one.profile,
                *_pair(one.paper_ms, one.our_ms),
                *_pair(one.paper_mj, one.our_mj),
            ]
            for one in comparisons
        ],
        decimals=2,
    )
    if ratios:
        click.echo()
        rows = [[quantity, *figures.values()] for quantity, figures in ratios.items()]
        print_table(["RSA / ECC", "paper", "ours"], rows, decimals=2)
    for one in comparisons:
        if (
            max(abs(one.our_ms / one.paper_ms - 1), abs(one.our_mj / one.paper_mj - 1))
            > _NOTABLE_SHARE
        ):
            _explain(one)
    say("\nOurs are mean charges, of one client, in the phases that the paper's figure covers.")


def _pair(paper: float, ours: float) -> list[float]:
    return [paper / 1000, ours / 1000, 100 * (ours / paper - 1)]


def _explain(one: Comparison) -> None:
    say(f"\nWhy {one.application} differs under {one.profile}:\n")
    listed = [d for d in one.differences if abs(d.more_ms) > _LISTED_SHARE * one.paper_ms]
    rest = one.differences[len(listed) :]
    print_table(
        ["command", "paper sends", "we send", "more ms", "more mJ"],
        [
            *([d.command, d.paper_count, d.our_count, d.more_ms, d.more_mj] for d in listed),
            [
                "other commands",
                None,
                None,
                sum(d.more_ms for d in rest),
                sum(d.more_mj for d in rest),
            ],
            [
                "in the paper's total, not in its commands",
                None,
                None,
                -one.residue_ms,
                -one.residue_mj,
            ],
            ["in all", None, None, one.our_ms - one.paper_ms, one.our_mj - one.paper_mj],
        ],
        decimals=0,
    )


@reproduce_group.command("ftpm")
@click.option("--seed", type=click.IntRange(0, MAX_SEED), default=0, show_default=True)
@json_option
def ftpm_command(seed: int, as_json: bool) -> None:
    """Raj et al.: firmware TPMs against discrete ones, and the search for primes."""
    ratios, candidates = ftpm_tables.ratios(), ftpm_tables.candidates(seed)
    if as_json:
        print_json(
            {"ratios": list(map(asdict, ratios)), "candidates": list(map(asdict, candidates))}
        )
        return
    print_table(_RATIOS, map(astuple, ratios), decimals=2)
    say(
        "\nThe paper's other five ratios lie between its two. Its firmware TPMs ran on ARM cores;"
        " ours are Intel's and AMD's. A ratio under 1 means that the discrete chip is faster."
        f"\n\nCandidates tried for each prime of {ftpm_tables.KEYS:,} RSA-2048 keys:\n"
    )
    print_table(_CANDIDATES, map(astuple, candidates))
    say(
        "\nThe model takes its median and its limit from the paper, so those agree by calibration."
        ' The paper\'s mean, "about 200", cannot be that of a geometric count with its medians.'
    )


@reproduce_group.command("chips")
@click.argument("names", nargs=-1, metavar="[PROFILE]...", shell_complete=completion.profiles)
@json_option
def chips_command(names: Sequence[str], as_json: bool) -> None:
    """The error of each profile made from TPMScan's figures, or of those named."""
    library = Library.shipped()
    chosen = validation.tpmscan_chips(library, names)
    found = {}
    for key, (title, check) in _CHECKS.items():
        progress(f"Predicting each profile's runs: {title}")
        found[key] = [each for chip in chosen for each in check(library, chip)]

    def errors_of(among: set[str]) -> dict[str, Errors | None]:
        return {key: Errors.of(p for p in found[key] if p.profile in among) for key in found}

    by_profile = {chip.name: errors_of({chip.name}) for chip in chosen}
    overall = errors_of({chip.name for chip in chosen})
    several = errors_of({chip.name for chip in chosen if chip.run_count >= validation.SEVERAL_RUNS})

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
        totals = {"all": overall, f"all with {validation.SEVERAL_RUNS} runs or more": several}
        _print_errors("profile", [title for title, _ in _CHECKS.values()], by_profile | totals)
        say(
            "\nErrors in percent of a test's mean time on one machine. `fitted` is calibration:"
            " it shows only how machines differ. The others are validation, on times kept out of"
            " the fit: one run, all runs on one model of computer, or one command. The last again,"
            " by command and by the basis that the charge then had:\n"
        )
        _print_errors("command left out", _UNMEASURED, by_command | {"all": by_basis(None)})
    # The target is for the library as a whole; one firmware's two machines may differ by more.
    machines = several["machine_left_out"]
    if not names and machines and not machines.meets_target:
        raise Error(
            "with a machine left out, the median error is over"
            f" {validation.CHIP_MEDIAN_TARGET_PERCENT}%"
            f" or the 90th percentile over {validation.P90_TARGET_PERCENT}%"
        )


def _json(row: Mapping[str, Errors | None]) -> dict[str, object]:
    return {key: asdict(errors) if errors else None for key, errors in row.items()}


def _print_errors(subject: str, titles: Sequence[str], rows: _Table) -> None:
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


@reproduce_group.command("field")
@json_option
def field_command(as_json: bool) -> None:
    """Published times of real software, each against a profile made without its report."""
    library = Library.shipped()
    rows = list(validation.rows(library, ranges.tables().of_tpmscan))
    scores = {
        "all": validation.Score.of(rows),
        "with_a_driver": validation.Score.of([row for row in rows if not row.chip_only]),
        "chip_only": validation.Score.of([row for row in rows if row.chip_only]),
    }
    inside = ranges.tables().tpmscan_inside_percent
    if as_json:
        print_json(
            {
                "rows": [asdict(row) for row in rows],
                "scores": {name: asdict(score) for name, score in scores.items()},
                "tpmscan_inside_percent": inside,
                "reports": library.field.reports,
            }
        )
        return
    print_table(
        ["report", "profile", "what", "published ms", "charged ms", "range ms", "", "shipped ms"],
        [
            [
                *(row.report, row.profile, row.what, row.published_ms, row.charged_ms),
                ranges.shown(row.charged_low_ms, row.charged_high_ms),
                *("" if row.is_inside else "outside", row.shipped_ms),
            ]
            for row in rows
        ],
    )
    say(
        "\n`charged` and `range` are validation: the row's report was left out. `shipped` is"
        " calibration. A chip-only time lacks the driver that our profiles include.\n"
    )
    targets = [
        None,
        validation.MEDIAN_TARGET_PERCENT,
        validation.INSIDE_TARGET_PERCENT,
        validation.WIDTH_TARGET,
    ]
    print_table(
        ["times", "rows", "median error %", "% inside", "median high / low"],
        [
            *([k.replace("_", " "), *asdict(one).values()] for k, one in scores.items()),
            ["target", *targets],
        ],
    )
    say(f"\nOf TPMScan's held-out times, from which the widths come, {inside:.0f}% are inside.")
