"""`profiles`: the commands that list, show, compare, match and import chips."""

import sys
import textwrap
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support.formats import read_text
from swtpm_timing._support.messages import WIDTH, paragraph
from swtpm_timing.cli import completion
from swtpm_timing.cli.option_flags import profile_output
from swtpm_timing.cli.output import json_option, print_json, print_table, say, warn
from swtpm_timing.errors import Error, InputError, blamed
from swtpm_timing.launch import compiler
from swtpm_timing.measuring import operations
from swtpm_timing.measuring.matching import match, properties_in
from swtpm_timing.options import Options
from swtpm_timing.profiles import Cost, Profile, abilities, gaps, toml_writer
from swtpm_timing.profiles.model import persona_digest
from swtpm_timing.profiles.persona import Persona, persona_tables, shown_properties
from swtpm_timing.profiles.store import real_chips
from swtpm_timing.tpm import capabilities, swtpm
from swtpm_timing.tpm.capabilities import identify
from swtpm_timing.tpm.device import open_device
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.traces.reader import holds_traces

_FEW_COMMANDS = 20


_MARKS = {"measured": "", "derived": "~", "assumed": "?"}


@click.group("profiles")
def profiles_group() -> None:
    """List, show, check, compare and import chips."""


@profiles_group.command("list")
@click.option(
    "--has",
    multiple=True,
    metavar="NAME",
    help="Only chips that are known to have this, as in TPM2_CreateLoaded, sha384, p384 or aes256.",
)
@click.option("--lacks", multiple=True, metavar="NAME", help="Only chips known to lack this.")
@json_option
def list_command(has: tuple[str, ...], lacks: tuple[str, ...], as_json: bool) -> None:
    """List the chips that can be named: the administrator's, and those shipped."""
    wanted = [(abilities.find(text), True) for text in has]
    wanted += [(abilities.find(text), False) for text in lacks]
    found = []
    for name in profiles.names():
        try:
            persona = (profile := profiles.find(name)).persona or Persona()
            if all(persona.has(*ability) is answer for ability, answer in wanted):
                found.append(profile)
        except InputError as error:
            warn(str(error))
    if as_json:
        print_json([one.labels | {"alias": one.is_alias, "what_if": one.what_if} for one in found])
        return

    def names_of(chip: Profile) -> str:
        aliases = (one for one in found if one.is_alias and one.labels["extends"] == chip.name)
        return " = ".join([chip.name, *(one.name for one in aliases)])

    chips = [one for one in found if not one.is_alias and not one.what_if]
    print_table(
        ["chip", "TPM", "model", "firmware"],
        [(names_of(one), one.tpm_version or "either", one.model, one.firmware) for one in chips],
    )
    if others := [one for one in found if one.what_if]:
        click.echo()
        rows = [(names_of(one), one.tpm_version or "either", one.description) for one in others]
        print_table(["what-if profile", "TPM", "description"], rows)


@profiles_group.command("show")
@click.argument("name", metavar="NAME|FILE", shell_complete=completion.profiles)
@click.option("--all", "everything", is_flag=True, help="Add every command and every cost.")
@json_option
def show_command(name: str, everything: bool, as_json: bool) -> None:
    """Show what common operations take on a chip, its costs, and what it has."""
    profile = profiles.load(name)
    costs = gaps.filled(profile.costs)
    if as_json:
        print_json(_as_json(profile, costs))
        return

    for label, value in (profile.labels | {"digest": profiles.digest(profile)}).items():
        if value:
            say(f"{label + ':':{8 if label == 'digest' else 13}}{value}")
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
        say(f"\n--all also lists the {len(times)} commands whose whole time is stated.")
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
        say(f"RAM: {'no limit' if profile.ram_bytes is None else profile.ram_bytes}")
    if profile.persona:
        _show_persona(profile.persona, partial(_number, sources), everything)
    click.echo()
    for source, number in sources.items():
        say(f"[{number}] {source}")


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
        "persona": profile.persona and _persona_as_json(profile.persona),
        "commands": [
            {"command": name, "variant": variant, **asdict(time.cost)}
            for (name, variant), time in profile.commands.items()
        ],
    }


def _persona_as_json(persona: Persona) -> dict[str, object]:
    """`libtpms_lacks` is None if this host has no swtpm to ask."""
    stock = _libtpms()
    return {
        "digest": persona_digest(persona),
        **dict(persona_tables(persona, None)),
        "libtpms_lacks": stock and persona.beyond(stock),
    }


def _show_persona(persona: Persona, number_of: Callable[[str], int], everything: bool) -> None:
    """Without `everything`, it lists only the commands that libtpms has and the chip lacks."""
    stock = _libtpms()
    for part, properties in persona.properties.items():
        say(f"\n{part} ({properties.basis} [{number_of(properties.source)}])")
        shown = shown_properties(properties.values)
        _print_names("", [f"{name}={_value(name, value)}" for name, value in shown.items()])
    for kind, one in persona.lists.items():
        say(f"\n{kind} ({one.basis} [{number_of(one.source)}])")
        lacks = [*one.those(False), *(stock.beyond(persona).get(kind, ()) if stock else ())]
        is_long = kind == "commands" and stock and not everything
        _print_names(
            "has", [f"{len(one.those(True))}; --all lists them"] if is_long else one.those(True)
        )
        _print_names("lacks", list(dict.fromkeys(lacks)))
        _print_names("unknown", one.those(None) + ([] if one.is_complete else ["the rest"]))
    for part, items in persona.items.items():
        say(f"\n{part} ({items.basis} [{number_of(items.source)}])")
        names = [
            one if isinstance(one, str) else f"{one.key} at {one.index:#x}" for one in items.values
        ]
        _print_names("", names or ["none"])
    if stock and (more := persona.beyond(stock)):
        say("\nThe persona cannot offer these, because libtpms lacks them:")
        for kind, names in more.items():
            _print_names(kind, names)


