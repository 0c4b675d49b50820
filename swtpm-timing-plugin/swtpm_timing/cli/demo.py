"""`demo`: sealed storage on a stock TPM and a timed one, and then a report."""

from contextlib import closing

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support import lifetime, system
from swtpm_timing.cli import output
from swtpm_timing.cli.option_flags import profile_flag
from swtpm_timing.cli.scenario import answer, notes
from swtpm_timing.cli.summary_output import Overview
from swtpm_timing.launch.settings import Settings
from swtpm_timing.machine import Machine
from swtpm_timing.measuring.workloads import Test, Workbench, prepared
from swtpm_timing.options import Options
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.scenarios.results import Result
from swtpm_timing.tpm.connection import SocketConnection
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.virt.lab import temporary_lab

_STOCK = "instant"
_CHIP = "infineon-slb9670"
_REQUESTS = 50


@click.command("demo")
@profile_flag("NAME", "The chip to emulate.", default="infineon-1.2", show_default=True)
@output.json_option
def demo_command(profile: str, as_json: bool) -> None:
    """Run sealed storage in VMs, on a stock TPM and on a timed one.

    It ends with a report, whose first finding it then acts on. The VMs run in a temporary libvirtd;
    the host's own is left alone.
    """
    system.require(system.GUESTS)
    scenario = definition.find("sealed-storage")
    timed_plan = runner.plan(scenario, profile)
    stock_plan = runner.plan(scenario, _STOCK, timed_plan.tpm_version)
    output.progress("Starting a private libvirtd")
    with temporary_lab() as lab:
        stock = runner.execute(lab, stock_plan, progress=output.progress)
        output.progress(f"Now on {profile}. A chip can take a minute to make an RSA key")
        timed = runner.execute(lab, timed_plan, progress=output.progress)
    if as_json:
        output.print_json({"stock": stock.as_json(), "timed": timed.as_json()})
    else:
        _print(stock, timed)
        _show_report()


def _print(stock: Result, timed: Result) -> None:
    assert stock.tpm and timed.tpm
    chip = timed.profile
    click.echo(
        f"\nSealed storage on TPM {timed.tpm_version}: {timed.parameters['bytes']} bytes, "
        "sealed to the PCR that measures a program.\n"
    )
    output.print_table(
        (
            *("\nphase", "ms in the TPM\nstock", f"\n{chip}"),
            *("ms elapsed\nstock", f"\n{chip}"),
        ),
        [
            (old.name, old.tpm.delivered_ms, new.tpm.delivered_ms, old.elapsed_ms, new.elapsed_ms)
            for old, new in zip(stock.phases, timed.phases, strict=True)
            if old.tpm and new.tpm
        ],
        decimals=0,
    )
    click.echo()
    stock_ms = {row.command: row.delivered_ms / row.count for row in stock.tpm.commands}
    output.print_table(
        ("\ncommand", "\ncount", "ms each\nstock", f"\n{chip}", "\ncharged", "\nbasis"),
        [
            (
                *(row.command, row.count, stock_ms.get(row.command)),
                *(row.delivered_ms / row.count, row.mean_ms, row.basis),
            )
            for row in timed.tpm.commands
        ],
    )
    sentences = [
        answer(timed),
        "One run may be far from that, since the search for an RSA key's primes is random.",
        *notes(timed),
        f"Stock is swtpm under the profile `{_STOCK}`, which traces each command and delays none.",
        "Under TCG swtpm waits a little less than it charges: the virtual bus adds the rest.",
        "The commands are those of create-key, seal and unseal.",
        "A charge was measured on that chip, derived from its other times, or only assumed.",
    ]
    output.print_paragraph(" ".join(sentences))


def _show_report() -> None:
    """Report on a small service, and then act on the first finding."""
    click.echo(f"\nNow a TPM 2.0. A service makes an RSA key, and signs {_REQUESTS} requests.\n")
    before_ms = _report("key=RSA-2048;scheme=RSASSA")
    click.echo("\nThe same service, with a P-256 key:\n")
    after_ms = _report("key=ECC-NIST_P256;scheme=ECDSA")
    ending = (
        f"That saved {(before_ms - after_ms) / 1000:.1f} s of {before_ms / 1000:.1f} s. For a"
        f" program of your own: swtpm-timing exec --tpm --profile {_CHIP} -- PROGRAM"
    )
    output.print_paragraph(ending)


def _report(key: str) -> float:
    chip, settings = profiles.find(_CHIP), Settings(options=Options(mode="account"))
    with lifetime.scratch_folder() as folder:
        with (
            Machine(folder, chip, settings, trace := folder / "trace.jsonl") as machine,
            closing(SocketConnection(machine.swtpm.data_socket)) as connection,
            Workbench.on(Tpm2(connection)) as bench,
            prepared(bench, Test.named(f"Sign {key};bytes=32")) as sign,
        ):
            for _ in range(_REQUESTS):
                sign()
        (overview := Overview([traces.read(trace)], chip)).print()
    return overview.summary.expected_ms
