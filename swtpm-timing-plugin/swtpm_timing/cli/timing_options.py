"""The flags that spell `Options`, for every command that starts or prices a timed TPM."""

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource

from swtpm_timing.faults import Fault
from swtpm_timing.options import MODES, VARIANCES, Options

_FLAGS = {
    "seed": (int, "Seed of the sampled times."),
    "scale": (float, "Multiply every charge by this."),
    "mode": (click.Choice(MODES), "Wait (delay), or only price and trace (account)."),
    "variance": (click.Choice(VARIANCES), "Draw each time, or take its mean or its worst."),
}


def timing_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --seed, --scale, --mode and --variance, and pass them on as `options`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        options = Options(**{name: arguments.pop(name) for name in _FLAGS})
        command(options=options, **arguments)

    decorated: Callable[..., None] = with_options
    for name, (kind, text) in reversed(_FLAGS.items()):
        default = getattr(Options, name)
        flag = click.option(f"--{name}", type=kind, default=default, show_default=True, help=text)
        decorated = flag(decorated)
    return decorated


def given_options(options: Options) -> dict[str, Any]:
    """Return those of the options that the user typed."""
    source = click.get_current_context().get_parameter_source
    return {k: v for k, v in asdict(options).items() if source(k) != ParameterSource.DEFAULT}


fault_option = click.option(
    "--fault",
    "faults",
    type=Fault.from_spec,
    multiple=True,
    metavar="SPEC",
    help="COMMAND,stall_ms=N or COMMAND,answer=retry; add ,nth=N or ,probability=P.",
)
