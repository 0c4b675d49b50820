"""`reproduce` for the papers that design new TPM commands."""

from dataclasses import asdict, astuple
from pathlib import Path

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress, say
from swtpm_timing.errors import Error
from swtpm_timing.options import MODES
from swtpm_timing.papers import gunupudi_tate_tables, post_quantum_tables, wallet_tables
from swtpm_timing.papers.designs.oracle2 import MAX_MEMBERS

_WALLET_TABLES = {
    ("log", "increment"): "Tables III and IV: the log, incrementing every counter once",
    ("log", "read"): "Tables V and VI: the log, reading every counter once",
    ("tree", "increment"): "Table VII: the hash tree, one increment",
    ("tree", "read"): "Table VIII: the hash tree, one read",
}

_WALLET_NOTES = """
Seconds. Ours are charges under each chip's full profile; table IX adds this
host's checks. Where the paper disagrees with itself:
- Its increments take less than the parts that it states (above). The profiles
  follow the parts, but for the signature, which is Gunupudi and Tate's.
- It gives the Infineon 0.8 s a signature, more than its whole read in table V.
  Gunupudi and Tate measured 0.33 s.
- Its log tables are totals and its tree tables one operation, yet figure 2 sets
  them side by side. For one operation, the two schemes differ by a small
  factor: see the sample.
- By its own formula a longer log costs only the host's checks, yet table IX has 3 s an entry."""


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
def oracle_command(parties: int, mode: str, tpm2_profile: str, as_json: bool) -> None:
    """Gunupudi and Tate's TPM oracle: an HMAC key that several TPMs share."""
    progress(f"Sharing a key among {parties} TPMs, of each version")
    result = gunupudi_tate_tables.measure(parties, mode, tpm2_profile)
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
        say(
            f"\nMilliseconds, under {gunupudi_tate_tables.PROFILE}: both sides use one model, so"
            " agreement shows"
            " that the commands do the paper's work. The paper's application has two parties."
            " Its query is an estimate from bulk hashing, repeated here under infineon-1.2, which"
            " is corrected to that rate. The TPM 2.0's times are charges, many of them assumed."
        )
    far = [
        r.command
        for r in result.commands
        if abs(r.our_ms - r.model_ms) > gunupudi_tate_tables.TOLERANCE_MS
    ]
    if far:
        raise Error(
            f"more than {gunupudi_tate_tables.TOLERANCE_MS:g} ms from the model: {', '.join(far)};"
            " is this host busy?"
        )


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
def wallet_command(counters: int, seed: int, figures: Path, as_json: bool) -> None:
    """Tate and Vishwanathan's wallets: counters by a log and by a hash tree, on four chips."""
    from swtpm_timing.papers import wallet_tables

    result = wallet_tables.measure(counters, seed, progress)
    if as_json:
        print_json(asdict(result))
    else:
        _print_wallet(result)
    progress(f"Wrote {' and '.join(map(str, wallet_tables.draw(result, figures)))}")


def _print_wallet(result: wallet_tables.Result) -> None:
    for key, title in _WALLET_TABLES.items():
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
    say(_WALLET_NOTES.lstrip())


def _section(title: str, headers: list[str], rows: list[tuple[object, ...]]) -> None:
    say(title)
    print_table(headers, rows, decimals=2 if len(headers) > 10 else 3)
    click.echo()


@click.command("post-quantum")
@json_option
def post_quantum_command(as_json: bool) -> None:
    """Table 2 of Rampazzo et al.: memory, time and sizes of ECC, ML-DSA and their hybrid."""
    is_live = post_quantum_tables.can_measure()
    progress("Measuring memory with massif" if is_live else "Valgrind is not installed")
    measured = post_quantum_tables.measure_memory() if is_live else post_quantum_tables.recorded()
    peaks = post_quantum_tables.peaks(measured)
    claims = list(post_quantum_tables.claims(peaks))
    progress("Creating, signing and verifying in five variants, under three budgets of RAM each")
    rows, needs = post_quantum_tables.measure()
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
    say(f"{origin} ({measured.machine}):\n")
    headers = ["variant", "operation", "massif KiB", "paper KiB", "host ms"]
    print_table(headers, map(astuple, peaks), decimals=2)
    click.echo()
    verdicts = [(one.claim, one.paper, one.here, "yes" if one.holds else "no") for one in claims]
    print_table(["the paper's claim", "paper", "here", "holds"], verdicts)
    say(
        f"\n{post_quantum_tables.RULE}"
        " We count the stack and heap of one operation, without its keys and signature. The paper"
        " measured a whole emulator, and timed whole commands. The curves are OpenSSL's."
        "\n\nIn a TPM, under each variant's profile:\n"
    )
    headers = ["\nvariant", "\noperation", "mean\nms", "p99\nms", "QVault:\nmean ms"]
    headers += ["bytes\nin", "bytes\nout", "KiB with\nkeys", "paper:\nKiB"]
    print_table(headers, map(astuple, rows))
    click.echo()
    headers = ["variant", "profile", "public key", "signature", "least RAM", "paper: peak"]
    print_table(headers, map(astuple, needs))
    say("\nThese times are charges: an SLB 9670's, with pqm4's cycles at an assumed 100 MHz.")
