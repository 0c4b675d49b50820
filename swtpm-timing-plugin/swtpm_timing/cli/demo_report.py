"""The end of the demo: a report on a small service, whose first finding is then acted on."""

import textwrap

import click

from swtpm_timing import profiles
from swtpm_timing.cli.summary_output import print_summary
from swtpm_timing.measuring.workloads import Test, Workbench, prepared
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Tpm2

_CHIP = "infineon-slb9670"
_REQUESTS = 50


def show() -> None:
    click.echo(f"\nNow a TPM 2.0. A service makes an RSA key, and signs {_REQUESTS} requests.\n")
    before_ms = _report("key=RSA-2048;scheme=RSASSA")
    click.echo("\nThe same service, with a P-256 key:\n")
    after_ms = _report("key=ECC-NIST_P256;scheme=ECDSA")
    ending = (
        f"That saved {(before_ms - after_ms) / 1000:.1f} s of {before_ms / 1000:.1f} s. For a"
        f" program of your own: swtpm-timing exec --tpm --profile {_CHIP} -- PROGRAM"
    )
    click.echo("\n" + textwrap.fill(ending, 100, break_on_hyphens=False))


def _report(key: str) -> float:
    chip = profiles.find(_CHIP)
    with swtpm.started("2.0", chip, Options(mode="account", variance="mean")) as running:
        with (
            Workbench.on(Tpm2(running.connection)) as bench,
            prepared(bench, Test.named(f"Sign {key};bytes=32")) as sign,
        ):
            for _ in range(_REQUESTS):
                sign()
        summary = print_summary([running.trace], chip)
    return summary.charged_ms
