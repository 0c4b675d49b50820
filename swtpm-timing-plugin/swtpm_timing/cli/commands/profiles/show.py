from dataclasses import asdict

import click

from swtpm_timing import profiles, table
from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.profiles import Figure, Profile, gaps


@click.command("show")
@click.argument("name", metavar="NAME|FILE")
@click.option("--all", "everything", is_flag=True, help="Add the costs that were filled in.")
@json_option
def command(name: str, everything: bool, as_json: bool) -> None:
    """Show a chip's figures, each with its basis and source."""
    profile = profiles.load(name)
    costs = gaps.filled(profile.costs)
    if as_json:
        print_json(_as_json(profile, costs))
        return

    for label, value in (profile.labels | {"digest": table.digest(profile)}).items():
        if value:
            click.echo(f"{label + ':':13}{value}")
    sources: dict[str, int] = {}
    shown = {op: cost for op, cost in costs.items() if everything or op in profile.costs}
    times = {" ".join(key).strip(): time.figure for key, time in profile.commands.items()}
    for title, figures in (("cost of each", shown), ("whole command", times)):
        if figures:
            click.echo()
            energy = ["mJ"] if profile.has_energy else []
            rows = [[label, *_cells(figure, sources)] for label, figure in figures.items()]
            print_table([title, "ms", *energy, "varies", "basis", "source"], rows, decimals=5)
    click.echo()
    for source, number in sources.items():
        click.echo(f"[{number}] {source}")


def _cells(figure: Figure, sources: dict[str, int]) -> list[object]:
    varies = None
    if figure.quantiles_ms:
        varies = f"{figure.quantiles_ms[0]:.1f} to {figure.quantiles_ms[100]:.1f}"
    elif figure.prime_search:
        varies = "prime search" + (f", pool of {figure.pool_primes}" if figure.pool_primes else "")
    energy = [] if figure.energy_mj is None else [figure.energy_mj]
    number = sources.setdefault(figure.source, len(sources) + 1)
    return [figure.time_ms, *energy, varies, figure.basis, f"[{number}]"]


def _as_json(profile: Profile, costs: dict[str, Figure]) -> dict[str, object]:
    return {
        **profile.labels,
        "digest": table.digest(profile),
        "costs": {op: asdict(cost) | {"stated": op in profile.costs} for op, cost in costs.items()},
        "commands": [
            {"command": name, "variant": variant, **asdict(time.figure)}
            for (name, variant), time in profile.commands.items()
        ],
    }
