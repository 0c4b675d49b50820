"""Reads a profile in TOML."""

import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from swtpm_timing._support.formats import Table
from swtpm_timing._support.paths import MLDSA_LIBRARIES
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.pricing import BASES, COMMANDS, OPS, TPM_VERSIONS, Work, spelling_of, version_of
from swtpm_timing.profiles import gaps, spreads
from swtpm_timing.profiles.model import CommandTime, Cost, Memory, Profile
from swtpm_timing.profiles.persona import read_persona

FORMAT = 1
MAX_POOL_PRIMES = 1024
MAX_QUANTILES = 200
LABELS = ("vendor", "model", "firmware", "description")

_WORK_OPS = [op for op in OPS if op not in ("command", "in_byte", "out_byte")]
_HEAD_KEYS = (
    "format",
    "extends",
    "tpm_version",
    *LABELS,
    "ram_bytes",
    "inflated_ms",
    "mldsa_variant",
    "what_if",
)
_KEYS = (*_HEAD_KEYS, "sources", "costs", "commands", "memory", "persona")
_FIGURE_KEYS = ("time_ms", "energy_mj", "quantiles_ms", "basis", "source")
_KEYGEN_KEYS = ("distribution", "pool_primes")
_COMMAND_KEYS = ("command", "variant", "in_bytes", "out_bytes", "ops", "in_byte_ms", "in_byte_mj")


def read(path: Path, resolve: Callable[[str], Profile]) -> Profile:
    """Read a profile; `resolve` returns the profile that its `extends` names."""
    file = Table.read(path, FORMAT)
    file.allow_only(_KEYS)
    parent = resolve(file.text("extends")) if "extends" in file else None
    base = parent or Profile(path.stem, {})
    sources = _sources(file.table("sources"))
    tpm_version = _tpm_version(file, base)
    labels = {key: file.optional_text(key) or getattr(base, key) for key in LABELS}
    profile = Profile(
        name=path.stem,
        costs={**base.costs, **_costs(file.table("costs"), sources)},
        commands={**base.commands, **_commands(file, sources, tpm_version)},
        tpm_version=tpm_version,
        path=path,
        what_if=file.flag("what_if", default=False),
        parent=parent,
        memory={**base.memory, **_memory(file.table("memory"), sources)},
        ram_bytes=file.count("ram_bytes") if "ram_bytes" in file else base.ram_bytes,
        inflated_ms=file.number("inflated_ms") if "inflated_ms" in file else base.inflated_ms,
        mldsa_variant=file.choice("mldsa_variant", MLDSA_LIBRARIES)
        if "mldsa_variant" in file
        else base.mldsa_variant,
        persona=read_persona(
            file.table("persona"), base.persona, lambda entry: _source(entry, sources)
        ),
        **labels,
    )
    if profile.persona and tpm_version == "1.2":
        raise file.error("persona", "only a TPM 2.0 can have one")
    for choices in gaps.REQUIRED:
        if not profile.costs.keys() & choices:
            raise file.error(f"costs.{choices[0]}", "missing; state it, or extend a profile")
    _check_energy(profile)
    return profile


def _sources(table: Table) -> dict[str, str]:
    """A top-level key that is typed below [sources] would silently become a source."""
    for key in table:
        if key in _HEAD_KEYS:
            raise table.error(key, "move it above the first [table], or rename this source")
    return {key: table.text(key) for key in table}


def _tpm_version(file: Table, base: Profile) -> str | None:
    if "tpm_version" not in file:
        return base.tpm_version
    version = file.choice("tpm_version", TPM_VERSIONS)
    if base.tpm_version not in (None, version):
        raise file.error(
            "tpm_version", f"is {version}, but {base.name} is a TPM {base.tpm_version}"
        )
    return version


def _costs(table: Table, sources: Mapping[str, str]) -> dict[str, Cost]:
    table.allow_only(OPS)
    costs = {}
    for op in table:
        entry = table.table(op)
        makes_key = op.startswith(("rsa_keygen", "rsa_derive"))
        retry_keys = ("min_ms",) if op.startswith("mldsa_sign") else ()
        entry.allow_only(_FIGURE_KEYS + retry_keys + (_KEYGEN_KEYS if makes_key else ()))
        costs[op] = _cost(entry, sources)
        if costs[op].pool_primes and op.startswith("rsa_derive"):
            raise entry.error("pool_primes", "a primary key never comes from a pool")
        if costs[op].quantiles_ms and op.endswith(("_byte", "_block")):
            raise entry.error("quantiles_ms", "a rate cannot vary; give them for a command")
        if "min_ms" in entry:
            costs[op] = _with_attempts(entry, costs[op])
    return costs


