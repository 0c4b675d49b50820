"""A report's tables, the same in the terminal, in Markdown and on the page."""

from collections.abc import Sequence
from dataclasses import dataclass

from swtpm_timing.pricing import BASES
from swtpm_timing.scenarios.boot_phases import IMA_FOLDERS
from swtpm_timing.studies.checks import Check
from swtpm_timing.studies.reports import Report, Section
from swtpm_timing.studies.reports.series import CONFIDENCE, Estimate, Series, Tpm
from swtpm_timing.studies.results import STOCK
from swtpm_timing.traces import ranges
from swtpm_timing.traces.repricing import Rank

FIRST_FINDINGS = 3
LEGEND = (
    "Figures are means for one run of the trusted phases, and ± gives a"
    f" {CONFIDENCE:.0%} confidence interval over the repeats. Charged is the chip's time, which"
    " does not depend on the host. A range is for the real chip's mean."
    f" {ranges.how_often()} Guest is the time spent outside the TPM. Overhead is the time"
    " elapsed beyond stock swtpm's, where the repeats can tell it from noise."
)


@dataclass
class Table:
    """The first `labels` columns hold words, and the others figures. Empty ones are left out."""

    headers: Sequence[str]
    rows: list[list[str]]
    labels: int = 1

    def __post_init__(self) -> None:
        kept = [at for at in range(len(self.headers)) if {row[at] for row in self.rows} - {"-", ""}]
        self.labels = sum(at < self.labels for at in kept)
        self.headers = [self.headers[at] for at in kept]
        self.rows = [[row[at] for at in kept] for row in self.rows]

    @property
    def alignments(self) -> list[str]:
        return ["left" if at < self.labels else "right" for at in range(len(self.headers))]


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:z,.1f}"


def _count(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}".removesuffix(".0")


def _estimate(value: Estimate | None, form: str = "z,.0f") -> str:
    if value is None:
        return "-"
    return f"{value.mean:{form}}" + ("" if value.margin is None else f" ± {value.margin:{form}}")


def _share(part: float, whole: float) -> str:
    return f"{part / whole:z.0%}" if whole else "-"


def answer(section: Section) -> Table:
    """Each chip's time for each trusted phase that uses the TPM, with its range."""
    timed = [(row.profile or "", row.tpm, row.phases) for row in section.series if row.tpm]
    used = (one for _, _, rows in timed for one in rows if one.kind == "trusted" and one.count)
    names = list(dict.fromkeys(one.name for one in used))
    rows = []
    for name in names if names[1:] else ():
        own = [next((one for one in phases if one.name == name), None) for _, _, phases in timed]
        ends = [one and (one.expected_ms, one.charged_low_ms, one.charged_high_ms) for one in own]
        rows.append([name, *(_with_range(*one) if one else "-" for one in ends)])
    totals = ((tpm.expected_ms, tpm.charged_low_ms, tpm.charged_high_ms) for _, tpm, _ in timed)
    rows.append(["total", *(_with_range(*one) for one in totals)])
    return Table(["TPM time, ms", *(name for name, _, _ in timed)], rows if timed else [])


def ceilings(section: Section) -> Table:
    """For each phase that counts its operations, what one takes and how many the TPM allows."""
    rows = []
    for series in section.series:
        for one in series.phases:
            if one.operations and one.expected_ms:
                ends = one.expected_ms, one.charged_low_ms or 0, one.charged_high_ms or 0
                each = _with_range(*(ms / one.operations for ms in ends))
                rate = ranges.ceiling(one.operations, *ends) or "-"
                rows.append([one.name, series.profile or "", each, rate])
    order = list(dict.fromkeys(row[0] for row in rows))
    rows.sort(key=lambda row: order.index(row[0]))
    return Table(("operations in", "profile", "TPM ms each", "most a second"), rows, labels=2)


def later(section: Section) -> list[str]:
    """Say by how much each chip delays a boot: from what nothing overlaps, to all its time."""
    texts = []
    for series in section.series:
        if series.tpm and (own := [row for row in series.phases if row.critical_ms is not None]):
            low_ms = sum(row.charged_low_ms or 0 for row in own if row.critical_ms)
            high_ms = sum(row.charged_high_ms or 0 for row in own)
            shown = ranges.shown(low_ms / 1000, high_ms / 1000)
            texts.append(f"With {series.profile}, a real machine would be ready {shown} s later.")
    return texts


def _with_range(ms: float | None, low_ms: float | None, high_ms: float | None) -> str:
    return f"{ranges.about(ms or 0)} ({ranges.shown(low_ms or 0, high_ms or 0)})"


def first_findings(section: Section) -> list[str]:
    texts = [finding.text for finding in section.findings[:FIRST_FINDINGS]]
    return [*later(section), *filter(None, [section.main_cost]), *texts]


def overview(section: Section) -> Table:
    energy = any(row.tpm and row.tpm.charged_mj is not None for row in section.series)
    headers = ["profile", "runs", "commands", "charged ms", *(["mJ"] if energy else [])]
    headers += ["guest ms", "elapsed ms", "overhead ms", *BASES]
    rows = []
    for row in section.series:
        tpm = row.tpm
        rows.append(
            [
                *(row.profile or STOCK, str(row.repeats), _count(tpm.count if tpm else None)),
                _estimate(tpm.charged_ms if tpm else None),
                *([_ms(tpm.charged_mj if tpm else None)] if energy else []),
                f"{tpm.other_ms:,.0f}" if tpm else "-",
                *(_estimate(row.elapsed_ms), _estimate(row.overhead_ms)),
                *(_share(tpm.basis_ms[one], tpm.charged_ms.mean) if tpm else "-" for one in BASES),
            ]
        )
    return Table(headers, rows)


