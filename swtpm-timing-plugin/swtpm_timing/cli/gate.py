"""What the commands that can fail a CI job have in common."""

from collections.abc import Sequence
from pathlib import Path

import click

from swtpm_timing._support.messages import printable
from swtpm_timing.errors import Error
from swtpm_timing.studies import checks
from swtpm_timing.studies.checks import Check

_MAX_SHOWN = 10

junit_option = click.option(
    "--junit",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write each check to this file, as JUnit XML.",
)


def conclude(name: str, verdicts: Sequence[Check], junit: Path | None) -> None:
    """Write the JUnit file, and then end with status 1 if a check failed."""
    if junit:
        checks.write_junit(junit, name, verdicts)
    if failed := checks.failed(verdicts):
        lines = [f"{len(failed)} of {len(verdicts)} checks failed"]
        for check in failed[:_MAX_SHOWN]:
            line = f"  {check.subject}: {check.name}: {check.detail}".partition("\n")[0]
            lines.append(printable(line))
        raise Error("\n".join(lines))
