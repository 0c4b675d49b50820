import click

from swtpm_timing import cli
from tools.chroots.commands import debian_12, exec, sid


@click.group(commands=[debian_12.command, sid.command, exec.command])
def program() -> None:
    """Run checks in a clean Debian chroot, made from the host's apt mirror."""


cli.main(program, "./run chroot")
