from dataclasses import asdict

import click

from swtpm_timing._support import requirements
from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.papers.reproduce import applications
from swtpm_timing.papers.reproduce.applications import APPLICATIONS, Comparison
from swtpm_timing.virt.lab import temporary_lab

_NOTABLE_SHARE = 0.05
_LISTED_SHARE = 0.001


@click.command("applications")
@click.argument("names", nargs=-1, type=click.Choice(list(APPLICATIONS)))
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Table 3 of Aaraj et al.: four applications in VMs, with RSA and with ECC. Needs root."""
    chosen = [name for name in APPLICATIONS if name in names or not names]
    requirements.require(requirements.UEFI)
    with temporary_lab() as lab:
        comparisons = list(applications.run(lab, chosen, progress))
    ratios = applications.mean_ratios(comparisons) if len(chosen) == len(APPLICATIONS) else None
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
    click.echo(
        "\nOurs are mean charges, of one client, in the phases that the paper's figure covers."
    )


def _pair(paper: float, ours: float) -> list[float]:
    return [paper / 1000, ours / 1000, 100 * (ours / paper - 1)]


def _explain(one: Comparison) -> None:
    click.echo(f"\nWhy {one.application} differs under {one.profile}:\n")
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
