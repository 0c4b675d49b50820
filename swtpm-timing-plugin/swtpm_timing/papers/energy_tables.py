"""Tables 1 and 3 of Aaraj et al.: time and energy of a software TPM, with RSA and with ECC."""

import hashlib
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from swtpm_timing import profiles
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.launch import compiler
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import store
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.scenarios.results import Result
from swtpm_timing.tpm import public_rsa, swtpm
from swtpm_timing.tpm.tpm12 import (
    WELL_KNOWN_SECRET,
    KeyBlob,
    Ordinal,
    Tpm12,
    Usage,
    key_template,
    sized,
)
from swtpm_timing.tpm.wire import u16, u32
from swtpm_timing.virt.lab import Lab

KINDS = ("rsa", "ecc")
USUAL_BITS = 2048
USUAL_DATA_BYTES = 20

_DATA = bytes(USUAL_DATA_BYTES)
_ONE_PCR = u16(3) + b"\0\x08\0"


_OPTIONS = Options(mode="account", variance="mean")
_PAPERS_NAMES = {"TPM_LoadKey2": "TPM_LoadKey"}


class Workload:
    """Runs the commands once on a swtpm, and keeps their work."""

    def __init__(self) -> None:
        with swtpm.started("1.2", profiles.find("instant")) as running:
            _send_all(Tpm12(running.connection))
            works = [replace(record.work, idle_ms=0.0) for record in running.trace]
        # The first of each, so that a later command's helpers do not replace it.
        self._works = {(work.command, work.variant): work for work in reversed(works)}

    def work(
        self, command: str, bits: int = USUAL_BITS, data_bytes: int = USUAL_DATA_BYTES
    ) -> Work:
        """Return a command's work, resized where libtpms refuses the size.

        It seals only under 2048 bits, and signs no more bytes than the key has.
        """
        variant = f"rsa{bits}"
        work = self._works.get((command, variant)) or self._works.get((command, ""))
        if not work:
            usual = self._works[command, f"rsa{USUAL_BITS}"]
            ops = {op.replace(str(USUAL_BITS), str(bits)): n for op, n in usual.ops.items()}
            work = replace(usual, variant=variant, ops=ops)
        return replace(work, in_bytes=work.in_bytes + data_bytes - USUAL_DATA_BYTES)


def _send_all(tpm: Tpm12) -> None:
    endorsement_key = tpm.create_endorsement_key()
    tpm.call(Ordinal.READ_PUBEK, _DATA)
    tpm.take_ownership(endorsement_key)
    tpm.call(Ordinal.GET_CAPABILITY, u32(5) + sized(u32(0x103)))  # the manufacturer
    tpm.get_random(USUAL_DATA_BYTES)
    tpm.extend(11, _DATA)
    tpm.pcr_read(11)
    tpm.unseal(tpm.srk, tpm.seal(tpm.srk, _DATA))
    _use_identity(tpm, endorsement_key)
    for bits in (2048, 1024, 512):
        signing = tpm.load_key(tpm.create_wrap_key(Usage.SIGNING, bits))
        tpm.sign(signing, _DATA)
        tpm.call(Ordinal.GET_PUB_KEY, handles=[signing.handle], sessions=[tpm.oiap()])
        tpm.call(Ordinal.EVICT_KEY, handles=[signing.handle])
        blob = tpm.create_wrap_key(Usage.BIND, bits)
        loaded = tpm.call(Ordinal.LOAD_KEY, blob.whole, [tpm.srk.handle], [tpm.oiap()])
        binding = replace(signing, handle=loaded.number(4))
        tpm.unbind(binding, blob.bind(b"x"))
        tpm.flush_key(binding)


def _use_identity(tpm: Tpm12, endorsement_key: bytes) -> None:
    sessions = [tpm.oiap(), tpm.osap()]
    parameters = sessions[1].hide(WELL_KNOWN_SECRET) + _DATA + key_template(Usage.IDENTITY)
    reply = tpm.call(Ordinal.MAKE_IDENTITY, parameters, sessions=sessions).rest
    blob = KeyBlob.parse(reply[: -len(sized(bytes(256)))])  # less the identity binding
    key = tpm.load_key(blob)
    aes_key = u32(6) + u16(1) + u16(16) + bytes(16)
    credential = public_rsa.tpm12_encrypt(
        endorsement_key, aes_key + hashlib.sha1(blob.public).digest()
    )
    tpm.call(Ordinal.ACTIVATE_IDENTITY, sized(credential), [key.handle], [tpm.oiap(), tpm.oiap()])
    tpm.call(Ordinal.QUOTE, _DATA + _ONE_PCR, [key.handle], [tpm.oiap()])
    tpm.call(Ordinal.QUOTE_2, _DATA + _ONE_PCR + b"\0", [key.handle], [tpm.oiap()])
    tpm.flush_key(key)


