import shutil
import tempfile
import time
from pathlib import Path

import click

from swtpm_timing.cli.output import print_table, progress, warn
from swtpm_timing.errors import Error
from tools.chroots import installs
from tools.chroots.tree import keep_option

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("debian-12")
@click.argument("names", nargs=-1, type=click.Choice(list(installs.CHECKS)))
@click.option("--package", "packages", multiple=True, type=_FILE, help="Use this .deb or wheel.")
@click.option(
    "--images",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep guest images here. By default the first check builds them anew.",
)
@keep_option
def command(
    names: tuple[str, ...], packages: tuple[Path, ...], images: Path | None, keep: Path | None
) -> None:
    """Try each way to install, and the README's commands, each in a clean Debian 12.

    deb, wheel, git and meson follow docs/install.md. split runs the .deb under virtqemud. demo,
    quick and test are `./run demo`, `./run test --quick` and `./run test`.
    By default, all but quick.
    """
    rows = []
    with tempfile.TemporaryDirectory(prefix="swtpm-timing-trial-", dir="/var/tmp") as scratch:
        trial = installs.Trial(Path(scratch), (images or Path(scratch, "images")).absolute(), keep)
        for package in packages:
            shutil.copy(package, trial.built)
        for name in names or [name for name in installs.CHECKS if name != "quick"]:
            progress(f"Checking {name}")
            start, result = time.monotonic(), "ok"
            try:
                installs.CHECKS[name](trial)
            except Error as error:
                warn(str(error))
                result = "FAILED"
            rows.append((name, result, time.monotonic() - start))
    print_table(("check", "result", "seconds"), rows, decimals=0)
    if failed := [name for name, result, _ in rows if result != "ok"]:
        raise Error(f"failed: {', '.join(failed)}")
