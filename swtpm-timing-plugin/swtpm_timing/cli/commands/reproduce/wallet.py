from dataclasses import asdict, astuple
from pathlib import Path

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.papers.reproduce import wallet

_TABLES = {
    ("log", "increment"): "Tables III and IV: the log, incrementing every counter once",
    ("log", "read"): "Tables V and VI: the log, reading every counter once",
    ("tree", "increment"): "Table VII: the hash tree, one increment",
    ("tree", "read"): "Table VIII: the hash tree, one read",
}

_NOTES = """
Seconds. Ours are charges under each chip's full profile; table IX adds this host's checks.
Where the paper disagrees with itself:
- Its increments take less than the parts that it states (above). The profiles follow the parts,
  but for the signature, which they take from Gunupudi and Tate.
- It gives the Infineon 0.8 s a signature, more than its whole read in table V. Gunupudi and Tate
  measured 0.33 s.
- Its log tables are totals and its tree tables one operation, yet figure 2 sets them side by side.
  For one operation, the two schemes differ by a small factor: see the sample.
- By its own formula a longer log costs only the host's checks, yet table IX has 3 s an entry."""


@click.command("wallet")
@click.option(
    "--counters",
    type=click.IntRange(2, 1024),
    default=1024,
    show_default=True,
    help="The most counters to run.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the Zipf requests.")
@click.option(
    "--figures",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    default=".",
    show_default=True,
    help="The folder for wallet-figure-2.png and wallet-figure-3.png.",
)
@json_option
def command(counters: int, seed: int, figures: Path, as_json: bool) -> None:
    """Tate and Vishwanathan's wallets: counters by a log and by a hash tree, on four chips."""
    from swtpm_timing.papers.reproduce import wallet_figures

    result = wallet.measure(counters, seed, progress)
    if as_json:
        print_json(asdict(result))
    else:
        _print(result)
    progress(f"Wrote {' and '.join(map(str, wallet_figures.draw(result, figures)))}")


def _print(result: wallet.Result) -> None:
    for key, title in _TABLES.items():
        rows: dict[int, dict[str, float]] = {}
        for cell in result.cells:
            if (cell.scheme, cell.operation) == key:
                row = rows.setdefault(cell.counters, {"\ncounters": cell.counters})
                row[f"{cell.chip}\nours"] = cell.our_s
                row[f"{cell.chip}\nsim"] = cell.simulator_s
                row |= {f"{cell.chip}\nreal": cell.real_s} if cell.real_s else {}
        _section(title, list(rows[2]), [tuple(row.values()) for row in rows.values()])
    _section(
        "Table IX: one read, under Zipf requests",
        ["scheme", "", "min", "max", "mean", "median", "std. dev."],
        list(map(astuple, result.zipf)),
    )
    _section(
        "One increment by the log",
        ["chip", "paper: tables III, IV", "paper: its parts, at least", "ours"],
        list(map(astuple, result.increments)),
    )
    _section(
        "A sample, with the delays on",
        ["chip", "scheme", "operation", "charged", "by the clock"],
        list(map(astuple, result.samples)),
    )
    click.echo(_NOTES.lstrip())


def _section(title: str, headers: list[str], rows: list[tuple[object, ...]]) -> None:
    click.echo(title)
    print_table(headers, rows, decimals=2 if len(headers) > 10 else 3)
    click.echo()
