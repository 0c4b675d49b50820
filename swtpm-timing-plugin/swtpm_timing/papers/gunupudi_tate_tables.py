"""Gunupudi and Tate's tables: eight commands on four TPM 1.2 chips, and the TPM oracle."""

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swtpm_timing import profiles, traces
from swtpm_timing.errors import Error
from swtpm_timing.measuring.workloads import tpm12_steps
from swtpm_timing.options import Options
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs import oracle, oracle2
from swtpm_timing.profiles import store
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Ordinal, Tpm12, sized

# Table I is rounded (0.7 ms), and libtpms hashes two blocks more than the paper's formulas for two
# of the commands (1.2 ms on the slowest hash engine).
MODEL_TOLERANCE_MS = 2.5
REAL_TOLERANCE_MS = 1.0
REAL_TOLERANCE_SHARE = 0.01


PROFILE = "infineon-1.2-paper"
TOLERANCE_MS = 5.0

_QUERY = bytes(128)
_QUERY_BLOCKS = 6  # as the paper counts them


@dataclass(frozen=True)
class CommandCell:
    """One command on one chip: the paper's three times, and ours under the chip's two profiles."""

    chip: str
    command: str
    real_ms: float
    model_ms: float
    simulator_ms: float
    paper_profile_ms: float
    full_profile_ms: float

    @property
    def model_error_ms(self) -> float:
        return self.paper_profile_ms - self.model_ms

    @property
    def real_error_ms(self) -> float:
        return self.full_profile_ms - self.real_ms

    @property
    def holds(self) -> bool:
        real_tolerance_ms = max(REAL_TOLERANCE_MS, REAL_TOLERANCE_SHARE * self.real_ms)
        return (
            abs(self.model_error_ms) <= MODEL_TOLERANCE_MS
            and abs(self.real_error_ms) <= real_tolerance_ms
        )


def measure_commands(mode: str = "delay", repeats: int = 5) -> list[CommandCell]:
    """Return median times at the client or, in account mode, the charged times."""
    chips = store.figures("gunupudi-tate-2010")
    names = [f"{chip}-1.2{suffix}" for chip in chips for suffix in ("-paper", "")]
    # The pool is left last, so that an interrupt ends the TPMs that its threads are waiting for.
    with ThreadPoolExecutor(len(names)) as pool, ExitStack() as stack:
        stock = stack.enter_context(swtpm.started("1.2"))
        material = tpm12_steps.Material.create(Tpm12.owned(stock.connection))
        timed = [
            stack.enter_context(
                swtpm.started("1.2", profiles.find(name), Options(mode=mode), state=stock.state)
            )
            for name in names
        ]
        results = pool.map(lambda one: _time_commands(one, material, repeats), timed)
        times = dict(zip(names, results, strict=True))
    return [
        CommandCell(
            chip,
            command,
            **figures,
            paper_profile_ms=times[f"{chip}-1.2-paper"][command],
            full_profile_ms=times[f"{chip}-1.2"][command],
        )
        for chip, commands in chips.items()
        for command, figures in commands.items()
    ]


def _time_commands(
    timed: swtpm.Swtpm, material: tpm12_steps.Material, repeats: int
) -> dict[str, float]:
    tpm = Tpm12(timed.connection)
    keys = tpm.load_key(material.signing), tpm.load_key(material.binding)
    commands = tpm12_steps.paper_commands(tpm, material, *keys)
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, send in commands.items():
            send()
            samples[name].append(timed.connection.last_ms)
    if timed.trace.options.mode == "account":
        return {r.command: r.charged_ms for r in timed.trace if r.command in commands}
    return {name: statistics.median(times) for name, times in samples.items()}


@dataclass(frozen=True)
class CommandRow:
    paper_name: str
    command: str
    model_ms: float
    simulator_ms: float
    our_ms: float


@dataclass(frozen=True)
class Total:
    """`our_ms` sums the paper's seven commands; `tpm2_ms` all that the TPM 2.0 was sent."""

    name: str
    paper_ms: float
    our_ms: float
    tpm2_ms: float | None


@dataclass(frozen=True)
class Overhead:
    """What an application spends beside the seven commands. The paper's is for two parties."""

    role: str
    whose: str
    other_commands_ms: float
    host_ms: float
    whole_ms: float


@dataclass(frozen=True)
class Result:
    parties: int
    mode: str
    tpm2_profile: str
    commands: list[CommandRow]
    totals: list[Total]
    overheads: list[Overhead]


@dataclass(frozen=True)
class _Step:
    records: list[traces.Record]
    host_ms: float


