"""The flags of the commands that write a profile."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., None])


def profile_output(command: _Command) -> _Command:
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
