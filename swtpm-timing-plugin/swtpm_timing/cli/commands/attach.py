import click

from swtpm_timing.cli.connect_option import connect_option
from swtpm_timing.cli.output import warn
from swtpm_timing.cli.timing_options import timing_options
from swtpm_timing.options import Options
from swtpm_timing.virt import attachment
from swtpm_timing.virt.connection import connect, find_domain
from swtpm_timing.virt.metadata import Settings


@click.command()
@connect_option
@click.argument("vm")
@click.option("--profile", required=True, metavar="NAME", help="The chip; see `profiles list`.")
@timing_options
@click.option("--trace", is_flag=True, help="Record each command; `status` shows where.")
def command(uri: str | None, vm: str, profile: str, options: Options, trace: bool) -> None:
    """Give a VM's TPM the timing of a chip, from its next start."""
    with connect(uri) as connection:
        domain = find_domain(connection, vm)
        attachment.attach(domain, Settings(profile, options, trace))
        click.echo(f"{domain.name()} runs with {profile} {attachment.takes_effect(domain)}.")
        if attachment.hook_is_missing(domain):
            warn("nothing on this host acts on that yet: run `swtpm-timing libvirt install`")
