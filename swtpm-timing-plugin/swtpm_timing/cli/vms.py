"""`attach`, `detach`, `status` and `top`: the commands for VMs of your own."""

import contextlib
import dataclasses
import json
import time
from dataclasses import replace
from datetime import datetime
from typing import Any

import click
import libvirt
import msgspec

from swtpm_timing._support.messages import printable
from swtpm_timing.cli import completion
from swtpm_timing.cli.option_flags import extension_flag, fault_flag, option_flags, profile_flag
from swtpm_timing.cli.output import json_option, print_json, print_table, say, warn
from swtpm_timing.errors import Error, InputError
from swtpm_timing.faults import Fault
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import PRICING_OPTIONS, Options
from swtpm_timing.virt import attachment, metadata, status
from swtpm_timing.virt.attachment import change
from swtpm_timing.virt.connection import connect, definition, find_domain
from swtpm_timing.virt.status import SeenCommand, Watcher

connect_option = click.option(
    "-c",
    "--connect",
    "uri",
    metavar="URI",
    envvar="VIRSH_DEFAULT_CONNECT_URI",
    help="The libvirt to use. By default virsh's, which LIBVIRT_DEFAULT_URI sets.",
)


@click.command("attach")
@connect_option
@click.argument("vm", shell_complete=completion.vms)
@profile_flag("NAME", "The chip to emulate; see `profiles list`.")
@option_flags()
@fault_flag
@extension_flag("NAME")
@click.option("--trace", is_flag=True, help="Record each command; `status` shows where.")
@click.option("--live", is_flag=True, help="Change a timed, running VM from its next command on.")
@click.option("--config", is_flag=True, help="With --live: make the same change to its next start.")
def attach_command(
    uri: str | None,
    vm: str,
    profile: str | None,
    given: dict[str, Any],
    faults: tuple[Fault, ...],
    extensions: tuple[str, ...],
    trace: bool,
    live: bool,
    config: bool,
) -> None:
    """Give a VM's TPM the timing of a chip, from its next start or at once.

    With --profile, what you leave out returns to its default. Without it, that stays as it is.
    A VM always keeps --no-persona, and the extensions whose state its TPM may hold. With --live
    it also keeps its --persona, --bus-ms, --trace-mib, trace and extensions.
    """

    def amend(before: Settings | None) -> Settings:
        if profile and before and live:
            options = replace(before.options, **Options().pricing)
            before = replace(before, profile=profile, options=options, faults=())
        elif profile:
            before = attachment.kept_from(domain, profile)
        if not before:
            raise InputError(f"{domain.name()} has no profile yet: name one with --profile")
        return replace(
            before.with_options(given),
            trace=trace or before.trace,
            faults=faults or before.faults,
            extensions=extensions or before.extensions,
        )

    with connect(uri) as connection:
        domain = find_domain(connection, vm)
        pending = None
        if config or not live:
            # A plain `attach --profile` also replaces an element that has mistakes.
            pending = amend(None if profile and not live else metadata.parse(definition(domain)))
            attachment.check(domain, pending)
        if live:
            running = change(domain, amend)
            say(f"{domain.name()} runs with {running.profile} from its next command on.")
        if pending:
            attachment.attach(domain, pending)
            when = attachment.takes_effect(domain)
            say(f"{domain.name()} runs with {pending.profile} {when}.")
            if profile and pending.options.persona is False and "persona" not in given:
                say("Its persona stays off, as before. --persona turns it on.")
            if profile and pending.extensions and not extensions:
                say(f"It keeps its extensions: {', '.join(pending.extensions)}.")
        if attachment.hook_is_missing(domain):
            warn("nothing on this host acts on that yet: run `swtpm-timing libvirt install`")


@click.command("detach")
@connect_option
@click.argument("vm", shell_complete=completion.vms)
@click.option("--force", is_flag=True, help="Even if that destroys an extension's state.")
def detach_command(uri: str | None, vm: str, force: bool) -> None:
    """Return a VM's TPM to stock speed, from its next start."""
    with connect(uri) as connection:
        domain = find_domain(connection, vm)
        if attachment.detach(domain, force=force):
            say(f"{domain.name()} runs with no profile {attachment.takes_effect(domain)}.")
        else:
            say(f"{domain.name()} has no profile to detach.")


