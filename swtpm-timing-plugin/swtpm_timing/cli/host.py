"""`libvirt`, `doctor` and `lab`: the commands that set up a libvirt for timed TPMs."""

from dataclasses import asdict
from pathlib import Path

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress, say
from swtpm_timing.cli.vms import connect_option
from swtpm_timing.errors import Error
from swtpm_timing.virt import layout
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.host import doctor
from swtpm_timing.virt.host import install as host
from swtpm_timing.virt.lab import DEFAULT_DIRECTORY, Lab


@click.group("libvirt")
def libvirt_group() -> None:
    """Set up the host's own libvirt for timed TPMs."""


@libvirt_group.command()
def install() -> None:
    """Install the hook, wrapper and plugin, and prove that libvirtd uses them.

    Running VMs are not disturbed. If anything fails, the host is put back as it was.
    """
    outcome = "Installed" if host.install(progress) else "Already installed"
    say(f"{outcome}: the running libvirtd uses the hook and the wrapper.")


@libvirt_group.command()
def refresh() -> None:
    """Update the hook, wrapper and plugin after an upgrade.

    Tries a change with test VMs, and undoes it if they fail. Restarts nothing: a running VM keeps
    the plugin that it started with.
    """
    outcome = "Updated" if host.refresh() else "Already up to date"
    say(f"{outcome}: libvirt's hook, wrapper and plugin for timed TPMs.")


@libvirt_group.command()
@click.option("--force", is_flag=True, help="Even if VMs still ask for a profile.")
@click.option("--keep-hook", is_flag=True, help="Leave the hook, which then refuses such VMs.")
def uninstall(force: bool, keep_hook: bool) -> None:
    """Remove what `install` put on the host."""
    removed = host.uninstall(force=force, keep_hook=keep_hook)
    say("Uninstalled." if removed else "Nothing was installed.")
    if keep_hook and layout.HOOK.exists():
        say(f"{layout.HOOK} remains: VMs that ask for a profile will not start.")
    if layout.TRACES.exists():
        say(f"Traces remain in {layout.TRACES}.")


@click.command("doctor")
@connect_option
@json_option
def doctor_command(uri: str | None, as_json: bool) -> None:
    """Check that a VM which asks for a profile gets it, and name the fix if it does not.

    Starts small paused VMs for a moment, and changes nothing else.
    """
    with connect(uri) as connection:
        findings = list(doctor.examine(connection))
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        print_table(["checked", "result"], [[f.subject, f.problem or "ok"] for f in findings])
    if failed := [finding.subject for finding in findings if finding.problem]:
        raise Error(f"something is wrong with: {', '.join(failed)}")


directory_option = click.option(
    "--directory",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    default=DEFAULT_DIRECTORY,
    envvar="SWTPM_TIMING_LAB",
    show_default=True,
    show_envvar=True,
    help="The lab's folder. Each folder is a lab of its own.",
)


@click.group("lab")
def lab_group() -> None:
    """A private libvirt that leaves the host's alone."""


@lab_group.command()
@directory_option
def up(directory: Path) -> None:
    """Start the lab, and print its URI."""
    lab = Lab(directory)
    lab.up()
    progress("The lab is up. Give this URI to virsh -c, or set LIBVIRT_DEFAULT_URI to it:")
    click.echo(lab.uri)


@lab_group.command()
@directory_option
def down(directory: Path) -> None:
    """Stop the lab and its VMs. Their definitions and TPM state stay in its folder."""
    Lab(directory).down()
    progress("The lab is down.")


@lab_group.command()
@directory_option
def uri(directory: Path) -> None:
    """Print the running lab's URI."""
    lab = Lab(directory)
    if not lab.running:
        raise Error(f"no lab runs in {lab.directory}: start it with `swtpm-timing lab up`")
    click.echo(lab.uri)