def measure(parties: int, mode: str, tpm2_profile: str) -> Result:
    """Run the protocol on separate TPMs. In delay mode, times are those that swtpm delivered."""
    paper = store.figures("gunupudi-tate-oracle")
    options = Options(mode=mode, variance="mean")
    chip2 = profiles.load(tpm2_profile)
    chip2.require_version("2.0")
    with ExitStack() as stack:
        owned = stack.enter_context(designs.owned_state())
        tpms = [_enrolled(stack, owned, options) for _ in range(parties)]
        steps = _share(tpms, oracle.Party)
        hashing_ms = _bulk_hashing_ms(owned)
    with ExitStack() as stack:
        tpms = [
            stack.enter_context(swtpm.started("2.0", chip2, designs.ACCOUNT))
            for _ in range(parties)
        ]
        steps2 = _share(tpms, oracle2.Party)

    def ms(record: traces.Record) -> float:
        return record.delivered_ms if mode == "delay" else record.charged_ms

    def total(name: str, paper_ms: float, **weights: float) -> Total:
        counted = [*paper["commands"], "TPM_HMAC"]
        ours = [
            w * ms(r) for s, w in weights.items() for r in steps[s].records if r.command in counted
        ]
        tpm2 = [w * r.charged_ms for s, w in weights.items() for r in steps2[s].records]
        return Total(name, paper_ms, sum(ours), sum(tpm2))

    def overhead(role: str, *names: str) -> list[Overhead]:
        records = [record for name in names for record in steps[name].records]
        others_ms = sum(ms(one) for one in records if one.command not in paper["commands"])
        host_ms = sum(steps[name].host_ms for name in names)
        ours = Overhead(role, "ours", others_ms, host_ms, sum(map(ms, records)) + host_ms)
        return [Overhead(role, "paper", **paper["application"][role]), ours]

    latest = {record.command: ms(record) for step in steps.values() for record in step.records}
    fixed_ms, each_ms = paper["source_fixed_ms"], paper["source_per_party_ms"]
    return Result(
        parties,
        mode,
        chip2.name,
        [
            CommandRow(command=name, our_ms=latest[name], **figures)
            for name, figures in paper["commands"].items()
        ],
        [
            total("source: constant", fixed_ms, create=1, export=-1 / (parties - 1)),
            total("source: for each party", each_ms, export=1 / (parties - 1)),
            total(f"source: {parties} parties", fixed_ms + each_ms * parties, create=1, export=1),
            total("destination", paper["destination_ms"], install=1),
            total("query: TPM_HMAC", paper["query_ms"], query=1),
            Total("query: the paper's estimate", paper["query_ms"], hashing_ms, None),
        ],
        overhead("source", "create", "export") + overhead("destination", "install"),
    )


def _enrolled(stack: ExitStack, owned: Path, options: Options) -> swtpm.Swtpm:
    """Start a timed TPM whose keys were made at the host's speed."""
    with designs.untimed("1.2", ["oracle"], owned) as factory:
        oracle.Party(factory.connection)
        chip = profiles.find(PROFILE)
        timed = swtpm.started("1.2", chip, options, extensions=["oracle"], state=factory.state)
        return stack.enter_context(timed)


def _share(
    tpms: Sequence[swtpm.Swtpm], party: type[oracle.Party] | type[oracle2.Party]
) -> dict[str, _Step]:
    """Return the source's steps and the last destination's."""
    links = [designs.Stepper(tpm.connection) for tpm in tpms]
    everyone: list[Any] = [party(link) for link in links]
    members, nonce = [one.member for one in everyone], os.urandom(20)
    with links[0].step() as create:
        key = everyone[0].create(members, nonce)
    with links[0].step() as export:
        blobs = [everyone[0].export(key, members, member) for member in members[1:]]
    expected = everyone[0].query(key.handle, _QUERY)
    for link, destination, blob in zip(links[1:], everyone[1:], blobs, strict=True):
        with link.step() as install:
            handle = destination.install(key, members, nonce, blob)
        with link.step() as query:
            if destination.query(handle, _QUERY) != expected:
                raise Error("two TPMs do not compute the same function")
    first, last = tpms[0].records(), tpms[-1].records()
    steps = {
        "create": (first, create),
        "export": (first, export),
        "install": (last, install),
        "query": (last, query),
    }
    return {
        name: _Step(records[step.commands], step.elapsed_ms - step.tpm_ms)
        for name, (records, step) in steps.items()
    }


def _bulk_hashing_ms(owned: Path) -> float:
    """Estimate a query as the paper does, from the time that TPM_SHA1Update takes for a block."""
    blocks = 16
    with swtpm.started("1.2", profiles.find("infineon-1.2"), designs.ACCOUNT, state=owned) as timed:
        tpm = Tpm12(timed.connection)
        tpm.call(Ordinal.SHA1_START)
        tpm.call(Ordinal.SHA1_UPDATE, sized(bytes(64 * blocks)))
        return timed.records()[-1].charged_ms / blocks * _QUERY_BLOCKS
