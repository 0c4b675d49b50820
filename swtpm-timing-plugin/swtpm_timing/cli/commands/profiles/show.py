from dataclasses import asdict
from functools import partial

import click

from swtpm_timing import profiles
from swtpm_timing.cli import completion, persona_output
from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.measuring import operations
from swtpm_timing.profiles import Cost, Profile, gaps

_FEW_COMMANDS = 20


@click.command("show")
@click.argument("name", metavar="NAME|FILE", shell_complete=completion.profiles)
@click.option("--all", "everything", is_flag=True, help="Add every command and every cost.")
@json_option
def command(name: str, everything: bool, as_json: bool) -> None:
    """Show what common operations take on a chip, its costs, and what it has."""
    profile = profiles.load(name)
    costs = gaps.filled(profile.costs)
    if as_json:
        print_json(_as_json(profile, costs))
        return

    for label, value in (profile.labels | {"digest": profiles.digest(profile)}).items():
        if value:
            click.echo(f"{label + ':':13}{value}")
    energy = ["mJ"] if profile.has_energy else []
    click.echo()
    print_table(
        ["operation", "command", "mean ms", "worst ms", *energy, "basis"],
        [
            [t.operation, t.command, t.mean_ms, t.worst_ms, *[t.energy_mj] * len(energy), t.basis]
            for t in operations.times(profile)
        ],
    )
    sources: dict[str, int] = {}
    shown = {op: cost for op, cost in costs.items() if everything or op in profile.costs}
    times = {" ".join(key).strip(): time.cost for key, time in profile.commands.items()}
    if len(times) > _FEW_COMMANDS and not everything:
        click.echo(f"\n--all also lists the {len(times)} commands whose whole time is stated.")
        times = {}
    for title, figures in (("cost of each", shown), ("whole command", times)):
        if figures:
            click.echo()
            rows = [[label, *_cells(cost, sources)] for label, cost in figures.items()]
            print_table([title, "ms", *energy, "varies", "basis", "source"], rows, decimals=5)
    if profile.memory:
        click.echo()
        rows = [
            [op, one.size_bytes, one.basis, f"[{_number(sources, one.source)}]"]
            for op, one in profile.memory.items()
        ]
        print_table(["working memory of", "bytes", "basis", "source"], rows)
        click.echo(f"RAM: {'no limit' if profile.ram_bytes is None else profile.ram_bytes}")
    if profile.persona:
        persona_output.show(profile.persona, partial(_number, sources), everything)
    click.echo()
    for source, number in sources.items():
        click.echo(f"[{number}] {source}")


def _cells(cost: Cost, sources: dict[str, int]) -> list[object]:
    varies = None
    if cost.quantiles_ms:
        varies = f"{cost.quantiles_ms[0]:.1f} to {cost.quantiles_ms[100]:.1f}"
    elif cost.prime_search:
        varies = "prime search" + (f", pool of {cost.pool_primes}" if cost.pool_primes else "")
    energy = [] if cost.energy_mj is None else [cost.energy_mj]
    return [cost.time_ms, *energy, varies, cost.basis, f"[{_number(sources, cost.source)}]"]


def _number(sources: dict[str, int], source: str) -> int:
    return sources.setdefault(source, len(sources) + 1)


def _as_json(profile: Profile, costs: dict[str, Cost]) -> dict[str, object]:
    return {
        **profile.labels,
        "digest": profiles.digest(profile),
        "operations": [asdict(time) for time in operations.times(profile)],
        "costs": {op: asdict(cost) | {"stated": op in profile.costs} for op, cost in costs.items()},
        "memory": {op: asdict(memory) for op, memory in profile.memory.items()},
        "ram_bytes": profile.ram_bytes,
        "persona": profile.persona and persona_output.as_json(profile.persona),
        "commands": [
            {"command": name, "variant": variant, **asdict(time.cost)}
            for (name, variant), time in profile.commands.items()
        ],
    }