def phases(series: Series) -> Table:
    return Table(
        ("phase", "kind", "commands", "charged ms", "guest ms", "elapsed ms"),
        [
            [
                *(row.name, row.kind, _count(row.count)),
                *(_ms(row.charged_ms), _ms(row.other_ms), _ms(row.elapsed_ms)),
            ]
            for row in series.phases
        ],
        labels=2,
    )


def boot(section: Section) -> Table:
    """For each chip, a boot's phases and the units in them. Other workloads get no rows."""
    rows = []
    for series in (one for one in section.series if one.tpm):
        own = [row for row in series.phases if row.critical_ms is not None]
        for number, row in enumerate(own):
            figures = _count(row.count), _ms(row.charged_ms)
            chip = "" if number else series.profile or ""
            rows.append([chip, row.name, "", *figures, f"{row.other_ms or 0:,.0f}"])
            for unit in row.units:
                figures = _count(unit.count), _ms(unit.charged_ms)
                rows.append(["", "", unit.name or "not known", *figures, ""])
    headers = ("profile", "phase", "sent by", "commands", "charged ms", "guest ms")
    return Table(headers, rows, labels=3)


def commands(tpm: Tpm) -> Table:
    energy = tpm.charged_mj is not None
    return Table(
        (
            "command",
            "basis",
            "calls",
            "charged ms",
            "share",
            "longest ms",
            *["mJ"] * energy,
            "real chip ms",
        ),
        [
            [
                *(row.command, row.basis, _count(row.count), _ms(row.charged_ms)),
                *(_share(row.charged_ms, tpm.charged_ms.mean), _ms(row.max_ms)),
                *[_ms(row.charged_mj)] * energy,
                ranges.shown(row.charged_low_ms, row.charged_high_ms),
            ]
            for row in tpm.commands
        ],
        labels=2,
    )


def metrics(section: Section) -> Table:
    names = {name: None for row in section.series for name in row.metrics if name != IMA_FOLDERS}
    rows = [
        [name]
        + [
            value if isinstance(value, str) else _estimate(value, _form(value))
            for value in (row.metrics.get(name) for row in section.series)
        ]
        for name in names
    ]
    return Table(["metric", *(row.profile or STOCK for row in section.series)], rows)


def _form(value: Estimate | None) -> str:
    is_whole = value and ((value.mean % 1 == 0 and not value.margin) or abs(value.mean) >= 100)
    return "z,.0f" if is_whole else "z,.2f"


def ranking(section: Section) -> Table:
    energy = any(rank.energy_mj is not None for rank in section.ranking)
    return Table(
        (
            "rank",
            "profile",
            "mean ms",
            "worst ms",
            "assumed",
            *["mJ"] * energy,
            "real chip ms",
            "overlaps with",
            f"most a second in {section.counted_phase}",
        ),
        [
            [
                *(str(number), rank.profile, _ms(rank.mean_ms), _ms(rank.worst_ms)),
                *(_share(rank.assumed_ms, rank.mean_ms), *[_ms(rank.energy_mj)] * energy),
                *(ranges.shown(rank.charged_low_ms, rank.charged_high_ms), _ties(rank, section)),
                _ceiling(section.ceilings.get(rank.profile)),
            ]
            for number, rank in enumerate(section.ranking, 1)
        ],
        labels=2,
    )


def _ceiling(each: Rank | None) -> str:
    return (
        each and ranges.ceiling(1, each.mean_ms, each.charged_low_ms, each.charged_high_ms)
    ) or "-"


def _ties(rank: Rank, section: Section) -> str:
    """Return the first and the last of the ranks whose ranges overlap this one's."""
    alike = [
        number
        for number, other in enumerate(section.ranking, 1)
        if other.charged_low_ms <= rank.charged_high_ms
        and rank.charged_low_ms <= other.charged_high_ms
    ]
    return f"ranks {alike[0]} to {alike[-1]}" if alike[1:] else "-"


def verdicts(checks: Sequence[Check]) -> Table:
    rows = [
        [
            "FAILED" if check.verdict == "failed" else check.verdict,
            *(check.subject, check.name, check.detail.partition("\n")[0]),
        ]
        for check in checks
    ]
    return Table(("verdict", "of", "check", "found"), rows, labels=4)


def provenance(report: Report) -> Table:
    """One row for the repeats that differ in nothing but the seed."""
    seeds: dict[tuple[str, ...], list[str]] = {}
    for one in report.cells:
        cell = one.cell
        digest = (cell.profile_digest or "-").removeprefix("sha256:")
        key = (
            *(str(cell.workload), cell.profile or STOCK, digest[:12], one.image_digest[:12]),
            *(one.accelerator, one.host),
            ", ".join(f"{name} {version}" for name, version in one.versions.items()),
        )
        seeds.setdefault(key, []).extend([str(cell.options.seed)] if cell.profile else [])
    headers = ("workload", "profile", "seeds", "digest", "image", "CPU", "host", "versions")
    rows = [[*key[:2], ", ".join(own) or "-", *key[2:]] for key, own in seeds.items()]
    return Table(headers, rows, labels=len(headers))
