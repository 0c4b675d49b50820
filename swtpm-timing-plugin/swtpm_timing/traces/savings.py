"""What a program could do otherwise, and how much of a chip's time that would save."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.pricing import Pricer, Work, version_of
from swtpm_timing.profiles import Profile
from swtpm_timing.traces.patterns import Pattern, Patterns
from swtpm_timing.traces.units import duration, listing

Price = Callable[[Iterable[tuple[Work, int]]], float]
"""Returns a chip's mean time for so many of each work."""

# A finding must save this much, and this share of the whole.
_LEAST_MS, _LEAST_SHARE = 100, 0.02
_LEAST_CALLS = {"sessions": 2, "capabilities": 5, "random": 5, "hashing": 2}
_ECC_OPS = {
    "rsa_keygen": "ecc_keygen_p256",
    "rsa_derive": "ecc_keygen_p256",
    "rsa_sign": "ecc_sign_p256",
    "rsa_verify": "ecc_verify_p256",
    "rsa_decrypt": "ecc_multiply_p256",
}
_SIGNATURES = ("TPM2_Sign", "TPM2_VerifySignature")
_WITHOUT_ECC_FORM = ("TPM2_RSA_Encrypt", "TPM2_RSA_Decrypt")

# What was seen, and what to do.
_WORDS = {
    "swapping": (
        "The resource manager swaps keys and sessions around {calls} commands.",
        "Keep fewer loaded at a time. A program that has the TPM to itself, and flushes all that"
        " it loads, can open /dev/tpm0.",
    ),
    "repeated-primary": (
        "{commands} derives the same {variants} primary key {calls_and_first} times.",
        "Derive it once, and keep it with TPM2_EvictControl or as a saved context.",
    ),
    "repeated-load": (
        "{commands} loads a key of the same size {calls_and_first} times.",
        "If it is the same key, load it once and keep it, or make it persistent.",
    ),
    "sessions": (
        "{calls_and_first} sessions of the same kind are started.",
        "Start one, and go on using it.",
    ),
    "rsa-salt": ("Sessions are salted with an RSA key.", "Salt them with a P-256 key."),
    "rsa-key": ("RSA keys are made or used in {commands}.", "Use ECC P-256 keys."),
    "hashing": ("{calls} commands hash data in the TPM.", "Hash in software."),
    "encryption": (
        "{calls} commands encrypt or decrypt data in the TPM.",
        "Seal the key to the TPM, and encrypt in software.",
    ),
    "random": (
        "{calls} commands get random numbers from the TPM.",
        "Take them from the kernel, which the TPM seeds.",
    ),
    "capabilities": (
        "The TPM is asked {calls} more times what it has.",
        "Ask once, and keep the answer.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """`saving_ms` is of one run on `profile`. Two findings' savings may overlap."""

    kind: str
    commands: list[str]
    text: str
    saving_ms: float | None = None
    profile: str | None = None
    phases: list[str] = field(default_factory=list)
    advice: str | None = None


def largest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: -(one.saving_ms or 0))


def price_on(profile: Profile, scale: float = 1.0) -> Price:
    compiled = compiler.compile_settings(
        profile, Settings(options=Options(scale=scale, variance="mean"))
    )
    return partial(total_ms, compiled)


def total_ms(compiled: str, works: Iterable[tuple[Work, int]]) -> float:
    pricer = Pricer(compiled)
    return sum(pricer.charge(work).time_ms * count for work, count in works)


def savings(patterns: Patterns, profile: str, price: Price) -> list[Finding]:
    total_ms = price(patterns.everything.works())
    found = []
    for kind, pattern in patterns.found.items():
        is_ecc = kind.startswith("rsa-")
        works = list(_with_ecc_form(pattern) if is_ecc else pattern.works())
        saving_ms = price(works) - (price((_with_ecc(w), n) for w, n in works) if is_ecc else 0)
        if (
            saving_ms >= max(_LEAST_MS, _LEAST_SHARE * total_ms)
            and pattern.calls.total() >= _LEAST_CALLS.get(kind, 1)
            and (kind != "swapping" or patterns.is_managed)
        ):
            own = [work for work, _ in works if kind == "swapping" or work.command in pattern.calls]
            found.append(_finding(kind, pattern, own, profile, saving_ms, total_ms))
    return largest_first(found)


def main_cost(
    patterns: Patterns, profile: str, price: Price, findings: list[Finding]
) -> str | None:
    """Name the commands that take most of the time, unless a finding explains that much."""
    by_command: dict[str, float] = {}
    for work, count in patterns.everything.works():
        by_command[work.command] = by_command.get(work.command, 0) + price([(work, count)])
    total_ms, named, share = sum(by_command.values()), [], 0.0
    if not total_ms or any((one.saving_ms or 0) > total_ms / 2 for one in findings):
        return None
    for command in sorted(by_command, key=lambda one: -by_command[one]):
        if share <= 1 / 2:
            named.append(command)
            share += by_command[command] / total_ms
    return f"Most of the time on {profile}, {share:.0%}, goes to {listing(named)}."


def _finding(
    kind: str, pattern: Pattern, works: list[Work], profile: str, saving_ms: float, total_ms: float
) -> Finding:
    seen, advice = _WORDS[kind]
    commands = sorted({work.command for work in works})
    seen = seen.format(
        commands=listing(commands),
        variants=listing(sorted({work.variant for work in works})),
        calls=pattern.calls.total(),
        calls_and_first=pattern.calls.total() + 1,
    )
    phases = [phase for phase in pattern.phases if phase]
    where = f", in {listing(phases)}" if phases else ""
    saving = f"{duration(saving_ms)} of {duration(total_ms)} on {profile}{where}"
    text = f"{seen} {advice} That would save about {saving}."
    return Finding(kind, commands, text, round(saving_ms, 6), profile, phases, advice)


def _with_ecc_form(pattern: Pattern) -> Iterator[tuple[Work, int]]:
    for work, count in pattern.works():
        has_twin = any(op.rpartition("_")[0] in _ECC_OPS for op in work.ops)
        if has_twin and version_of(work.command) == "2.0" and work.command not in _WITHOUT_ECC_FORM:
            yield work, count


def _with_ecc(work: Work) -> Work:
    ops: dict[str, int] = {}
    for op, count in work.ops.items():
        twin = _ECC_OPS.get(op.rpartition("_")[0], op)
        ops[twin] = ops.get(twin, 0) + count
    variant = "p256:ecdsa" if work.command in _SIGNATURES else "p256"
    return replace(work, ops=ops, variant=variant)
