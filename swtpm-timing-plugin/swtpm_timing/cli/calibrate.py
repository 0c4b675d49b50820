"""`calibrate`: measures a TPM, and writes its profile."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, astuple
from pathlib import Path

import click

from swtpm_timing.cli.option_flags import profile_output
from swtpm_timing.cli.output import (
    json_option,
    print_json,
    print_paragraph,
    print_table,
    progress,
    say,
    warn,
)
from swtpm_timing.errors import Error, InputError
from swtpm_timing.measuring.calibration import report
from swtpm_timing.measuring.calibration.access import Secrets, secret_of
from swtpm_timing.measuring.calibration.sampling import (
    MAX_NV_SAMPLES,
    Measurements,
    Plan,
    deferred_signals,
    makes_rsa_key,
    measure,
)
from swtpm_timing.profiles import Profile, toml_writer
from swtpm_timing.tpm.capabilities import identify
from swtpm_timing.tpm.connection import Connection, retried
from swtpm_timing.tpm.device import TctiConnection, open_device
from swtpm_timing.tpm.tpm12 import WELL_KNOWN_SECRET

_FORMAT = 1
_SECRET = click.Choice(["well-known", "ask"])
_MAX_SAMPLES = 100_000
_VAGUE = 0.1


@click.command("calibrate")
@profile_output
@click.option(
    "--device",
    type=click.Path(path_type=Path, readable=False),
    help="A TPM's device, or swtpm's Unix socket.  [default: /dev/tpmrm0, then /dev/tpm0]",
)
@click.option("--tcti", help="Go through tpm2-tss instead: device:/dev/tpm0, swtpm:port=2321, ...")
@click.option(
    "--samples",
    type=click.IntRange(1, _MAX_SAMPLES),
    metavar="N",
    help="Samples of each test.  [default: a second's worth, from 8 to 100]",
)
@click.option(
    "--key-samples",
    type=click.IntRange(0, _MAX_SAMPLES),
    metavar="N",
    help="RSA keys to time, of each kind; may be 0.  [default: a minute's worth, from 3 to 100]",
)
@click.option("--all", "everything", is_flag=True, help="TPM 2.0: time rare algorithms too.")
@click.option(
    "--nv",
    is_flag=True,
    help=f"TPM 2.0: time NV too, {MAX_NV_SAMPLES} times a test, on an index that is then removed.",
)
@click.option(
    "--srk-secret",
    type=_SECRET,
    default="well-known",
    show_default=True,
    help="TPM 1.2: the secret of the storage root key.",
)
@click.option(
    "--owner-secret", type=_SECRET, help="TPM 1.2: the owner's, to time migration commands too."
)
@json_option
def calibrate_command(
    output: Path,
    force: bool,
    device: Path | None,
    tcti: str | None,
    samples: int | None,
    key_samples: int | None,
    everything: bool,
    nv: bool,
    srk_secret: str,
    owner_secret: str | None,
    as_json: bool,
) -> None:
    """Measure a TPM, and write its profile.

    This takes about five minutes on a discrete chip. It never clears the TPM or changes its
    owner, extends only the debug PCR (16), and removes its keys, also after Ctrl-C.
    """
    if device and tcti is not None:
        raise InputError("give either --device or --tcti")
    plan = Plan(samples, key_samples, everything, nv, as_owner=owner_secret is not None)
    with (
        toml_writer.reserved(output, replace=force) as write,
        closing(open_device(device) if tcti is None else TctiConnection(tcti)) as connection,
    ):
        chip = retried(lambda: identify(connection))
        progress(f"Found {chip}")
        if os.getloadavg()[0] > (os.cpu_count() or 1):
            warn("this machine is busy, which can add a millisecond or more to each time")
        secrets = Secrets()
        if chip.tpm_version == "1.2":
            if nv:
                raise InputError("NV is not timed on a TPM 1.2; leave out --nv")
            srk = _secret(srk_secret, "SRK")
            secrets = Secrets(srk, _secret(owner_secret, "Owner") if owner_secret else None)
        found = measure(connection, chip, plan.works(chip.tpm_version), plan, secrets, progress)
        profile = report.profile_of(found, output.stem)
        write(toml_writer.dumps(profile))
        trial = _trial(connection, found, profile) if chip.tpm_version == "2.0" else None
    progress(f"Wrote {output}; now predicting each command from the others")
    rows = report.rows(found, profile)
    _warn_of_weak_points(found)
    if as_json:
        print_json(
            {"format": _FORMAT, "profile": str(output), **profile.labels, **_results(found, rows)}
            | {"trial": trial and asdict(trial)}
        )
    else:
        _print(found, rows)
        if trial:
            print_paragraph(
                f"A primary key, seal, unseal and quote through the resource manager took"
                f" {trial.real_ms:.0f} ms. The new profile, which was not fitted to them, charges"
                f" {trial.profile_ms:.0f} ms: {trial.error_percent:+.0f}%."
            )


def _trial(connection: Connection, found: Measurements, profile: Profile) -> report.Trial | None:
    try:
        with deferred_signals(progress):
            return report.trial(connection, profile, is_managed=found.resource_manager)
    except (Error, OSError) as error:
        warn(f"the new profile could not be tried on a real workload: {error}")
    return None


def _secret(choice: str, whose: str) -> bytes:
    if choice == "well-known":
        return WELL_KNOWN_SECRET
    return secret_of(click.prompt(f"{whose} password", "", True, show_default=False, err=True))


def _warn_of_weak_points(found: Measurements) -> None:
    if found.resource_manager:
        warn(
            "a resource manager swaps keys around each command. Its time is taken out, but only"
            " by estimate for commands that load something; --device /dev/tpm0 measures those too"
        )
    for test, measurement in found.taken.items():
        share = (measurement.standard_error_ms or measurement.mean_ms) / measurement.mean_ms
        if makes_rsa_key(test) and share > _VAGUE:
            warn(f"{test} is known only to about {share:.0%}; raise --key-samples")


def _results(found: Measurements, rows: Sequence[report.Row]) -> dict[str, object]:
    return {
        "resource_manager": found.resource_manager,
        "held_out": asdict(report.held_out(rows)),
        "tests": [asdict(row) for row in rows],
        "skipped": [{**asdict(test), "reason": reason} for test, reason in found.skipped.items()],
    }


def _print(found: Measurements, rows: Sequence[report.Row]) -> None:
    headers = ["command", "parameters", "n", "measured ms", "+-", "profile ms", "basis"]
    print_table([*headers, "held out ms", "error %"], map(astuple, rows), decimals=2)
    click.echo()
    for test, reason in found.skipped.items():
        say(f"Not timed: {test}: {reason}")
    summary = report.held_out(rows)
    if summary.tests:
        say(
            f"Error on a command kept out of the fit: median {summary.median_error_percent:.1f}%,"
            f" 90th percentile {summary.p90_error_percent:.1f}%, over {summary.tests} tests"
        )
