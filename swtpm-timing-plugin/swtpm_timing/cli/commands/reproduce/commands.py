from dataclasses import asdict

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from swtpm_timing.errors import Error
from swtpm_timing.options import MODES
from swtpm_timing.papers.reproduce import commands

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


@click.command("commands")
@click.option(
    "--mode",
    type=click.Choice(MODES),
    default="delay",
    show_default=True,
    help="Time each command at the client (delay), or only read its charge (account).",
)
@click.option("--repeats", type=click.IntRange(1, 1000), default=5, show_default=True)
@json_option
def command(mode: str, repeats: int, as_json: bool) -> None:
    """Gunupudi and Tate's tables II and III: eight commands on four TPM 1.2 chips."""
    if mode == "delay":
        progress(f"Timing eight commands under eight profiles; about {7 * repeats + 5} s")
    cells = commands.measure(mode, repeats)
    if as_json:
        derived = ("model_error_ms", "real_error_ms", "holds")
        print_json([asdict(cell) | {key: getattr(cell, key) for key in derived} for cell in cells])
    else:
        print_table(
            list(_COLUMNS.values()), [[getattr(cell, key) for key in _COLUMNS] for cell in cells]
        )
        method = "as charged" if mode == "account" else f"at swtpm's socket, median of {repeats}"
        click.echo(
            f"\nMilliseconds; ours {method}. The full profiles are corrected to the real times,"
            "\nso their agreement is calibration: it shows that the plugin delivers them."
        )
    if missed := [f"{cell.command} on {cell.chip}" for cell in cells if not cell.holds]:
        raise Error(
            f"more than {commands.MODEL_TOLERANCE_MS} ms from the model, or 1 ms and 1% from the"
            f" real chip: {', '.join(missed)}; is this host busy?"
        )
