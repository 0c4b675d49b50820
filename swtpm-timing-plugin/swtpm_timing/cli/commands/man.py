from importlib.metadata import version

import click

from swtpm_timing.cli import man_page


@click.command()
@click.pass_context
def command(ctx: click.Context) -> None:
    """Print the manual page, in roff.

    To read it: swtpm-timing man | man -l -
    """
    click.echo(man_page.render(ctx.find_root().command, version("swtpm-timing")), nl=False)
