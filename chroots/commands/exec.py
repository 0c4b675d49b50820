from pathlib import Path

import click

from chroots import tree
from chroots.keep_option import keep_option


@click.command()
@click.argument("suite")
@click.argument("script")
@keep_option
def command(suite: str, script: str, keep: Path | None) -> None:
    """Run a bash SCRIPT in a copy of the source, as a sudo user of Debian's SUITE."""
    with tree.clean(suite, keep) as chroot:
        chroot.run(f"cd {tree.CHECKOUT}\n{script}")