@dataclass(frozen=True)
class Row:
    """A row of the table for one kind of key. `figures` is short where the scan is unreadable."""

    command: str
    printed_bits: int | None
    printed_bytes: int | None
    figures: Sequence[float]

    @property
    def bits(self) -> int:
        return self.printed_bits or USUAL_BITS

    @property
    def data_bytes(self) -> int:
        return self.printed_bytes or USUAL_DATA_BYTES


def rows(kind: str) -> list[Row]:
    table = store.figures("aaraj-zaurus")["table_1"]
    return [Row(row["command"], row.get("bits"), row.get("data_bytes"), row[kind]) for row in table]


def is_modelled(row: Row, kind: str) -> bool:
    """tpm_init_data is no command; the meter cannot see the size of an evicted key; and the ECC
    key that the table sets beside RSA-512 is far stronger than it."""
    return not (
        row.command == "TPM_Init"
        or (row.command == "TPM_EvictKey" and row.bits != USUAL_BITS)
        or (kind == "ecc" and row.bits == 512)
    )


@dataclass(frozen=True)
class Cell:
    """A row of the table for one kind of key. None is unreadable there, or not modelled here."""

    command: str
    rsa_bits: int | None
    data_bytes: int | None
    profile: str
    paper_ms: float | None
    our_ms: float | None
    paper_mj: float | None
    our_mj: float | None


@dataclass(frozen=True)
class Ratio:
    """How many times less ECC takes than RSA, on average."""

    quantity: str
    paper: float
    ours: float
    ours_with_init: float


def cells() -> list[Cell]:
    workload = Workload()
    found = []
    for kind in KINDS:
        profile = profiles.find(f"zaurus-{kind}")
        pricer = compiler.pricer(profile, Options(variance="mean"))
        for row in rows(kind):
            paper_ms, paper_mj, *_ = (*row.figures, None, None)
            our_ms = our_mj = None
            if is_modelled(row, kind):
                charge = pricer.charge(workload.work(row.command, row.bits, row.data_bytes))
                our_ms, our_mj = charge.time_ms, charge.energy_mj
            place = row.command, row.printed_bits, row.printed_bytes, profile.name
            found.append(Cell(*place, paper_ms, our_ms, paper_mj, our_mj))
    return found


def ratios(table_1: Sequence[Cell]) -> list[Ratio]:
    """Average over the rows with no key or the largest, which is what gives the paper's figures.

    They include tpm_init_data, which is no command; `ours_with_init` borrows the paper's row.
    """
    rsa, ecc = (
        [c for c in table_1 if c.profile == f"zaurus-{kind}" and c.rsa_bits in (None, USUAL_BITS)]
        for kind in KINDS
    )
    published = store.figures("aaraj-zaurus")
    found = []
    for quantity, unit in (("time", "ms"), ("energy", "mj")):
        ours: list[float] = []
        borrowed: list[float] = []
        for pair in zip(rsa, ecc, strict=True):
            whose = "paper" if pair[0].our_ms is None else "our"
            slow, quick = (getattr(cell, f"{whose}_{unit}") for cell in pair)
            (ours if whose == "our" else borrowed).append(slow / quick)
        means = statistics.mean(ours), statistics.mean(ours + borrowed)
        found.append(Ratio(quantity, published[f"mean_{quantity}_ratio"], *means))
    return found


@dataclass(frozen=True)
class Application:
    """How to run a scenario as the paper does, and the phases that the paper's figure covers."""

    phases: Sequence[str]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    clients: int = 1


APPLICATIONS = {
    "trusted-boot": Application(
        ["measured-boot", "take-ownership"], {"baseline": False, "tamper": "nothing"}
    ),
    "sealed-storage": Application(["create-key", "seal"]),
    "voip": Application(
        ["enrol", "create-key", "register", "attest-call", "session-key", "call"],
        {"seconds": 2},
        clients=2,
    ),
    "ssl-attestation": Application(["enrol", "measure", "sessions"], {"sessions": 1, "clients": 1}),
}


