"""The command line. A command's module is imported only when that command runs."""

import os
import pkgutil
import signal
import sys
import warnings
from types import FrameType

import click
from click.shell_completion import CompletionItem

from swtpm_timing.cli.output import say, warn
from swtpm_timing.errors import Error

# By task: each command's name, its place in this package, and its line in --help.
TASKS = {
    "Programs": {
        "exec": (
            "exec:exec_command",
            "Run a program with a timed TPM, and see where the time went.",
        ),
        "record": ("record:record_command", "Trace a program on this machine's real TPM."),
        "run": ("run:run_command", "Run one swtpm with a chip's timing."),
    },
    "VMs": {
        "demo": ("demo:demo_command", "Run sealed storage in VMs, on a stock TPM and a timed one."),
        "libvirt": ("host:libvirt_group", "Set up this host's libvirt for timed TPMs."),
        "attach": ("vms:attach_command", "Give a VM's TPM the timing of a chip."),
        "detach": ("vms:detach_command", "Return a VM's TPM to stock speed."),
        "status": (
            "vms:status_command",
            "Show which chip each VM asks for, and which it runs with.",
        ),
        "top": ("vms:top_command", "Show the TPM commands of running VMs as they happen."),
        "doctor": ("host:doctor_command", "Find out why a VM does not get its profile."),
    },
    "Analysis": {
        "trace": ("trace:trace_group", "Sum up, reprice, check, import or export a trace."),
        "study": ("study:study_group", "Run software on many chips, report on it, and gate CI."),
        "scenario": ("scenario:scenario_group", "Run one whole application in VMs."),
    },
    "Chips": {
        "profiles": ("profiles:profiles_group", "List, show, compare, match and import chips."),
        "calibrate": ("calibrate:calibrate_command", "Measure a real TPM, and write its profile."),
        "reproduce": ("reproduce:reproduce_group", "Compare our figures with a paper's."),
    },
    "Plumbing": {
        "lab": ("host:lab_group", "Start or stop a private libvirtd."),
        "image": ("scenario:image_group", "Build the guests' disk images."),
        "data-dir": ("plumbing:data_dir_command", "Print the folder of the shipped data."),
        "completion": ("plumbing:completion_command", "Print the completion script for a shell."),
        "man": ("plumbing:man_command", "Print the manual page."),
    },
}
_COMMANDS = {name: entry for commands in TASKS.values() for name, entry in commands.items()}


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"{__name__}.{_COMMANDS[cmd_name][0]}")
        for child in command.commands.values() if isinstance(command, click.Group) else ():
            child.short_help = child.get_short_help_str(limit=200)  # or click would cut it short
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for task, commands in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(k.ljust(width), line) for k, (_, line) in commands.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in self.list_commands(ctx) if name.startswith(incomplete)]
        commands = [CompletionItem(name, help=_COMMANDS[name][1]) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="swtpm-timing")
def program() -> None:
    """Make a virtual TPM take as long as a named real chip."""


def _unwind(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def main(group: click.Group = program, name: str = "swtpm-timing") -> None:
    """Run a command line, and turn each failure into one message and an exit status."""
    # Leave as Ctrl-C does, through every `finally`, so that no VM or swtpm stays behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _unwind)
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    try:
        group(prog_name=name)
    except Error as error:
        say(f"swtpm-timing: {error}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        click.echo(f"swtpm-timing: {place}{error.strerror or error}", err=True)
        sys.exit(Error.exit_status)
