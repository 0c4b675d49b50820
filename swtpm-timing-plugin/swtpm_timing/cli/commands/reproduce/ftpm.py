from dataclasses import asdict, astuple

import click

from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.options import MAX_SEED
from swtpm_timing.papers.reproduce import ftpm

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


@click.command("ftpm")
@click.option("--seed", type=click.IntRange(0, MAX_SEED), default=0, show_default=True)
@json_option
def command(seed: int, as_json: bool) -> None:
    """Raj et al.: firmware TPMs against discrete ones, and the search for primes."""
    ratios, candidates = ftpm.ratios(), ftpm.candidates(seed)
    if as_json:
        print_json(
            {"ratios": list(map(asdict, ratios)), "candidates": list(map(asdict, candidates))}
        )
        return
    print_table(_RATIOS, map(astuple, ratios), decimals=2)
    click.echo(
        "\nThe paper's other five ratios lie between its two. Its firmware TPMs ran on ARM cores;"
        "\nours are Intel's and AMD's. A ratio under 1 means that the discrete chip is faster."
        f"\n\nCandidates tried for each prime of {ftpm.KEYS:,} RSA-2048 keys:\n"
    )
    print_table(_CANDIDATES, map(astuple, candidates))
    click.echo(
        "\nThe model takes its median and its limit from the paper, so those agree by calibration."
        '\nThe paper\'s mean, "about 200", cannot be that of a geometric count with its medians.'
    )
