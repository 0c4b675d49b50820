"""Writes a profile in TOML, as toml_format reads it."""

import json
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from swtpm_timing._support import outfile
from swtpm_timing.errors import Error, InputError
from swtpm_timing.profiles.model import CommandTime, Cost, Profile
from swtpm_timing.profiles.persona import persona_tables
from swtpm_timing.profiles.toml_format import FORMAT, LABELS

_INHERITED = ("tpm_version", *LABELS, "ram_bytes", "inflated_ms", "mldsa_variant")
_LIST_WIDTH = 96


_ROOM_BYTES = 1 << 18


def dumps(profile: Profile, comment: str = "", extends: str | None = None) -> str:
    """Return a profile's text. If it has a parent, only what it adds to that one is written.

    The parent goes by its name, unless `extends` says where it is.
    """
    base = profile.parent or Profile(profile.name, {})
    costs = {op: cost for op, cost in profile.costs.items() if cost != base.costs.get(op)}
    memory = {op: need for op, need in profile.memory.items() if need != base.memory.get(op)}
    times = profile.own_commands
    figures = [*costs.values(), *(time.cost for time in times)]
    texts = dict.fromkeys([one.source for one in figures] + [one.source for one in memory.values()])
    persona = dict(persona_tables(profile.persona, base.persona)) if profile.persona else {}
    texts |= dict.fromkeys(str(table["source"]) for table in persona.values())
    sources = {text: f"s{number}" for number, text in enumerate(texts, 1)}

    head: dict[str, object] = {"format": FORMAT}
    head |= {"extends": extends or profile.parent.name} if profile.parent else {}
    head |= {k: getattr(profile, k) for k in _INHERITED if getattr(profile, k) != getattr(base, k)}
    head |= {"what_if": True} if profile.what_if else {}
    parts = [_comment(comment) + _pairs(head)]
    if sources:
        parts.append("[sources]\n" + _pairs({key: text for text, key in sources.items()}))
    parts += [
        f"[persona.{part}]\n" + _pairs(table | {"source": sources[str(table["source"])]})
        for part, table in persona.items()
    ]
    parts += [f"[costs.{op}]\n" + _pairs(_cost(cost, sources)) for op, cost in costs.items()]
    parts += [
        f"[memory.{op}]\n" + _pairs(asdict(need) | {"source": sources[need.source]})
        for op, need in memory.items()
    ]
    parts += ["[[commands]]\n" + _pairs(_command(time, sources)) for time in times]
    return "\n".join(parts)


def write_whole(profile: Profile, path: Path) -> None:
    """Write a copy that needs no other profile: those that it extends go into a folder."""
    parent = ancestors_folder(path) / "base.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dumps(profile, extends=f"./{parent.relative_to(path.parent)}"), "utf-8")
    if profile.parent:
        write_whole(profile.parent, parent)


def ancestors_folder(path: Path) -> Path:
    return path.with_suffix(".d")


def _comment(text: str) -> str:
    return "".join(f"# {_string(line)[1:-1]}".rstrip() + "\n" for line in text.splitlines())


def _cost(cost: Cost, sources: Mapping[str, str]) -> dict[str, object]:
    quantiles = {f"p{p:g}": ms for p, ms in cost.quantiles_ms.items()}
    return {
        "time_ms": cost.time_ms,
        "energy_mj": cost.energy_mj,
        "quantiles_ms": quantiles if quantiles and cost.min_ms is None else None,
        "min_ms": cost.min_ms,
        "distribution": "prime-search" if cost.prime_search else None,
        "pool_primes": cost.pool_primes or None,
        "basis": cost.basis,
        "source": sources[cost.source],
    }


def _command(time: CommandTime, sources: Mapping[str, str]) -> dict[str, object]:
    return {
        "command": time.work.command,
        "variant": time.work.variant or None,
        "in_bytes": time.work.in_bytes,
        "out_bytes": time.work.out_bytes,
        "ops": dict(time.work.ops) or None,
        "in_byte_ms": time.in_byte_ms or None,
        "in_byte_mj": time.in_byte_mj or None,
        **_cost(time.cost, sources),
    }


def _assignments(values: Mapping[str, object]) -> Iterator[str]:
    for key, value in values.items():
        if value is not None and not (isinstance(value, str) and not value.strip()):
            yield f"{_string(key) if '.' in key else key} = {_value(value)}"


def _pairs(values: Mapping[str, object]) -> str:
    return "".join(f"{line}\n" for line in _assignments(values))


def _value(value: object) -> str:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and value and isinstance(value[0], dict):
        tables = (_value(one).replace(str(one["index"]), hex(one["index"])) for one in value)
        return "[\n" + "".join(f"  {table},\n" for table in tables) + "]"
    if isinstance(value, list):
        lines = textwrap.wrap(", ".join(map(_value, value)), _LIST_WIDTH)
        return "[\n  " + "\n  ".join(lines) + ",\n]" if lines[1:] else f"[{''.join(lines)}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(_assignments(value))} }}"
    return str(value).removesuffix(".0")


def _string(text: str) -> str:
    """JSON's strings are TOML's, but for DEL and for halves of surrogate pairs."""
    whole = re.sub("[\ud800-\udfff]", "\ufffd", text)
    return json.dumps(whole, ensure_ascii=False).replace("\x7f", "\\u007f")


@contextmanager
def reserved(path: Path, *, replace: bool = False) -> Iterator[Callable[[str], object]]:
    """Yield a function that takes the text. An old file stays as it is until the block succeeds."""
    if path.suffix.lower() == ".pro":
        raise InputError(f"{path}: the profile will be TOML; give it a name that ends in .toml")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file; name a file such as my-chip.toml")
    if path.exists() and not replace:
        raise InputError(f"{path}: exists already; choose another name, or add --force")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"{path}: cannot be written: its folder is missing or read-only")
    with outfile.replacing(path) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, _ROOM_BYTES)  # so that a full disk shows now
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        yield file.write
        file.truncate()
        if path.exists() and not replace:
            kept = path.with_suffix(f".{os.urandom(4).hex()}.toml")
            Path(f"/proc/self/fd/{file.fileno()}").readlink().rename(kept)
            raise Error(f"{path} has been created meanwhile; the new profile is in {kept}")
