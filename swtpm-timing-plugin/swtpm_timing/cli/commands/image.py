"""swtpm-timing image build"""

import click

from swtpm_timing._support import requirements
from swtpm_timing.cli import completion, output
from swtpm_timing.guests import images
from swtpm_timing.scenarios import definition


@click.group()
def command() -> None:
    """Build the guests' disk images."""


@command.command()
@click.argument("scenario", required=False, shell_complete=completion.scenarios)
def build(scenario: str | None) -> None:
    """Build the Debian guest, or SCENARIO's layer over it, and print its folder.

    Needs root. An image is built again only when its recipe has changed. SWTPM_TIMING_CACHE
    moves the cache, and SWTPM_TIMING_MIRROR names another Debian mirror than the host's.
    """
    layer = definition.find(scenario).layer() if scenario else None
    requirements.require(requirements.GUESTS)
    click.echo(images.build(layer, output.progress).folder)
