from dataclasses import asdict, astuple

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.measuring import memory
from swtpm_timing.papers.reproduce import post_quantum, post_quantum_memory


@click.command("post-quantum")
@json_option
def command(as_json: bool) -> None:
    """Table 2 of Rampazzo et al.: memory, time and sizes of ECC, ML-DSA and their hybrid."""
    is_live = memory.can_measure()
    progress("Measuring memory with massif" if is_live else "Valgrind is not installed")
    measured = memory.measure() if is_live else memory.recorded()
    peaks = post_quantum_memory.peaks(measured)
    claims = list(post_quantum_memory.claims(peaks))
    progress("Creating, signing and verifying in five variants, under three budgets of RAM each")
    rows, needs = post_quantum.measure()
    if as_json:
        print_json(
            {
                "operations": list(map(asdict, rows)),
                "variants": list(map(asdict, needs)),
                "measured_here": is_live,
                "peaks": list(map(asdict, peaks)),
                "claims": list(map(asdict, claims)),
            }
        )
        return
    origin = "Measured here" if is_live else "Recorded earlier, since this host has no Valgrind"
    click.echo(f"{origin} ({measured.machine}):\n")
    headers = ["variant", "operation", "massif KiB", "paper KiB", "host ms"]
    print_table(headers, map(astuple, peaks), decimals=2)
    click.echo()
    verdicts = [(one.claim, one.paper, one.here, "yes" if one.holds else "no") for one in claims]
    print_table(["the paper's claim", "paper", "here", "holds"], verdicts)
    click.echo(
        f"\n{post_quantum_memory.RULE}"
        "\nWe count the stack and heap of one operation, without its keys and signature. The paper"
        "\nmeasured a whole emulator, and timed whole commands. The curves are OpenSSL's."
        "\n\nIn a TPM, under each variant's profile:\n"
    )
    headers = ["\nvariant", "\noperation", "mean\nms", "p99\nms", "QVault:\nmean ms"]
    headers += ["bytes\nin", "bytes\nout", "KiB with\nkeys", "paper:\nKiB"]
    print_table(headers, map(astuple, rows))
    click.echo()
    headers = ["variant", "profile", "public key", "signature", "least RAM", "paper: peak"]
    print_table(headers, map(astuple, needs))
    click.echo(
        "\nThese times are charges: an SLB 9670's, with pqm4's cycles at an assumed 100 MHz."
    )
