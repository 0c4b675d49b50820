from dataclasses import asdict

import click

from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.papers.reproduce import field
from swtpm_timing.traces import ranges


@click.command("field")
@json_option
def command(as_json: bool) -> None:
    """Published times of real software, each against a profile made without its report."""
    library = Library.shipped()
    rows = list(field.rows(library, ranges.tables().of_tpmscan))
    scores = {
        "all": field.Score.of(rows),
        "with_a_driver": field.Score.of([row for row in rows if not row.chip_only]),
        "chip_only": field.Score.of([row for row in rows if row.chip_only]),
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
    click.echo(
        "\n`charged` and `range` are validation: the row's report was left out. `shipped` is"
        " calibration.\nA chip-only time lacks the driver that our profiles include.\n"
    )
    targets = [None, field.MEDIAN_TARGET_PERCENT, field.INSIDE_TARGET_PERCENT, field.WIDTH_TARGET]
    print_table(
        ["times", "rows", "median error %", "% inside", "median high / low"],
        [
            *([k.replace("_", " "), *asdict(one).values()] for k, one in scores.items()),
            ["target", *targets],
        ],
    )
    click.echo(
        f"\nOf TPMScan's held-out times, from which the widths come, {inside:.0f}% are inside."
    )