def _value(name: str, value: str | int) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return hex(value) if name.startswith(("firmware", "vendor_string", "long_nv")) else str(value)


def _print_names(title: str, names: list[str]) -> None:
    if names:
        first = f"  {title}: " if title else "  "
        say(textwrap.fill(", ".join(names), WIDTH, initial_indent=first, subsequent_indent="    "))


def _libtpms() -> Persona | None:
    try:
        with swtpm.started("2.0", in_memory=True) as tpm:
            return capabilities.persona(Tpm2(tpm.connection), "libtpms")
    except Error as error:
        warn(f"the persona cannot be compared with libtpms: {error}")
        return None


@profiles_group.command("check")
@click.argument("names", nargs=-1, metavar="[NAME|FILE]...", shell_complete=completion.profiles)
def check_command(names: tuple[str, ...]) -> None:
    """Check that the plugin can run these profiles, or all that can be named."""
    for name in names or profiles.names():
        profile = profiles.load(name)
        compiler.pricer(profile, Options())
        say(f"{name}: ok, {profiles.digest(profile)}")


@profiles_group.command("compare")
@click.argument(
    "names", nargs=-1, required=True, metavar="NAME|FILE...", shell_complete=completion.profiles
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw them, as .png, .svg or .pdf.",
)
@json_option
def compare_command(names: tuple[str, ...], plot: Path | None, as_json: bool) -> None:
    """Set chips' mean times for common operations side by side."""
    chips = {name: operations.times(profiles.load(name)) for name in names}
    if plot:
        from swtpm_timing.measuring.operations import draw

        draw(chips, plot)
    if as_json:
        print_json([{"profile": n, "operations": list(map(asdict, t))} for n, t in chips.items()])
        return
    cells = {
        (time.operation, name): f"{_MARKS[time.basis]}{time.mean_ms:.1f}"
        for name, times in chips.items()
        for time in times
    }
    rows = [[op, *(cells.get((op, name)) for name in chips)] for op in operations.OPERATIONS]
    print_table(["mean ms", *chips], [row for row in rows if any(row[1:])], align_right=True)
    say("\nMeasured on that chip, unless marked ~ (derived from it) or ? (assumed).")


@profiles_group.command("match")
@click.argument("file", required=False, type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "--device",
    is_flag=False,
    flag_value="",
    metavar="[PATH]",
    help="Ask this machine's TPM, or the device or swtpm's socket at PATH.",
)
@json_option
def match_command(file: Path | None, device: str | None, as_json: bool) -> None:
    """Find the profile of a TPM 2.0, or else the nearest.

    FILE, or else standard input, holds what `tpm2_getcap properties-fixed`, `tpmtool
    getdeviceinformation` or `Get-Tpm` printed, or Linux's boot message.
    """
    if file and device is not None:
        raise InputError("give either a file or --device")
    values = _pasted(file) if device is None else _asked(Path(device) if device else None)
    found = match(values, real_chips())
    if as_json:
        print_json(asdict(found))
        return
    relation = "is" if found.exact else "is nearest to"
    say(f"{found.chip} {relation} {found.name}")
    if found.differences:
        click.echo()
        print_table(["differs in", "chip", "profile"], map(astuple, found.differences))
    elif not found.exact:
        say("Nothing differs, but the text lacks part of the firmware's version.")


def _pasted(file: Path | None) -> dict[str, int]:
    path = file if file and file != Path("-") else None
    text = read_text(path or sys.stdin.buffer)
    with blamed(path or "standard input"):
        return properties_in(text)


def _asked(device: Path | None) -> dict[str, int]:
    with closing(open_device(device)) as connection:
        if (chip := identify(connection)).tpm_version != "2.0":
            raise InputError(f"this is a {chip}, and only a TPM 2.0 can be matched")
        return capabilities.fixed_properties(Tpm2(connection))


@profiles_group.command("import")
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@profile_output
def import_command(sources: tuple[Path, ...], output: Path, force: bool) -> None:
    """Make a profile from a real TPM's traces, from tpm2-algtest, or from wolfTPM's benchmark.

    Traces are those of `record` or `trace import`, and correct the nearest profile. Otherwise
    SOURCE is a run's folder, its detail folder, its performance.yaml, or the CSV in the
    performance folder of an older run. Only detail/ says how the times vary. It may also be a file
    of what wolfTPM's examples/bench printed.
    """
    from swtpm_timing.measuring import algtest, recording  # slow to import
    from swtpm_timing.measuring.algtest.importing import imported

    if output.exists() and any(one.exists() and output.samefile(one) for one in sources):
        raise InputError(f"{output}: this is the source; choose another name for the profile")
    if sources[1:] or holds_traces(sources[0]):
        with toml_writer.reserved(output, replace=force) as write:
            profile = recording.corrected(traces.read_all(sources), output.stem)
            write(toml_writer.dumps(profile))
        say(paragraph(f"{output}: {profile.description}"))
        return
    run = algtest.read(sources[0])
    with toml_writer.reserved(output, replace=force) as write:
        result = imported(run, output.stem)
        write(toml_writer.dumps(result.profile))
    say(f"{output}: {run.chip}, from {len(result.used)} tests")
    if run.failed:
        say(f"Left out {len(run.failed)} that never succeeded on the chip")
    if result.unused:
        say(f"Left out {len(result.unused)} whose algorithms libtpms lacks")
