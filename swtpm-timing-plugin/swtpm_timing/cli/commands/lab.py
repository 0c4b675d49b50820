from pathlib import Path

import click

from swtpm_timing.cli.output import progress
from swtpm_timing.errors import Error
from swtpm_timing.virt.lab import DEFAULT_DIRECTORY, Lab

directory_option = click.option(
    "--directory",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    default=DEFAULT_DIRECTORY,
    envvar="SWTPM_TIMING_LAB",
    show_default=True,
    show_envvar=True,
    help="The lab's folder. Each folder is a lab of its own.",
)


@click.group()
def command() -> None:
    """A private libvirt that leaves the host's alone."""


@command.command()
@directory_option
def up(directory: Path) -> None:
    """Start the lab, and print its URI."""
    lab = Lab(directory)
    lab.up()
    progress("The lab is up. Give this URI to virsh -c, or set LIBVIRT_DEFAULT_URI to it:")
    click.echo(lab.uri)


@command.command()
@directory_option
def down(directory: Path) -> None:
    """Stop the lab and its VMs. Their definitions and TPM state stay in its folder."""
    Lab(directory).down()
    progress("The lab is down.")


@command.command()
@directory_option
def uri(directory: Path) -> None:
    """Print the running lab's URI."""
    lab = Lab(directory)
    if not lab.running:
        raise Error(f"no lab runs in {lab.directory}: start it with `swtpm-timing lab up`")
    click.echo(lab.uri)
