import dataclasses

import click

from swtpm_timing.cli import completion
from swtpm_timing.cli.connect_option import connect_option
from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.errors import Error
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.virt import status
from swtpm_timing.virt.connection import connect, find_domain
from swtpm_timing.virt.domain import metadata

_HEADERS = ("VM", "state", "next start", "live profile", "commands", "charged ms", "late", "trace")


@click.command()
@connect_option
@click.argument("vm", required=False, shell_complete=completion.vms)
@json_option
def command(uri: str | None, vm: str | None, as_json: bool) -> None:
    """Show what a VM, or every VM, asks for and what is live.

    Exits with 1 if a VM would be refused at its next start, runs without its profile, or has lost
    its trace or a process that it needs.
    """
    with connect(uri) as connection:
        domains = connection.listAllDomains() if vm is None else [find_domain(connection, vm)]
        found = sorted(map(status.of, domains), key=lambda one: one.name)
    if as_json:
        print_json([_as_json(one) for one in found])
    else:
        print_table(_HEADERS, map(_as_row, found))
    if problems := [f"{one.name}: {one.problem}" for one in found if one.problem]:
        raise Error("\n".join(problems))


def _as_json(one: status.Status) -> dict[str, object]:
    return {**dataclasses.asdict(one), "live": one.live, "trace": one.trace and str(one.trace)}


def _as_row(one: status.Status) -> list[object]:
    asked = running = None
    if configured := one.configured:
        asked = _words(configured)
    if live := one.counters:
        faults = tuple(map(Fault.from_spec, live.faults))
        running = _words(
            Settings(
                live.profile, Options(**live.options), faults=faults, persona=bool(live.persona)
            )
        )
        running += " (changes at its next command)" if one.pending else ""
    totals = [live.commands, live.charged_ms, live.late] if live else [None] * 3
    return [one.name, "running" if one.running else "shut off", asked, running, *totals, one.trace]


def _words(settings: Settings) -> str:
    attributes = metadata.element(settings).attrib
    words = [attributes.pop("profile"), *map("=".join, attributes.items())]
    return " ".join([*words, *(f"fault={fault}" for fault in settings.faults)])
