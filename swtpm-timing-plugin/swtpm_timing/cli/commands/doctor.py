from dataclasses import asdict

import click

from swtpm_timing.cli.connect_option import connect_option
from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.errors import Error
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.host import doctor


@click.command()
@connect_option
@json_option
def command(uri: str | None, as_json: bool) -> None:
    """Check that a VM which asks for a profile gets it, and name the fix if it does not.

    Starts small paused VMs for a moment, and changes nothing else.
    """
    with connect(uri) as connection:
        findings = list(doctor.examine(connection))
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        print_table(["checked", "result"], [[f.subject, f.problem or "ok"] for f in findings])
    if failed := [finding.subject for finding in findings if finding.problem]:
        raise Error(f"something is wrong with: {', '.join(failed)}")
