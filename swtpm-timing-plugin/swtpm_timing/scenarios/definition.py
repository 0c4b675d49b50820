"""Finds a scenario, reads its scenario.toml, and imports its scenario.py."""

import importlib.util
import math
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support import paths
from swtpm_timing._support.formats import Table
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error, InputError, suggestion
from swtpm_timing.guests import cache, images
from swtpm_timing.guests.domain import Hardware
from swtpm_timing.guests.guest import Guest
from swtpm_timing.guests.images import Layer
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.scenarios.run import Run

SHIPPED = paths.DATA / "scenarios"
FORMAT = 1
MAX_GUESTS = 8

_MIN_MEMORY_MIB, _MAX_MEMORY_MIB = 192, 1 << 20
_KEYS = (
    "format",
    "name",
    "summary",
    "tpm_versions",
    "packages",
    "guests",
    "parameters",
    "extensions",
    "base",
    "make_disk",
)
_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}

Value = str | int | float | bool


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
    memory_mib: int = Hardware.memory_mib
    kernel_arguments: str = ""
    prepare: str = ""
    boot_loader: str = ""
    prepare_stdin: bytes = b""
    uses_tpm: bool = True
    powered_off: bool = False  # when a run begins
    boot: Callable[[Guest], object] | None = Guest.power_on  # the untimed boot, for `prepare`


@dataclass(frozen=True)
class Scenario:
    """A folder with a scenario.toml and a scenario.py. It is a `runner.Software`."""

    name: str
    folder: Path
    summary: str
    tpm_versions: tuple[str, ...]
    packages: tuple[str, ...]
    guests: Mapping[str, GuestPlan]
    parameters: Mapping[str, Parameter]
    extensions: Mapping[str, tuple[str, ...]]  # by TPM version
    base: str
    make_disk: str
    on_host: None = None

    @property
    def is_self_contained(self) -> bool:
        """A user's own scenario.py runs on the host, where it may import or read anything."""
        return self.folder.parent == SHIPPED.resolve()

    def layer(self) -> Layer:
        """Return what the scenario adds to the base image. The host's files are left out."""
        playbook = min(self.folder.glob("playbook.y*ml"), default=None)
        if playbook is None:
            return Layer(self.name, self.packages, base=self.base, make_disk=self.make_disk)
        host_side = re.compile(r"scenario\.toml|[^/]*\.(py|md)|\.git/.*")
        inputs = [item for item in cache.contents(self.folder) if not host_side.fullmatch(item[0])]
        return Layer(self.name, self.packages, playbook, inputs, self.base, self.make_disk)

    def image(self, progress: Progress) -> images.Image:
        return images.build(self.layer(), progress)

    def inputs(self) -> object:
        unread = re.compile(r"[^/]*\.md|\.git/.*")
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

    def code(self) -> Callable[[Run], None]:
        """Import scenario.py as a package, so that `from . import x` finds the files beside it."""
        path = self.folder / "scenario.py"
        name = f"swtpm_timing_scenario_{abs(hash(path))}"
        spec = importlib.util.spec_from_file_location(
            name, path, submodule_search_locations=[str(self.folder)]
        )
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise InputError(f"{path} cannot be loaded: {cause_of(error, self.folder)}") from error
        main: Callable[[Run], None] | None = getattr(module, "main", None)
        if not callable(main):
            raise InputError(f"{path} must define main(run)")
        return main

    def shell(self, guest: Guest, _variables: str, /) -> int:
        return guest.ssh.interact("exec bash")


def cause_of(error: Exception, folder: Path | None) -> str:
    """Describe an exception. An unexpected one gets its place in the scenario's code."""
    if isinstance(error, Error):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if folder and Path(frame.filename).is_relative_to(folder)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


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
            raise InputError(f"{folder} is not a scenario: it has no {name}")
    return _scenario(folder, Table.read(folder / "scenario.toml", FORMAT))


def _scenario(folder: Path, table: Table) -> Scenario:
    table.allow_only(_KEYS)
    versions = tuple(map(str, table.values("tpm_versions")))
    if not set(versions) <= set(TPM_VERSIONS):
        raise table.error("tpm_versions", 'must list "1.2", "2.0" or both')
    if "name" not in table and not _NAME.fullmatch(folder.name):
        raise table.error("name", 'a VM cannot have the name of this folder: add name = "app"')
    guests = {name: _guest(one) for name, one in _named_tables(table.table("guests"))}
    if len(guests) > MAX_GUESTS:
        raise table.error("guests", f"a scenario has at most {MAX_GUESTS}")
    parameters = table.table("parameters")
    extensions = table.table("extensions")
    extensions.allow_only(versions)
    return Scenario(
        name=_name(table, "name", table.optional_text("name") or folder.name),
        folder=folder,
        summary=table.optional_text("summary") or "",
        tpm_versions=versions,
        packages=tuple(read_packages(table)),
        guests=guests or {"guest": GuestPlan()},
        parameters={name: _parameter(name, one) for name, one in _named_tables(parameters)},
        extensions={version: tuple(extensions.texts(version)) for version in versions},
        base=read_base(table),
        make_disk=table.optional_text("make_disk") or "",
    )


def read_base(table: Table) -> str:
    return table.choice("base", images.SUITES) if "base" in table else images.DEFAULT_BASE


def read_packages(table: Table) -> list[str]:
    packages = table.texts("packages")
    for package in packages:
        if not _PACKAGE.fullmatch(package):
            raise table.error("packages", f"{package!r} is not the name of a Debian package")
    return packages


def read_memory_mib(table: Table, default: int = Hardware.memory_mib) -> int:
    memory_mib = table.count("memory_mib", _MAX_MEMORY_MIB) if "memory_mib" in table else default
    if memory_mib < _MIN_MEMORY_MIB:
        raise table.error("memory_mib", f"must be at least {_MIN_MEMORY_MIB}, for a guest to boot")
    return memory_mib


def _guest(table: Table) -> GuestPlan:
    table.allow_only(
        ("memory_mib", "kernel_arguments", "prepare", "boot_loader", "uses_tpm", "powered_off")
    )
    plan = GuestPlan(
        memory_mib=read_memory_mib(table),
        kernel_arguments=table.optional_text("kernel_arguments") or "",
        prepare=table.optional_text("prepare") or "",
        boot_loader=table.optional_text("boot_loader") or "",
        uses_tpm=table.flag("uses_tpm", default=True),
        powered_off=table.flag("powered_off", default=False),
    )
    if plan.boot_loader and (plan.kernel_arguments or plan.prepare or plan.powered_off):
        raise table.error(
            "boot_loader",
            "rules out kernel_arguments and prepare, and powered_off: the loader passes the"
            " arguments, and the guest first boots in the run",
        )
    return plan


def _parameter(name: str, table: Table) -> Parameter:
    table.allow_only(("default", "help", "choices", "minimum", "maximum"))
    parameter = Parameter(
        name=name,
        default=table.value("default"),
        help=table.optional_text("help") or "",
        choices=tuple(table.values("choices")) if "choices" in table else (),
        minimum=table.signed_number("minimum") if "minimum" in table else -math.inf,
        maximum=table.signed_number("maximum") if "maximum" in table else math.inf,
    )
    with table.blamed("default"):
        parameter.parse(parameter.default)
    return parameter


def _named_tables(outer: Table) -> list[tuple[str, Table]]:
    return [(_name(outer, name, name), outer.table(name)) for name in outer]


def _name(table: Table, key: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise table.error(key, "a name has at most 40 letters, digits, _ . and -")
    return name
