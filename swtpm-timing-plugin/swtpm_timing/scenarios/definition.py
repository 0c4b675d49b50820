"""Finds a scenario and reads its scenario.toml. None of its code runs here."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from swtpm_timing import paths
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.guests import Progress, cache, images
from swtpm_timing.guests.domain import Hardware
from swtpm_timing.guests.images import Layer

SHIPPED = paths.DATA / "scenarios"
FORMAT = 1
TPM_VERSIONS = ("1.2", "2.0")
MAX_GUESTS = 8
MIN_MEMORY_MIB = 192
PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}

Value = str | int | float | bool
_T = TypeVar("_T")


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Value
    help: str
    choices: tuple[Value, ...]
    minimum: float
    maximum: float

    def parse(self, given: Value) -> Value:
        """Check a value, or the text of one. It gets the type of the default."""
        kind, text = type(self.default), str(given).strip()
        try:
            value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise InputError(f"{self.name} must be {_KINDS[kind]}, not {text!r}") from None
        if self.choices and value not in self.choices:
            allowed = ", ".join(map(str, self.choices))
            raise InputError(f"{self.name} must be one of {allowed}, not {text!r}")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{self.name} must be finite, not {text}")
        if not isinstance(value, str) and not self.minimum <= value <= self.maximum:
            bounds = f"from {self.minimum:g} to {self.maximum:g}"
            raise InputError(f"{self.name} must be {bounds}, not {text}")
        return value


@dataclass(frozen=True)
class GuestPlan:
    memory_mib: int
    kernel_arguments: str
    prepare: str
    boot_loader: str
    prepare_stdin: bytes = b""
    uses_tpm: bool = True


@dataclass(frozen=True)
class Scenario:
    name: str
    folder: Path
    summary: str
    tpm_versions: tuple[str, ...]
    packages: tuple[str, ...]
    guests: Mapping[str, GuestPlan]
    parameters: Mapping[str, Parameter]
    # By TPM version.
    extensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, kw_only=True)

    def layer(self) -> Layer:
        """Return what the scenario adds to the base image. The host's side is no part of it."""
        playbook = min(self.folder.glob("playbook.y*ml"), default=None)
        if playbook is None:
            return Layer(self.name, self.packages)
        host_side = re.compile(r"scenario\.toml|[^/]*\.(py|md)|\.git/.*")
        inputs = [item for item in cache.contents(self.folder) if not host_side.fullmatch(item[0])]
        return Layer(self.name, self.packages, playbook, inputs)

    def image(self, progress: Progress) -> images.Image:
        return images.build(self.layer(), progress)

    def inputs(self) -> object:
        """Return plain values that change with anything that a run depends on."""
        unread = re.compile(r".*\.md|\.git/.*")
        return [item for item in cache.contents(self.folder) if not unread.fullmatch(item[0])]

    def values(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """Return every parameter's value: the one given, checked, or else its default."""
        for name in given.keys() - self.parameters.keys():
            hint = suggestion(name, self.parameters)
            known = ", ".join(self.parameters) or "none"
            raise InputError(f"{self.name} has no parameter {name!r}{hint}; it has: {known}")
        return {
            name: parameter.parse(given.get(name, parameter.default))
            for name, parameter in self.parameters.items()
        }


def shipped() -> list[Scenario]:
    return [load(path.parent) for path in sorted(SHIPPED.glob("*/scenario.toml"))]


def find(name_or_path: str) -> Scenario:
    """Return a shipped scenario by its name, or any other by the path of its folder."""
    names = [path.parent.name for path in SHIPPED.glob("*/scenario.toml")]
    if name_or_path in names:
        return load(SHIPPED / name_or_path)
    path = Path(name_or_path)
    if not path.exists():
        raise InputError(
            f"no scenario or folder is named {name_or_path!r}{suggestion(name_or_path, names)}: "
            "see `swtpm-timing scenario list`"
        )
    return load(path.parent if path.name == "scenario.toml" else path)


def load(folder: Path) -> Scenario:
    folder = folder.resolve()
    for name in ("scenario.toml", "scenario.py"):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is no scenario: it has no {name}")
    path = folder / "scenario.toml"
    try:
        return _scenario(folder, _Table(tomllib.loads(path.read_text("utf-8-sig"))))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


class _Table:
    """A TOML table that knows its place, and which of its keys were asked for."""

    def __init__(self, values: dict[str, Any], place: str = "") -> None:
        self.values, self.place = values, place
        self._known: list[str] = []

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        self._known.append(key)
        value = self.values.get(key, default)
        if value is None:
            raise InputError(f"{self.place}{key} is missing")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise InputError(f"{self.place}{key} must be {_KINDS[kind]}, not {value!r}")
        return value

    def tables(self, key: str) -> dict[str, "_Table"]:
        outer = _Table(self.get(key, dict, {}), f"{key}.")
        return {
            _name(name): _Table(outer.get(name, dict), f"{key}.{name}.") for name in outer.values
        }

    def refuse_the_rest(self) -> None:
        for key in self.values.keys() - self._known:
            raise InputError(f"unknown key {self.place}{key}{suggestion(key, self._known)}")


def _scenario(folder: Path, table: _Table) -> Scenario:
    if table.get("format", int) != FORMAT:
        raise InputError(f"this release reads format {FORMAT} only")
    versions = tuple(map(str, table.get("tpm_versions", list)))
    if not versions or not set(versions) <= set(TPM_VERSIONS):
        raise InputError('tpm_versions must list "1.2", "2.0" or both')
    packages = tuple(table.get("packages", list, []))
    for package in packages:
        if not (isinstance(package, str) and PACKAGE.fullmatch(package)):
            raise InputError(f"packages: {package!r} is not the name of a Debian package")
    guests = table.tables("guests") or {"guest": _Table({})}
    if len(guests) > MAX_GUESTS:
        raise InputError(f"a scenario has at most {MAX_GUESTS} guests")
    if "name" not in table.values and not _NAME.fullmatch(folder.name):
        raise InputError('a VM cannot be named as this folder is: add a line like name = "app"')
    scenario = Scenario(
        name=_name(table.get("name", str, folder.name)),
        folder=folder,
        summary=table.get("summary", str, ""),
        tpm_versions=versions,
        packages=packages,
        guests={name: _guest(guest) for name, guest in guests.items()},
        parameters={
            name: _parameter(name, one) for name, one in table.tables("parameters").items()
        },
        extensions=_extensions(_Table(table.get("extensions", dict, {}), "extensions."), versions),
    )
    table.refuse_the_rest()
    return scenario


def _extensions(table: _Table, versions: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    names = {version: tuple(map(str, table.get(version, list, []))) for version in versions}
    table.refuse_the_rest()
    return names


def _guest(table: _Table) -> GuestPlan:
    plan = GuestPlan(
        memory_mib=table.get("memory_mib", int, Hardware.memory_mib),
        kernel_arguments=table.get("kernel_arguments", str, ""),
        prepare=table.get("prepare", str, ""),
        boot_loader=table.get("boot_loader", str, ""),
        uses_tpm=table.get("uses_tpm", bool, True),
    )
    if plan.boot_loader and (plan.kernel_arguments or plan.prepare):
        raise InputError(
            f"{table.place}boot_loader rules out kernel_arguments and prepare: "
            "the loader passes the arguments, and the guest first boots in the run"
        )
    if plan.memory_mib < MIN_MEMORY_MIB:
        least = f"at least {MIN_MEMORY_MIB}, for Debian to boot"
        raise InputError(f"{table.place}memory_mib must be {least}")
    table.refuse_the_rest()
    return plan


def _parameter(name: str, table: _Table) -> Parameter:
    kind = type(table.values.get("default", ""))
    if kind not in (str, int, float, bool):
        raise InputError(f"{table.place}default must be text, a number, true or false")
    parameter = Parameter(
        name=name,
        default=table.get("default", kind),
        help=table.get("help", str, ""),
        choices=tuple(table.get("choices", list, [])),
        minimum=table.get("minimum", float, -math.inf),
        maximum=table.get("maximum", float, math.inf),
    )
    table.refuse_the_rest()
    parameter.parse(parameter.default)
    return parameter


def _name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot be a name: use at most 40 letters, digits, _ . and -")
    return name
