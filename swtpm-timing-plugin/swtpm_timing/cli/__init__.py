"""The command line. Each module of `cli.commands` is one command, imported only when it is used."""

import importlib
import os
import pkgutil
import signal
import sys
from types import FrameType, ModuleType
from typing import Any

import click

from swtpm_timing.cli import commands
from swtpm_timing.errors import Error


class PackageGroup(click.Group):
    """A group whose subcommands are a package's modules, each with a `command` of its own."""

    def __init__(self, *args: Any, package: ModuleType, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(self.package.__path__)
        return sorted(module.name.replace("_", "-") for module in modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{self.package.__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command


@click.group(
    cls=PackageGroup, package=commands, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="swtpm-timing")
def program() -> None:
    """Make a virtual TPM take as long as a named real chip."""


def _unwind(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def main() -> None:
    # Leave as Ctrl-C does, through every `finally`, so that no VM or swtpm stays behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _unwind)
    try:
        program(prog_name="swtpm-timing")
    except Error as error:
        click.echo(f"swtpm-timing: {error}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        click.echo(f"swtpm-timing: {place}{error.strerror or error}", err=True)
        sys.exit(Error.exit_status)
