from dataclasses import asdict, astuple

import click

from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.papers.reproduce import energy


@click.command("energy")
@json_option
def command(as_json: bool) -> None:
    """Table 1 of Aaraj et al.: time and energy of a software TPM, with RSA and with ECC."""
    cells = energy.cells()
    ratios = energy.ratios(cells)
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
    click.echo(
        "\nOurs are mean charges, from profiles fitted to this table: agreement is calibration."
        "\nA dash is unreadable in the paper's scan, or not modelled: see docs/accuracy.md."
    )
