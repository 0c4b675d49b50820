import contextlib
import json
import time
from datetime import datetime

import click
import libvirt
import msgspec

from swtpm_timing.cli import completion
from swtpm_timing.cli.connect_option import connect_option
from swtpm_timing.errors import Error
from swtpm_timing.virt import status
from swtpm_timing.virt.connection import connect, find_domain
from swtpm_timing.virt.watching import SeenCommand, Watcher

_PERIOD_S = 0.1
_LINE = "{:12}  {:16}  {:44}  {:>6}  {:>10}  {:>12}  {}"


@click.command()
@connect_option
@click.argument("vm", required=False, shell_complete=completion.vms)
@click.option("--once", is_flag=True, help="Show the latest commands, and exit.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each command.")
def command(uri: str | None, vm: str | None, once: bool, as_json: bool) -> None:
    """Show the TPM commands of a VM, or of every timed VM, as they end. Needs no trace."""
    with connect(uri) as connection, contextlib.suppress(KeyboardInterrupt):
        chosen = [] if vm is None else [find_domain(connection, vm)]
        if chosen and not status.of(chosen[0]).live:
            raise Error(f"{vm} is not running with a profile; `swtpm-timing status` says more")
        if not as_json:
            click.echo(
                _LINE.format("time", "VM", "command", "rc", "charged ms", "delivered ms", "")
            )
        watcher = Watcher()
        while True:
            domains = chosen or connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
            for seen in watcher.look(domains):
                click.echo(_as_json(seen) if as_json else _as_line(seen))
            if once:
                return
            time.sleep(_PERIOD_S)


def _as_json(seen: SeenCommand) -> str:
    fields = msgspec.to_builtins(seen.record)
    return json.dumps({"vm": seen.vm, "missed": seen.missed, **fields})


def _as_line(seen: SeenCommand) -> str:
    record = seen.record
    notes = [
        record.basis,
        record.fault and f"fault: {record.fault}",
        record.late and "late",
        record.interrupted and f"interrupted: {record.interrupted}",
        seen.missed and f"after {seen.missed} not shown",
    ]
    return _LINE.format(
        datetime.fromtimestamp(record.time).time().isoformat("milliseconds"),
        seen.vm,
        f"{record.command} {record.variant}",
        f"{record.rc:#x}",
        f"{record.charged_ms:.1f}",
        f"{record.delivered_ms:.1f}",
        ", ".join(str(note) for note in notes if note),
    )
