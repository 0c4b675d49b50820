"""Describes, a line for each, what a program can rely on: Python names, flags and JSON fields."""

import dataclasses
import enum
import inspect
import json
import pkgutil
import re
import typing
from pathlib import Path

import click

from fixtures.cli import cli
from interfaces.printed import paths_in
from swtpm_timing import traces
from swtpm_timing.cli import program
from swtpm_timing.measuring.calibration import report
from swtpm_timing.papers.reproduce import (
    applications,
    chips,
    commands,
    oracle,
    post_quantum,
    wallet,
)
from swtpm_timing.scenarios.results import Result
from swtpm_timing.studies.comparison import Comparison
from swtpm_timing.studies.reports.findings import Finding
from swtpm_timing.virt import status
from swtpm_timing.virt.host import doctor

ROOT = Path(__file__).parents[2]

# These need a VM or take long. `printed.assert_fields` checks one real output of each, and their
# types give the fields that it happens to lack.
PRINTED_TYPES = {
    "calibrate": {".tests[]": report.Row, ".held_out": report.HeldOut},
    "doctor": {"[]": doctor.Finding},
    "reproduce applications": {".applications[]": applications.Comparison},
    "reproduce chips": {".overall.calibration": chips.Errors},
    "reproduce commands": {"[]": commands.Cell},
    "reproduce oracle": {"": oracle.Result},
    "reproduce post-quantum": {
        ".operations[]": post_quantum.Row,
        ".variants[]": post_quantum.Needs,
    },
    "reproduce wallet": {"": wallet.Result},
    "scenario run": {"": Result},
    "status": {"[]": status.Status},
    "study compare": {"": Comparison},
    "study report": {".workloads[].findings[]": Finding},
    "top": {"": traces.Record},
}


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


def printed_json(runs):
    """`runs` has the further arguments of each command that is quick enough to run."""
    for name, arguments in runs.items():
        done = cli(*name.split(), *arguments, "--json", in_process=True)
        yield from (f"json {name} {path}" for path in paths_in(json.loads(done.stdout)))
    for name, places in PRINTED_TYPES.items():
        for place, kind in places.items():
            yield from (f"json {name} {path}" for path in _paths_of(kind, place))


def _paths_of(kind, path):
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__struct_fields__"):
        for name, inner in typing.get_type_hints(kind).items():
            yield f"{path}.{name}"
            yield from _paths_of(inner, f"{path}.{name}")
        return
    step = {list: "[]", tuple: "[]", dict: ".*"}.get(typing.get_origin(kind), "")
    for inner in typing.get_args(kind):
        yield from _paths_of(inner, path + step)
