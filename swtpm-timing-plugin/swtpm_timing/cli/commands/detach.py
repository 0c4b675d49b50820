import click

from swtpm_timing.cli import completion
from swtpm_timing.cli.connect_option import connect_option
from swtpm_timing.cli.output import warn
from swtpm_timing.virt import attachment
from swtpm_timing.virt.connection import connect, find_domain


@click.command()
@connect_option
@click.argument("vm", shell_complete=completion.vms)
def command(uri: str | None, vm: str) -> None:
    """Return a VM's TPM to stock speed, from its next start."""
    with connect(uri) as connection:
        domain = find_domain(connection, vm)
        if attachment.may_hold_extension_state(domain):
            warn(
                "stock swtpm does not open a TPM 1.2 that holds extensions' state, and discards it"
                " on a TPM 2.0. If the VM does not start, start it once after `swtpm-timing attach"
                " --profile instant --extension erase`"
            )
        if attachment.detach(domain):
            click.echo(f"{domain.name()} runs with no profile {attachment.takes_effect(domain)}.")
        else:
            click.echo(f"{domain.name()} has no profile to detach.")
