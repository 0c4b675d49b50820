"""The flags and arguments that several commands share."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from swtpm_timing.cli import completion
from swtpm_timing.faults import Fault
from swtpm_timing.options import OPTIONS, Option

_Command = Callable[..., None]


_AnyCommand = TypeVar("_AnyCommand", bound=Callable[..., None])


def option_flags(options: Mapping[str, Option] = OPTIONS) -> Callable[[_Command], _Command]:
    """Add a flag for each option. The command gets those that the user typed, as `given`."""

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def with_given(**arguments: Any) -> None:
            source = click.get_current_context().get_parameter_source
            values = {name: arguments.pop(name) for name in options}
            given = {k: v for k, v in values.items() if source(k) != ParameterSource.DEFAULT}
            command(given=given, **arguments)

        decorated: _Command = with_given
        for one in reversed(list(options.values())):
            flag = one.name.replace("_", "-")
            decorated = click.option(
                f"--{flag}/--no-{flag}" if one.kind is bool else f"--{flag}",
                type=click.Choice(one.choices) if one.choices else one.kind,
                default=one.default,
                show_default=one.kind is not bool,
                help=one.help,
            )(decorated)
        return decorated

    return decorate


def profile_flag(metavar: str, help: str, **more: Any) -> Callable[[_Command], _Command]:
    return click.option(
        "--profile", metavar=metavar, help=help, shell_complete=completion.profiles, **more
    )


profiles_flag = click.option(
    "--profile",
    "names",
    multiple=True,
    metavar="NAME|FILE",
    help="May be repeated.",
    shell_complete=completion.profiles,
)


def extension_flag(metavar: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--extension",
        "extensions",
        multiple=True,
        metavar=metavar,
        help="Add the commands of an extension.",
        shell_complete=completion.extensions,
    )


fault_flag = click.option(
    "--fault",
    "faults",
    type=Fault.from_spec,
    multiple=True,
    metavar="SPEC",
    help="COMMAND, then ,stall_ms=N or ,answer=retry or ,answer=0x101 or ,extend_pcr=N;"
    " add ,nth=N or ,probability=P or ,for_ms=T or ,until=reset.",
)

traces_argument = click.argument(
    "files", metavar="TRACE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)


def profile_output(command: _AnyCommand) -> _AnyCommand:
    """Give a command the parameters `output` and `force`."""
    output = click.option(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        type=click.Path(path_type=Path),
        help="Where to write the profile, such as my-chip.toml.",
    )
    force = click.option("--force", is_flag=True, help="Replace FILE if it exists.")
    return output(force(command))
