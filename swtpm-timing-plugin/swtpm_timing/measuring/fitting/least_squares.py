"""Finds the cost of each op from the times of whole commands.

The unknowns are logarithms, so no cost is negative. Errors are relative, so a signature does not
drown a hash, and large ones count linearly, so one quirk does not bend the rest. Many ops always
come together (a byte that is hashed is first sent), and the times cannot tell them apart; each op
is therefore tied loosely to a similar one, which decides only what the times leave open.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from swtpm_timing.measuring.fitting.observations import Observation
from swtpm_timing.pricing import OPS
from swtpm_timing.profiles import gaps

Vector = NDArray[np.float64]

Merged = Mapping[str, tuple[str, float]]
"""Ops that get no cost of their own: each counts as so many of another."""

# How far a command is expected to lie from the sum of its work, and two sizes of one command
# from each other. The driver's polling adds a share of the quickest command's time to both.
_BETWEEN_COMMANDS = 0.05
_WITHIN_COMMAND = 0.005
_POLLING = 1.0

# Masking for OAEP runs up to 100 times slower than TPM2_Hash on one chip: it says little of either.
_OAEP_SLACK = 20
# Most untimed commands rest on these two: what an empty command costs, and wrapping an object.
_ANCHORS = (("TPM2_GetRandom", ""), ("TPM2_Create", "keyedhash"))
_ANCHOR_SLACK = 0.1
# A command that fails gets no correction, so the costs alone must give its time.
_FAILURE_SLACK = 0.01

_LEAST_MS = 1e-4
_SPARE_ROWS = 3
_CLOSE_MISFIT = 0.05
_LEAST_MISFIT = 0.002

HMAC_PER_COMMAND = 0.6
"""An HMAC against an empty command: the median of TPMScan's firmware versions."""

# An op, the op it is tied to, their expected ratio, and by what factor that may well be off.
_TIES = (
    ("in_byte", "command", 1 / 1000, 3),
    ("out_byte", "in_byte", 1, 2),
    ("sha256_block", "in_byte", 16, 3),
    ("sha1_block", "sha256_block", 1, 1.3),
    ("sha1_block", "in_byte", 16, 3),
    ("sha384_block", "sha256_block", 2, 1.5),
    ("sha512_block", "sha256_block", 2, 2),
    ("cipher_block", "sha256_block", 1 / 4, 2),
    ("cipher_block", "in_byte", 4, 3),
    ("hmac", "command", HMAC_PER_COMMAND, 10),
)
_LOOSE = 30


@dataclass(frozen=True)
class _Row:
    counts: Mapping[str, float]
    time_ms: float
    slack_ms: float


def solve(groups: Sequence[Sequence[Observation]], merged: Merged) -> dict[str, float]:
    """Return the cost of each op, given the observations of each command and variant."""
    rows = list(_rows(groups, merged))
    ops = [op for op in OPS if any(row.counts[op] for row in rows)]
    counts = np.array([[row.counts[op] / row.slack_ms for op in ops] for row in rows])
    times = np.array([row.time_ms / row.slack_ms for row in rows])
    ties, expected = _tie_rows(ops)

    def refined(start: Vector, weight: float) -> Vector:
        result = least_squares(
            lambda logs: np.r_[weight * (counts @ _costs(logs) - times), ties @ logs - expected],
            start,
            lambda logs: np.r_[weight * counts * _costs(logs), ties],
            loss="soft_l1",
            ftol=1e-6,
        )
        return np.asarray(result.x)

    logs = refined(np.log([_first_guess(op, rows) for op in ops]), 1)
    if len(rows) >= len(ops) + _SPARE_ROWS:
        # If the times fit their work far better than expected, the ties get less weight.
        free_misfit = np.linalg.norm(counts @ np.linalg.lstsq(counts, times, rcond=None)[0] - times)
        misfit = float(free_misfit) / math.sqrt(len(rows) - len(ops))
        if misfit < _CLOSE_MISFIT:
            logs = refined(logs, 1 / max(misfit, _LEAST_MISFIT))
    return dict(zip(ops, _costs(logs).tolist(), strict=True))


def _costs(logs: Vector) -> Vector:
    return np.exp(np.clip(logs, -40, 25))


def _rows(groups: Sequence[Sequence[Observation]], merged: Merged) -> Iterator[_Row]:
    """A group's correction cancels in its differences, so those are known much more closely."""

    def counts_of(observation: Observation) -> dict[str, float]:
        counts: dict[str, float] = defaultdict(float, observation.counts)
        for op, (other, factor) in merged.items():
            counts[other] += factor * counts.pop(op, 0)
        return counts

    floor_ms = max(_POLLING * min(o.mean_ms for group in groups for o in group), _LEAST_MS)
    # The modes of one cipher are not independent measurements: their errors are alike.
    alike = Counter(_kind(group[0]) for group in groups)
    for first, *others in groups:
        slack_ms = _BETWEEN_COMMANDS * _slack(first) * (first.mean_ms + floor_ms)
        slack_ms *= math.sqrt(alike[_kind(first)])
        yield _Row(counts_of(first), max(first.mean_ms, _LEAST_MS), slack_ms)
        for other in others:
            difference = counts_of(other)
            for op, count in counts_of(first).items():
                difference[op] -= count
            slack_ms = _WITHIN_COMMAND * (max(first.mean_ms, other.mean_ms) + floor_ms)
            yield _Row(difference, other.mean_ms - first.mean_ms, slack_ms)


def _kind(observation: Observation) -> tuple[str, frozenset[str]]:
    return observation.work.command, frozenset(observation.work.ops)


def _slack(observation: Observation) -> float:
    if observation.work.rc:
        return _FAILURE_SLACK
    if observation.work.variant.endswith(":oaep"):
        return _OAEP_SLACK
    return _ANCHOR_SLACK if observation.key in _ANCHORS else 1


def _first_guess(op: str, rows: Sequence[_Row]) -> float:
    """Half of the op's upper bound, which is the whole time of a command that has it."""
    most = min(abs(row.time_ms / row.counts[op]) or math.inf for row in rows if row.counts[op])
    return most / 2 if _LEAST_MS**3 < most < math.inf else _LEAST_MS


def _tie_rows(ops: list[str]) -> tuple[Vector, Vector]:
    ties = {}
    for op, other, ratio, factor in (*_TIES, *_arithmetic_ties(ops)):
        if op in ops and other in ops and op not in ties:
            row = np.zeros(len(ops) + 1)
            row[[ops.index(op), ops.index(other), -1]] = 1, -1, math.log(ratio)
            ties[op] = row / math.log(factor)
    table = np.array(list(ties.values())).reshape(-1, len(ops) + 1)
    return table[:, :-1], table[:, -1]


def _arithmetic_ties(ops: Collection[str]) -> Iterator[tuple[str, str, float, float]]:
    """Tie a public RSA operation to a private one, or the fit gives its time to the bytes."""
    for op in ops:
        if op.startswith(("rsa_encrypt_", "rsa_verify_")):
            size = op.rpartition("_")[2]
            for private in (f"rsa_decrypt_{size}", f"rsa_sign_{size}"):
                yield op, private, gaps.PUBLIC_RATIO, _LOOSE
