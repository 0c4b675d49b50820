"""The command line. Each module of `cli.commands` is one command."""

import os
import signal
import sys
import warnings
from types import FrameType

import click

from swtpm_timing.cli import commands
from swtpm_timing.cli.groups import PackageGroup
from swtpm_timing.cli.output import warn
from swtpm_timing.errors import Error


@click.group(
    cls=PackageGroup,
    package=commands.__name__,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="swtpm-timing")
def program() -> None:
    """Make a virtual TPM take as long as a named real chip."""


def _unwind(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def main() -> None:
    run(program, "swtpm-timing")


def run(group: click.Group, name: str) -> None:
    """Run a command line, and turn each failure into one message and an exit status."""
    # Leave as Ctrl-C does, through every `finally`, so that no VM or swtpm stays behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _unwind)
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    try:
        group(prog_name=name)
    except Error as error:
        click.echo(f"swtpm-timing: {error}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        click.echo(f"swtpm-timing: {place}{error.strerror or error}", err=True)
        sys.exit(Error.exit_status)