def _with_attempts(entry: Table, cost: Cost) -> Cost:
    if cost.quantiles_ms:
        raise entry.error("quantiles_ms", "give either these or min_ms")
    if entry.number("min_ms") > cost.time_ms:
        raise entry.error("min_ms", "is the time of one attempt, and must not exceed time_ms")
    return spreads.with_attempts(cost, entry.number("min_ms"))


def _memory(table: Table, sources: Mapping[str, str]) -> dict[str, Memory]:
    table.allow_only(_WORK_OPS)
    memory = {}
    for op in table:
        entry = table.table(op)
        entry.allow_only(("size_bytes", "basis", "source"))
        source = _source(entry, sources)
        memory[op] = Memory(entry.count("size_bytes"), entry.choice("basis", BASES), source)
    return memory


def _commands(
    file: Table, sources: Mapping[str, str], tpm_version: str | None
) -> dict[tuple[str, str], CommandTime]:
    commands = {}
    for entry in file.tables("commands"):
        entry.allow_only(_COMMAND_KEYS + _FIGURE_KEYS)
        time = CommandTime(
            _work(entry, tpm_version),
            _cost(entry, sources),
            entry.optional_number("in_byte_ms") or 0.0,
            entry.optional_number("in_byte_mj") or 0.0,
        )
        if time.in_byte_mj and time.cost.energy_mj is None:
            raise entry.error("in_byte_mj", "needs energy_mj")
        if time.key in commands:
            raise entry.error("command", f"{' '.join(time.key).strip()} is given twice")
        commands[time.key] = time
    return commands


def _work(entry: Table, tpm_version: str | None) -> Work:
    given = entry.text("command").strip()
    if not (command := spelling_of(given)):
        raise entry.error("command", f"unknown command {given}{suggestion(given, COMMANDS)}")
    if tpm_version and version_of(command) != tpm_version:
        raise entry.error("command", f"{command} is no command of TPM {tpm_version}")
    variant = entry.optional_text("variant") or ""
    if not re.fullmatch(r"([a-z0-9]{1,16}(:[a-z0-9]{1,16}){0,2})?", variant):
        raise entry.error("variant", f"must read as in a trace, like rsa2048:oaep, not {variant!r}")
    ops = entry.table("ops")
    ops.allow_only(_WORK_OPS)
    counts = {op: ops.count(op) for op in ops}
    return Work(command, entry.count("in_bytes"), entry.count("out_bytes"), counts, variant)


def _cost(entry: Table, sources: Mapping[str, str]) -> Cost:
    time_ms = entry.number("time_ms")
    prime_search = "distribution" in entry and bool(entry.choice("distribution", ["prime-search"]))
    if prime_search and "quantiles_ms" in entry:
        raise entry.error("quantiles_ms", "give either these or a distribution")
    if "pool_primes" in entry and not prime_search:
        raise entry.error("pool_primes", 'needs distribution = "prime-search"')
    source = _source(entry, sources)
    return Cost(
        time_ms=time_ms,
        basis=entry.choice("basis", BASES),
        source=source,
        energy_mj=entry.optional_number("energy_mj"),
        quantiles_ms=_quantiles(entry, time_ms) if "quantiles_ms" in entry else {},
        prime_search=prime_search,
        pool_primes=entry.count("pool_primes", MAX_POOL_PRIMES) if "pool_primes" in entry else 0,
    )


def _source(entry: Table, sources: Mapping[str, str]) -> str:
    text = entry.text("source")
    return sources.get(text, text)


def _quantiles(entry: Table, mean_ms: float) -> dict[float, float]:
    table = entry.table("quantiles_ms")
    quantiles = {}
    for key in table:
        if not re.fullmatch(r"p(100|\d\d?(\.\d{1,4})?)", key):
            raise table.error(key, "unknown key; percentiles read p0 to p100")
        if float(key[1:]) in quantiles:
            raise table.error(key, "this percentile is given twice")
        quantiles[float(key[1:])] = table.number(key)
    quantiles = dict(sorted(quantiles.items()))
    if not {0, 100} <= quantiles.keys() or len(quantiles) > MAX_QUANTILES:
        raise entry.error("quantiles_ms", f"needs p0, p100, and at most {MAX_QUANTILES} in all")
    for low, high in itertools.pairwise(quantiles):
        if quantiles[high] < quantiles[low]:
            raise table.error(f"p{high:g}", f"is less than p{low:g}")
    if not quantiles[0] <= mean_ms <= quantiles[100] or mean_ms < quantiles[100] / 1e9:
        raise entry.error("time_ms", "is the mean, and must lie between p0 and p100")
    return quantiles


def _check_energy(profile: Profile) -> None:
    figures = {f"costs.{op}": cost for op, cost in profile.costs.items()}
    figures |= {" ".join(key).strip(): time.cost for key, time in profile.commands.items()}
    for place, cost in figures.items():
        if (cost.energy_mj is not None) != profile.has_energy:
            raise InputError(
                f"{profile.path}: {place}: energy_mj must be given for every cost or for none"
            )
