import sys
from contextlib import closing
from dataclasses import asdict, astuple
from pathlib import Path

import click

from swtpm_timing import profiles
from swtpm_timing._support.textfile import read_text
from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.measuring.matching import match
from swtpm_timing.tpm import capabilities, getcap
from swtpm_timing.tpm.device import open_device
from swtpm_timing.tpm.identity import identify
from swtpm_timing.tpm.tpm2 import Tpm2


@click.command("match")
@click.argument("file", required=False, type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "--device",
    is_flag=False,
    flag_value="",
    metavar="[PATH]",
    help="Ask this machine's TPM, or the device or swtpm's socket at PATH.",
)
@json_option
def command(file: Path | None, device: str | None, as_json: bool) -> None:
    """Find the profile of a TPM 2.0, from what `tpm2_getcap properties-fixed` printed.

    It reads FILE, or else standard input. Without a profile of that firmware, it names the nearest.
    """
    if file and device is not None:
        raise InputError("give either a file or --device")
    values = _pasted(file) if device is None else _asked(Path(device) if device else None)
    found = match(values, map(profiles.find, profiles.names()))
    if as_json:
        print_json(asdict(found))
        return
    relation = "is" if found.exact else "is nearest to"
    click.echo(f"{found.chip} {relation} {found.name}")
    if found.differences:
        click.echo()
        print_table(["differs in", "chip", "profile"], map(astuple, found.differences))
    elif not found.exact:
        click.echo("Nothing differs, but the text lacks part of the firmware's version.")


def _pasted(file: Path | None) -> dict[str, int]:
    path = file if file and file != Path("-") else None
    text = read_text(path or sys.stdin.buffer)
    with blamed(path or "standard input"):
        return getcap.properties(text)


def _asked(device: Path | None) -> dict[str, int]:
    with closing(open_device(device)) as connection:
        if (chip := identify(connection)).tpm_version != "2.0":
            raise InputError(f"this is a {chip}, and only a TPM 2.0 can be matched")
        return capabilities.fixed_properties(Tpm2(connection))
