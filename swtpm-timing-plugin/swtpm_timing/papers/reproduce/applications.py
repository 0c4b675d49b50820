"""Table 3 of Aaraj et al.: what the TPM costs four applications, with RSA and with ECC."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from swtpm_timing import profiles
from swtpm_timing._support import measurements
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.measuring.fitting import zaurus
from swtpm_timing.measuring.zaurus_commands import USUAL_DATA_BYTES, Workload
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.scenarios.results import Result
from swtpm_timing.virt.lab import Lab

_OPTIONS = Options(mode="account", variance="mean")
_PAPERS_NAMES = {"TPM_LoadKey2": "TPM_LoadKey"}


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
        for kind in zaurus.KINDS:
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
    return measurements.figures("aaraj-zaurus")["table_3"]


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
