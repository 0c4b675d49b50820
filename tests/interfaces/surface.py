"""Describes, a line for each, what a program can rely on: Python names and flags."""

import enum
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import click

from swtpm_timing.cli import program

ROOT = Path(__file__).parents[2]


def python():
    rows = re.findall(r"^\| `([\w.]+)` \| ([^|]+)", (ROOT / "docs/python.md").read_text(), re.M)
    for place, names in rows:
        owner = pkgutil.resolve_name(f"swtpm_timing.{place}")
        for listed in re.findall("`(.+?)`", names):
            for name in _fields(owner) if listed == "*" else [listed]:
                yield f"python {place}.{name}{_arguments(owner, name)}"


def _fields(record):
    return record.__members__ if issubclass(record, enum.Enum) else typing.get_type_hints(record)


def _arguments(owner, name):
    """Return those of a function or class, and nothing for a value. Fail if the name is gone."""
    if inspect.isclass(owner) and not hasattr(owner, name):
        ours = [kind for kind in owner.__mro__ if kind.__module__.startswith("swtpm_timing")]
        source = "".join(map(inspect.getsource, ours))
        assert re.search(rf"^    {name}:|self\.{name}\b.* = ", source, re.M), (owner, name)
        return ""
    value = getattr(owner, name)
    if inspect.isclass(value) and issubclass(value, BaseException):
        return f" extends {value.__base__.__name__}"
    if not (inspect.isclass(value) or inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in inspect.signature(value).parameters.values()
        if one.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def with_fewer_arguments(line):
    """Yield a line, and what it was before each optional last argument was added."""
    yield line
    if line.startswith("command ") and line.endswith("S..."):
        yield line.removesuffix("S...")  # What takes several files takes one.
    older = re.sub(r"(, \*)?(, )?(\w+=\.\.\.|\*\*\w+)\)$", ")", line)
    if older != line:
        yield from with_fewer_arguments(older)


def command_line(command=program, name="swtpm-timing"):
    context = click.Context(command)
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    yield " ".join(["command", name, *map(_argument, arguments)])
    for option in command.params:
        if isinstance(option, click.Option):
            values = "|".join(getattr(option.type, "choices", ["VALUE"]))
            words = [
                *option.opts,
                *[values] * (not option.is_flag),
                *["repeatable"] * option.multiple,
                *["required"] * option.required,
            ]
            yield " ".join(["flag", name, *words])
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        if not (found := command.get_command(context, child)).hidden:
            yield from command_line(found, f"{name} {child}")


def _argument(argument):
    word = argument.name.upper() + "..." * (argument.nargs == -1)
    return word if argument.required else f"[{word}]"
