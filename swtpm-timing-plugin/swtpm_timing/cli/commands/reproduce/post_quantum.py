from dataclasses import asdict, astuple

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.papers.reproduce import post_quantum


@click.command("post-quantum")
@json_option
def command(as_json: bool) -> None:
    """Table 2 of Rampazzo et al.: time, sizes and memory of ECC, ML-DSA and their hybrid."""
    progress("Creating, signing and verifying in five variants, under three budgets of RAM each")
    rows, needs = post_quantum.measure()
    if as_json:
        print_json({"operations": list(map(asdict, rows)), "variants": list(map(asdict, needs))})
        return
    headers = ["\nvariant", "\noperation", "mean\nms", "p99\nms", "QVault:\nmean ms"]
    headers += ["bytes\nin", "bytes\nout", "memory\nKiB", "paper:\nKiB"]
    print_table(headers, map(astuple, rows))
    click.echo()
    headers = ["variant", "profile", "public key", "signature", "least RAM", "paper: peak"]
    print_table(headers, map(astuple, needs))
    click.echo(
        "\nMemory is modelled from published figures, and not measured here. For ML-DSA it is"
        "\npqm4's stack plus keys and signature; the paper measured a whole emulator on a PC."
        "\nFor ECC it is the paper's own figure, so that agreement says nothing."
        "\nTimes are charges: an SLB 9670's, with pqm4's cycles at an assumed 100 MHz."
    )
