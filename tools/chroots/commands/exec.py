from pathlib import Path

import click

from tools.chroots import tree
from tools.chroots.tree import keep_option


@click.command("exec")
@click.argument("suite")
@click.argument("script")
@keep_option
def command(suite: str, script: str, keep: Path | None) -> None:
    """Run a bash SCRIPT in a copy of the source, as a sudo user of Debian's SUITE."""
    with tree.clean(suite, keep) as chroot:
        chroot.run(f"cd {tree.CHECKOUT}\n{script}")
