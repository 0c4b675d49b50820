"""swtpm-timing data-dir"""

import click

from swtpm_timing._support import paths


@click.command()
def command() -> None:
    """Print the folder of the shipped Ansible roles, scenarios and profiles."""
    click.echo(paths.DATA)
