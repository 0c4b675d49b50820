import click

from swtpm_timing import profiles
from swtpm_timing.cli.output import json_option, print_json, print_table, warn
from swtpm_timing.errors import InputError
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import Persona


@click.command("list")
@click.option(
    "--has",
    multiple=True,
    metavar="NAME",
    help="Only chips that are known to have this, as in TPM2_CreateLoaded, sha384, p384 or aes256.",
)
@click.option("--lacks", multiple=True, metavar="NAME", help="Only chips known to lack this.")
@json_option
def command(has: tuple[str, ...], lacks: tuple[str, ...], as_json: bool) -> None:
    """List the chips that can be named: the administrator's, and those shipped."""
    wanted = [(abilities.find(text), True) for text in has]
    wanted += [(abilities.find(text), False) for text in lacks]
    found = []
    for name in profiles.names():
        try:
            persona = (wanted and profiles.find(name).persona) or Persona()
            if all(persona.has(*ability) is answer for ability, answer in wanted):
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
