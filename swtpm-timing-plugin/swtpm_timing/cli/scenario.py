"""`scenario` and `image`: the shipped applications, and their guests."""

from pathlib import Path
from typing import Any

import click

from swtpm_timing._support import system
from swtpm_timing._support.messages import duration, paragraph
from swtpm_timing.cli import completion, output
from swtpm_timing.cli.option_flags import option_flags, profile_flag
from swtpm_timing.errors import InputError
from swtpm_timing.guests import archive, images
from swtpm_timing.guests.guest import TIMEOUT_S
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.scenarios.results import Result
from swtpm_timing.traces import ranges
from swtpm_timing.virt.lab import temporary_lab


@click.group("scenario")
def scenario_group() -> None:
    """Run applications inside VMs with a timed TPM."""


@scenario_group.command("list")
@output.json_option
def list_(as_json: bool) -> None:
    """List the shipped scenarios, with the defaults of their parameters."""
    scenarios = definition.shipped()
    if as_json:
        output.print_json(
            [
                {
                    "name": one.name,
                    "summary": one.summary,
                    "tpm_versions": one.tpm_versions,
                    "guests": list(one.guests),
                    "parameters": {
                        name: {"default": each.default, "help": each.help, "choices": each.choices}
                        for name, each in one.parameters.items()
                    },
                }
                for one in scenarios
            ]
        )
        return
    for one in scenarios:
        defaults = [f"{name}={value}" for name, value in one.values({}).items()]
        click.echo(" ".join([one.name, f"(TPM {', '.join(one.tpm_versions)})", *defaults]))
        click.echo(paragraph(one.summary, "    "))


@scenario_group.command()
@click.argument("name", shell_complete=completion.scenarios)
@profile_flag("NAME|FILE", "The chip to emulate.  [default: stock swtpm, with no trace]")
@click.option(
    "--tpm-version",
    type=click.Choice(TPM_VERSIONS),
    help="[default: the profile's, or else the scenario's first]",
)
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a parameter.")
@option_flags()
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=int(TIMEOUT_S),
    show_default=True,
    metavar="SECONDS",
    help="Give up on a guest whose command takes longer.",
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Copy each guest's trace and console log to this folder.",
)
@output.json_option
def run(
    name: str,
    profile: str | None,
    tpm_version: str | None,
    settings: tuple[str, ...],
    given: dict[str, Any],
    timeout: int,
    keep: Path | None,
    as_json: bool,
) -> None:
    """Run the scenario NAME, or the one in the folder NAME, in a temporary lab."""
    parameters = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {setting!r}")
        parameters[key.strip()] = value
    plan = runner.plan(definition.find(name), profile, tpm_version, parameters, **given)
    system.require(system.GUESTS)
    with temporary_lab() as lab:
        result = runner.execute(lab, plan, progress=output.progress, timeout_s=timeout, keep=keep)
    if as_json:
        output.print_json(result.as_json())
    else:
        _print(result)


def _print(result: Result) -> None:
    title = f"{result.scenario} on TPM {result.tpm_version}, {result.profile or 'stock swtpm'}."
    click.echo(paragraph(f"{title} {answer(result)}") + "\n")
    output.print_table(
        ("phase", "kind", "commands", "charged ms", "in TPM ms", "other ms", "elapsed ms"),
        [
            (
                *(phase.name, phase.kind),
                *((tpm.count, tpm.charged_ms, tpm.delivered_ms) if tpm else (None,) * 3),
                *(phase.other_ms, phase.elapsed_ms),
            )
            for phase in result.phases
            for tpm in [phase.tpm]
        ],
    )
    if units := [(phase, unit) for phase in result.phases for unit in phase.units]:
        click.echo()
        output.print_table(
            ("phase", "unit", "commands", "charged ms"),
            [(phase.name, unit.name, unit.tpm.count, unit.tpm.charged_ms) for phase, unit in units],
        )
    if result.tpm and result.tpm.commands:
        click.echo()
        output.print_table(
            ("in the trusted phases", "count", "ms each", "charged ms", "basis"),
            [
                (row.command, row.count, row.mean_ms, row.charged_ms, row.basis)
                for row in result.tpm.commands
            ],
        )
    if result.metrics:
        click.echo()
        output.print_table(("metric", "value"), result.metrics.items(), decimals=2)
    output.print_paragraph(" ".join(notes(result)))


@click.group("image")
def image_group() -> None:
    """Build, export and import the guests' disk images."""


@image_group.command()
@click.argument("scenario", required=False, shell_complete=completion.scenarios)
def build(scenario: str | None) -> None:
    """Build the Debian guest, or SCENARIO's layer over it, and print its folder.

    An image is built again only when its recipe has changed. SWTPM_TIMING_CACHE
    moves the cache, and SWTPM_TIMING_MIRROR names another Debian mirror than the host's.
    """
    layer = definition.find(scenario).layer() if scenario else None
    system.require(system.GUESTS)
    click.echo(images.build(layer, output.progress).folder)


@image_group.command("export")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("scenarios", nargs=-1, shell_complete=completion.scenarios)
def export_command(file: Path, scenarios: tuple[str, ...]) -> None:
    """Write the guests that are built, or only those of SCENARIOS, to one file.

    Their saved states go with them, so export after a run.
    """
    system.require(system.GUESTS)
    layers = [definition.find(name).layer() for name in scenarios]
    bases = [images.Layer("base", base=layer.base) for layer in layers]
    only = [images.build(layer, output.progress) for layer in layers + bases]
    click.echo("\n".join(archive.export(file, only)))


@image_group.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def import_command(file: Path) -> None:
    """Put exported guests into the cache, so that nothing needs to be built.

    The file defines VMs, so take it only from where you would take a program.
    """
    system.require(system.GUESTS)
    click.echo("\n".join(archive.import_(file)))


def answer(result: Result) -> str:
    if not (result.tpm and result.tpm.expected_ms):
        return ""
    real = ranges.shown(result.tpm.charged_low_ms, result.tpm.charged_high_ms)
    return (
        f"The trusted phases take {duration(result.tpm.expected_ms)} in the TPM on average."
        f" The real chip's mean is likely {real} ms."
    )


def notes(result: Result) -> list[str]:
    """Return the lines that are printed under a result."""
    lines = [
        f"Attack {phase.name} was refused: {phase.refusal}."
        for phase in result.phases
        if phase.refusal is not None
    ]
    if result.profile is None:
        lines.append(
            "Stock swtpm leaves no trace. The profile `instant` traces it at its own speed."
        )
    elif result.options.mode == "account":
        lines.append("In account mode nothing waits: the time elapsed leaves out what was charged.")
    elif result.tpm and result.tpm.charged_ms and result.tpm.late:
        lines.append(f"{result.tpm.late} of {result.tpm.count} replies came later than charged.")
    if result.accelerator == "tcg":
        lines.append(
            "The guest's CPU was emulated (TCG): time outside the TPM is longer than real."
        )
    else:
        lines.append("The guest ran on the host's CPU (KVM).")
    return lines
