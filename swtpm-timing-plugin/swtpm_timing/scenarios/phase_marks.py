"""The program `tpm-phase`, with which an application marks its phases."""

import shutil
from pathlib import Path

PROGRAM = Path(__file__).with_name("tpm-phase")


def install(folder: Path) -> None:
    """Put it into a folder of programs on this host."""
    Path(shutil.copyfile(PROGRAM, folder / PROGRAM.name)).chmod(0o755)
