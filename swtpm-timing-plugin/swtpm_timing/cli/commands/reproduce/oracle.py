from dataclasses import asdict, astuple

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.errors import Error
from swtpm_timing.options import MODES
from swtpm_timing.papers.designs.oracle2 import MAX_MEMBERS
from swtpm_timing.papers.reproduce import oracle


@click.command("oracle")
@click.option("--parties", type=click.IntRange(2, MAX_MEMBERS), default=2, show_default=True)
@click.option(
    "--mode",
    type=click.Choice(MODES),
    default="account",
    show_default=True,
    help="Read each TPM 1.2 command's charge (account), or wait and time it (delay).",
)
@click.option(
    "--tpm2-profile",
    default="infineon-slb9670",
    show_default=True,
    metavar="NAME|FILE",
    help="The unmodified TPM 2.0 to compare with.",
)
@json_option
def command(parties: int, mode: str, tpm2_profile: str, as_json: bool) -> None:
    """Gunupudi and Tate's TPM oracle: an HMAC key that several TPMs share."""
    progress(f"Sharing a key among {parties} TPMs, of each version")
    result = oracle.measure(parties, mode, tpm2_profile)
    if as_json:
        print_json(asdict(result))
    else:
        print_table(
            ["paper's name", "our command", "paper: model", "simulator", "ours", "minus model"],
            [[*astuple(row), row.our_ms - row.model_ms] for row in result.commands],
        )
        click.echo()
        headers = ["TPM time", "paper", "ours", f"stock {result.tpm2_profile}"]
        print_table(headers, map(astuple, result.totals))
        click.echo()
        headers = ["application", "", "other TPM commands", "outside the TPM", "in all"]
        print_table(headers, map(astuple, result.overheads))
        click.echo(
            f"\nMilliseconds, under {oracle.PROFILE}: both sides use one model, so agreement shows"
            "\nthat the commands do the paper's work. The paper's application has two parties."
            "\nIts query is an estimate from bulk hashing, repeated here under infineon-1.2, which"
            "\nis corrected to that rate. The TPM 2.0's times are charges, many of them assumed."
        )
    far = [r.command for r in result.commands if abs(r.our_ms - r.model_ms) > oracle.TOLERANCE_MS]
    if far:
        raise Error(
            f"more than {oracle.TOLERANCE_MS:g} ms from the model: {', '.join(far)};"
            " is this host busy?"
        )
