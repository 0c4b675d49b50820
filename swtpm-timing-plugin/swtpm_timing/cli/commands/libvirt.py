import click

from swtpm_timing.cli.output import progress, warn
from swtpm_timing.virt import layout
from swtpm_timing.virt.host import install as host


@click.group()
def command() -> None:
    """Set up the host's own libvirt for timed TPMs."""


@command.command()
def install() -> None:
    """Install the hook, wrapper and plugin, and prove that libvirtd uses them.

    Running VMs are not disturbed. If anything fails, the host is put back as it was.
    """
    if path := host.writable_by_others():
        warn(
            f"libvirt will run this copy of swtpm-timing as root, and {path} is not root's alone: "
            "on a shared host, install from a virtual environment that root owns"
        )
    outcome = "Installed" if host.install(progress) else "Already installed"
    click.echo(f"{outcome}: the running libvirtd uses the hook and the wrapper.")


@command.command()
def refresh() -> None:
    """Update the hook, wrapper and plugin after an upgrade.

    Tries a change with test VMs, and undoes it if they fail. Restarts nothing: a running VM keeps
    the plugin that it started with.
    """
    outcome = "Updated" if host.refresh() else "Already up to date"
    click.echo(f"{outcome}: libvirt's hook, wrapper and plugin for timed TPMs.")


@command.command()
@click.option("--force", is_flag=True, help="Even if VMs still ask for a profile.")
@click.option("--keep-hook", is_flag=True, help="Leave the hook, which then refuses such VMs.")
def uninstall(force: bool, keep_hook: bool) -> None:
    """Remove what `install` put on the host."""
    removed = host.uninstall(force=force, keep_hook=keep_hook)
    click.echo("Uninstalled." if removed else "Nothing was installed.")
    if keep_hook and layout.HOOK.exists():
        click.echo(f"{layout.HOOK} remains: VMs that ask for a profile will not start.")
    if layout.TRACES.exists():
        click.echo(f"Traces remain in {layout.TRACES}.")
