"""Advice on a run's patterns, where it can be followed, with the time that it would save."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from swtpm_timing._support.messages import duration, listing
from swtpm_timing.pricing import Work, version_of
from swtpm_timing.traces.patterns import Pattern, Patterns
from swtpm_timing.traces.reader import Record
from swtpm_timing.traces.repricing import PricedChip
from swtpm_timing.traces.tally import Group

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
_WITHOUT_ECC_FORM = {"TPM2_RSA_Encrypt", "TPM2_RSA_Decrypt"}
_KEYS = {"sign": "signing key", "sign-decrypt": "signing key", "decrypt": "decryption key"}

# What was seen, and what to do.
_WORDS = {
    "swapping": (
        "The resource manager swaps keys and sessions around {calls} commands.",
        "A program that has the TPM to itself, and flushes all that it loads, can open /dev/tpm0"
        " (tpm2-tools: -T device:/dev/tpm0, and tpm2_flushcontext).",
    ),
    "repeated-primary": (
        "TPM2_CreatePrimary derives {keys} again, {times} in all.",
        "Derive each key once, and save its context.",
    ),
    "repeated-load": (
        "TPM2_Load loads {keys} again, {times} in all.",
        "Load each once, and save its context.",
    ),
    "sessions": (
        "A process ends a session and starts another of the same kind, {times} in all.",
        "Keep the first, and go on using it.",
    ),
    "rsa-salt": ("Sessions are salted with {keys}.", "Salt them with a P-256 key."),
    "rsa-key": ("{commands}: the time goes to {keys}.", "Use ECC P-256 instead."),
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
        "A process asks the TPM what it has, and asks again {times}.",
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


def savings(patterns: Patterns, chip: PricedChip) -> list[Finding]:
    price, found = chip.mean_ms, []
    total_ms = price(patterns.tally.works())
    for kind, pattern in patterns.found.items():
        works, instead = pattern.works(), pattern.added_works()
        keys = list(patterns.repeated.get(kind, {}).values())
        if kind.startswith("rsa-"):
            groups = list(_with_ecc_form(pattern, patterns))
            works = [(group.work, pattern.sent[group]) for group in groups]
            instead = [(_with_ecc(work), count) for work, count in works]
            keys = [group.first for group in groups]
        saving_ms = price(works) - price(instead)
        if saving_ms < max(_LEAST_MS, _LEAST_SHARE * total_ms) or not _holds(kind, patterns):
            continue
        seen, advice = _WORDS[kind]
        commands = sorted(
            {one.command for one, _ in works if kind == "swapping" or one.command in pattern.calls}
        )
        calls, phases = pattern.calls.total(), [phase for phase in pattern.phases if phase]
        times = {1: "once", 2: "twice"}.get(calls, f"{calls} times")
        seen = seen.format(commands=listing(commands), keys=_named(keys), calls=calls, times=times)
        saving = f"{duration(saving_ms)}, or {saving_ms / total_ms:.0%}, on {chip.profile.name}"
        where = f", in {listing(phases)}" if phases and len(patterns.phases) > 1 else ""
        text = f"{seen} {advice} That would save about {saving}{where}."
        found.append(
            Finding(kind, commands, text, round(saving_ms, 6), chip.profile.name, phases, advice)
        )
    return largest_first(found)


def main_cost(patterns: Patterns, chip: PricedChip, findings: list[Finding]) -> str | None:
    """Name the commands that take most of the time, unless a finding explains that much."""
    profile, price = chip.profile.name, chip.mean_ms
    by_command: dict[str, float] = {}
    for work, count in patterns.tally.works():
        by_command[work.command] = by_command.get(work.command, 0) + price([(work, count)])
    total_ms, named, share = sum(by_command.values()), [], 0.0
    if not total_ms or any((one.saving_ms or 0) > total_ms / 2 for one in findings):
        return None
    for command in sorted(by_command, key=lambda one: -by_command[one]):
        if share <= 1 / 2:
            named.append(command)
            share += by_command[command] / total_ms
    return f"Most of the time on {profile}, {share:.0%}, goes to {listing(named)}."


def _holds(kind: str, patterns: Patterns) -> bool:
    if kind == "hashing":  # A restricted key signs only a digest that the TPM has made.
        firsts = (group.first for group in patterns.tally.groups)
        if any(
            one.command == "TPM2_Sign" and one.key_use in ("attestation", None) for one in firsts
        ):
            return False
    is_often = patterns.found[kind].calls.total() >= _LEAST_CALLS.get(kind, 1)
    return is_often and (kind != "swapping" or patterns.is_managed)


def _named(keys: list[Record]) -> str:
    """Name each key by its kind, its use and its number in the trace."""
    names = {}
    for one in reversed(keys):
        use = _KEYS.get(one.key_use or "") or f"{one.key_use or ''} key".strip()
        if one.key_use == "sealed":
            use = "sealed object"
        kind = "" if one.command == "TPM2_StartAuthSession" else one.variant.partition(":")[0]
        number = f"(no. {one.key})" if one.key else ""
        names[one.key or one.template or kind] = " ".join(filter(None, ["the", kind, use, number]))
    return listing(list(reversed(names.values())))


def _with_ecc_form(pattern: Pattern, patterns: Patterns) -> Iterator[Group]:
    """ECC cannot decrypt. A key that may do both counts if the run only signs."""
    commands = {group.first.command for group in patterns.tally.groups}
    uses: set[str | None] = {"storage", "sign", "attestation"}
    if not commands & _WITHOUT_ECC_FORM:
        uses |= {None, "sign-decrypt"} if commands & {*_SIGNATURES, "TPM2_Quote"} else {None}
    for group in pattern.sent:
        first = group.first
        has_twin = any(op.rpartition("_")[0] in _ECC_OPS for op in first.ops)
        is_free = first.key_use in uses or first.command == "TPM2_StartAuthSession"
        has_form = version_of(first.command) == "2.0" and first.command not in _WITHOUT_ECC_FORM
        if has_twin and is_free and has_form:
            yield group


def _with_ecc(work: Work) -> Work:
    ops: dict[str, int] = {}
    for op, count in work.ops.items():
        twin = _ECC_OPS.get(op.rpartition("_")[0], op)
        ops[twin] = ops.get(twin, 0) + count
    variant = "p256:ecdsa" if work.command in _SIGNATURES else "p256"
    return replace(work, ops=ops, variant=variant)