@dataclass
class Use:
    """Of one command."""

    count: float = 0
    time_ms: float = 0.0
    energy_mj: float = 0.0


@dataclass(frozen=True)
class Difference:
    command: str
    paper_count: float
    our_count: float
    more_ms: float
    more_mj: float


@dataclass(frozen=True)
class Comparison:
    """One application under one profile.

    `differences` add up to ours less the paper's, but for `residue_ms` and `residue_mj`: what the
    paper's total has over the sum of the commands that it lists.
    """

    application: str
    profile: str
    paper_ms: float
    our_ms: float
    paper_mj: float
    our_mj: float
    differences: list[Difference]
    residue_ms: float
    residue_mj: float


def run(lab: Lab, names: Iterable[str], progress: Progress = quiet) -> Iterator[Comparison]:
    workload = Workload()
    for name in names:
        for kind in KINDS:
            parameters = APPLICATIONS[name].parameters
            plan = runner.plan(definition.find(name), f"zaurus-{kind}", "1.2", parameters, _OPTIONS)
            yield compare(runner.execute(lab, plan, progress=progress), workload)


def compare(result: Result, workload: Workload) -> Comparison:
    assert result.profile, "a run on stock swtpm has no charges"
    published = _table_3()["applications"][result.scenario]
    paper_ms, paper_mj = published[result.profile.removeprefix("zaurus-")]
    theirs, ours = _papers_uses(published, result.profile, workload), _our_uses(result)
    differences = []
    for command in theirs | ours:
        old, new = theirs.get(command, Use()), ours.get(command, Use())
        more = new.time_ms - old.time_ms, new.energy_mj - old.energy_mj
        differences.append(Difference(command, old.count, new.count, *more))
    return Comparison(
        result.scenario,
        result.profile,
        paper_ms,
        sum(use.time_ms for use in ours.values()),
        paper_mj,
        sum(use.energy_mj for use in ours.values()),
        sorted(differences, key=lambda difference: -abs(difference.more_ms)),
        paper_ms - sum(use.time_ms for use in theirs.values()),
        paper_mj - sum(use.energy_mj for use in theirs.values()),
    )


def mean_ratios(comparisons: Sequence[Comparison]) -> dict[str, dict[str, float]]:
    """Return how many times less ECC takes, with each application weighted as the paper does."""
    found = {(one.application, one.profile): one for one in comparisons}
    published = _table_3()
    ratios = {}
    for quantity, figure in (("time", "our_ms"), ("energy", "our_mj")):
        each = [
            getattr(found[name, "zaurus-rsa"], figure) / getattr(found[name, "zaurus-ecc"], figure)
            for name in APPLICATIONS
        ]
        weights = [published["applications"][name]["rows"] for name in APPLICATIONS]
        ours = statistics.fmean(each, weights)
        ratios[quantity] = {"paper": published[f"mean_{quantity}_ratio"], "ours": ours}
    return ratios


def _table_3() -> Any:
    return store.figures("aaraj-zaurus")["table_3"]


def _papers_uses(published: Any, profile: str, workload: Workload) -> dict[str, Use]:
    pricer = compiler.pricer(profiles.find(profile), _OPTIONS)
    uses = {}
    for command, count in published["commands"].items():
        # The price is a straight line in the data, so pieces of the mean size cost as much.
        size = published["sealed_bytes"] // count if command == "TPM_Seal" else USUAL_DATA_BYTES
        charge = pricer.charge(workload.work(command, data_bytes=size))
        uses[command] = Use(count, count * charge.time_ms, count * charge.energy_mj)
    return uses


def _our_uses(result: Result) -> dict[str, Use]:
    application = APPLICATIONS[result.scenario]
    uses: dict[str, Use] = {}
    for tpm in (result.phase(name).tpm for name in application.phases):
        for row in tpm.commands if tpm else []:
            use = uses.setdefault(_PAPERS_NAMES.get(row.command, row.command), Use())
            use.count += row.count / application.clients
            use.time_ms += row.charged_ms / application.clients
            use.energy_mj += (row.charged_mj or 0) / application.clients
    return uses
