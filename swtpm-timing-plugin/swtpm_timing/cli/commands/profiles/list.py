import click

from swtpm_timing import profiles
from swtpm_timing.cli.output import json_option, print_json, print_table, warn
from swtpm_timing.errors import InputError


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the chips that can be named: the administrator's, and those shipped."""
    found = []
    for name in profiles.names():
        try:
            found.append(profiles.labels(name))
        except InputError as error:
            warn(str(error))
    if as_json:
        print_json(found)
        return
    print_table(
        ["name", "TPM", "vendor", "model", "firmware"],
        [
            (p["name"], p["tpm_version"] or "either", p["vendor"], p["model"], p["firmware"])
            for p in found
        ],
    )
