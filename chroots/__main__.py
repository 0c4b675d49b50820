import click

from chroots import commands
from swtpm_timing import cli
from swtpm_timing.cli.groups import PackageGroup


@click.group(cls=PackageGroup, package=commands.__name__)
def program() -> None:
    """Run checks in a clean Debian chroot, made from the host's apt mirror."""


cli.run(program, "./run chroot")