_HEADERS = ("VM", "state", "next start", "live profile", "commands", "charged ms", "late")


@click.command("status")
@connect_option
@click.argument("vm", required=False, shell_complete=completion.vms)
@json_option
def status_command(uri: str | None, vm: str | None, as_json: bool) -> None:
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
        for one in (one for one in found if one.trace):
            click.echo(f"\nThe trace of {printable(one.name)}:\n{one.trace}")
    if problems := [f"{one.name}: {one.problem}" for one in found if one.problem]:
        raise Error("\n".join(problems))


def _as_json(one: status.Status) -> dict[str, object]:
    fields = dataclasses.asdict(one)
    if configured := fields["configured"]:  # It has these options at its top, too.
        configured |= {k: v for k, v in configured["options"].items() if k not in PRICING_OPTIONS}
        del configured["start"], configured["has_timeouts"]
        configured["persona"] = bool(configured["persona"])
    return {**fields, "live": one.live, "trace": one.trace and str(one.trace)}


def _as_row(one: status.Status) -> list[object]:
    asked = running = None
    if configured := one.configured:
        asked = _words(configured)
    if live := one.counters:
        faults = tuple(map(Fault.from_spec, live.faults))
        running = _words(
            Settings(
                live.profile,
                Options(**live.options, persona=True if live.persona else None),
                faults=faults,
            )
        )
        running += " (changes at its next command)" if one.pending else ""
    totals = [live.commands, live.charged_ms, live.late] if live else [None] * 3
    return [one.name, "running" if one.running else "shut off", asked, running, *totals]


def _words(settings: Settings) -> str:
    attributes = metadata.element(settings).attrib
    words = [attributes.pop("profile"), *map("=".join, attributes.items())]
    words = [word for word in words if word != "persona=yes"]  # the default
    return " ".join([*words, *(f"fault={fault}" for fault in settings.faults)])


_PERIOD_S = 0.1
_LINE = "{:12}  {:36}  {:>6}  {:>10}  {}"


@click.command("top")
@connect_option
@click.argument("vm", required=False, shell_complete=completion.vms)
@click.option("--once", is_flag=True, help="Show the latest commands, and exit.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each command.")
def top_command(uri: str | None, vm: str | None, once: bool, as_json: bool) -> None:
    """Show the TPM commands of a VM, or of every timed VM, as they end. Needs no trace."""
    with connect(uri) as connection, contextlib.suppress(KeyboardInterrupt):
        chosen = [] if vm is None else [find_domain(connection, vm)]
        if chosen and not status.of(chosen[0]).live:
            raise Error(f"{vm} is not running with a profile; `swtpm-timing status` says more")
        if not as_json:
            click.echo(_LINE.format("time", "command", "rc", "charged ms", "basis"))
        watcher, heading = Watcher(), vm
        while True:
            domains = chosen or connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
            for seen in watcher.look(domains):
                if not as_json and heading != (heading := seen.vm):
                    click.echo(f"{printable(seen.vm)}:")
                click.echo(_seen_as_json(seen) if as_json else _as_line(seen))
            if once:
                return
            time.sleep(_PERIOD_S)


def _seen_as_json(seen: SeenCommand) -> str:
    fields = msgspec.to_builtins(seen.record)
    return json.dumps({"vm": seen.vm, "missed": seen.missed, **fields})


def _as_line(seen: SeenCommand) -> str:
    record = seen.record
    notes = [
        record.fault and f"fault: {record.fault}",
        record.late and f"late: delivered after {record.delivered_ms:.1f} ms",
        record.interrupted and f"interrupted: {record.interrupted}",
        seen.missed and f"after {seen.missed} not shown",
    ]
    line = _LINE.format(
        datetime.fromtimestamp(record.time).time().isoformat("milliseconds"),
        f"{record.command} {record.variant}",
        f"{record.rc:#x}",
        f"{record.charged_ms:.1f}",
        record.basis,
    )
    return "\n".join([line, *(f"{'':16}{note}" for note in notes if note)])
