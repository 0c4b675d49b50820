from pathlib import Path

import click

keep_option = click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the chroot in this folder, and use the one that is there.",
)
