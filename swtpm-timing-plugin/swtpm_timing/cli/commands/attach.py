from dataclasses import replace
from typing import Any

import click

from swtpm_timing.cli import completion
from swtpm_timing.cli.connect_option import connect_option
from swtpm_timing.cli.option_flags import extension_flag, fault_flag, option_flags, profile_flag
from swtpm_timing.cli.output import warn
from swtpm_timing.errors import InputError
from swtpm_timing.faults import Fault
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.virt import attachment
from swtpm_timing.virt.connection import connect, definition, find_domain
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.live import change


@click.command()
@connect_option
@click.argument("vm", shell_complete=completion.vms)
@profile_flag("NAME", "The chip to emulate; see `profiles list`.")
@option_flags()
@fault_flag
@extension_flag("NAME")
@click.option("--trace", is_flag=True, help="Record each command; `status` shows where.")
@click.option("--live", is_flag=True, help="Change a timed, running VM from its next command on.")
@click.option("--config", is_flag=True, help="With --live: change its next start too.")
def command(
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
    A running VM keeps its --persona, --bus-ms and --trace-mib.
    """

    def amend(before: Settings | None) -> Settings:
        if profile:
            before = Settings(profile).with_options(before.other_options if before else {})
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
        if not live:
            settings = amend(None if profile else metadata.parse(definition(domain)))
        else:
            if config:
                attachment.require_persistent(domain)
            settings = change(domain, amend)
            click.echo(f"{domain.name()} runs with {settings.profile} from its next command on.")
        if config or not live:
            attachment.attach(domain, settings)
            when = "after its next start too" if live else attachment.takes_effect(domain)
            click.echo(f"{domain.name()} runs with {settings.profile} {when}.")
        if attachment.hook_is_missing(domain):
            warn("nothing on this host acts on that yet: run `swtpm-timing libvirt install`")
