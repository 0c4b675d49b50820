"""How `profiles show` shows a persona."""

import textwrap
from collections.abc import Callable

import click

from swtpm_timing.cli.output import warn
from swtpm_timing.errors import Error
from swtpm_timing.profiles import persona_format
from swtpm_timing.profiles.digests import persona_digest
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.tpm import capabilities, swtpm
from swtpm_timing.tpm.tpm2 import Tpm2

_WIDTH = 100


def as_json(persona: Persona) -> dict[str, object]:
    """`libtpms_lacks` is None if this host has no swtpm to ask."""
    stock = _libtpms()
    return {
        "digest": persona_digest(persona),
        **dict(persona_format.tables(persona, None)),
        "libtpms_lacks": stock and persona.beyond(stock),
    }


def show(persona: Persona, number_of: Callable[[str], int], everything: bool) -> None:
    """Without `everything`, it lists only the commands that libtpms has and the chip lacks."""
    stock = _libtpms()
    for part, properties in persona.properties.items():
        click.echo(f"\n{part} ({properties.basis} [{number_of(properties.source)}])")
        shown = persona_format.shown(properties.values)
        _print("", [f"{name}={_value(name, value)}" for name, value in shown.items()])
    for kind, one in persona.lists.items():
        click.echo(f"\n{kind} ({one.basis} [{number_of(one.source)}])")
        lacks = [*one.those(False), *(stock.beyond(persona).get(kind, ()) if stock else ())]
        is_long = kind == "commands" and stock and not everything
        _print("has", [f"{len(one.those(True))}; --all lists them"] if is_long else one.those(True))
        _print("lacks", list(dict.fromkeys(lacks)))
        _print("unknown", one.those(None) + ([] if one.is_complete else ["the rest"]))
    if stock and (more := persona.beyond(stock)):
        click.echo("\nThe chip has more than libtpms, so its persona has less than the chip, in")
        for kind, names in more.items():
            _print(kind, names)


def _value(name: str, value: str | int) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return hex(value) if name.startswith(("firmware", "vendor_string")) else str(value)


def _print(title: str, names: list[str]) -> None:
    if names:
        first = f"  {title}: " if title else "  "
        click.echo(
            textwrap.fill(", ".join(names), _WIDTH, initial_indent=first, subsequent_indent="    ")
        )


def _libtpms() -> Persona | None:
    try:
        with swtpm.started("2.0", in_memory=True) as tpm:
            return capabilities.persona(Tpm2(tpm.connection), "libtpms")
    except Error as error:
        warn(f"the persona cannot be compared with libtpms: {error}")
        return None
