import click

from swtpm_timing.cli.output import progress, warn
from swtpm_timing.virt import host, layout


@click.group()
def command() -> None:
    """Set up the host's own libvirt for timed TPMs."""


@command.command()
def install() -> None:
    """Install the hook, wrapper and plugin, and prove that libvirtd uses them.

    Restarts libvirtd if that is needed and no VM runs.
    """
    if path := host.writable_by_others():
        warn(
            f"libvirt will run this copy of swtpm-timing as root, and {path} is not root's alone: "
            "on a shared host, install from a virtual environment that root owns"
        )
    outcome = "Installed" if host.install(progress) else "Already installed"
    click.echo(f"{outcome}: the running libvirtd uses the hook and the wrapper.")


@command.command()
@click.option("--force", is_flag=True, help="Even if VMs still ask for a profile.")
def uninstall(force: bool) -> None:
    """Remove what `install` put on the host."""
    click.echo("Uninstalled." if host.uninstall(force=force) else "Nothing was installed.")
    if layout.TRACES.exists():
        click.echo(f"Traces remain in {layout.TRACES}.")
