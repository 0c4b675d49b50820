"""Gives a cost to each op that a profile does not state, so that no work is ever free by default.

An op takes the cost of its twin where there is one (a private RSA operation is the same work
whether it signs or decrypts), is scaled from another size, or at last is guessed from the time
of an RSA signature. All but the first are marked assumed.
"""

from collections.abc import Mapping
from dataclasses import replace

from swtpm_timing.pricing import BASES, OPS
from swtpm_timing.profiles import spreads
from swtpm_timing.profiles.model import Cost

_HASH_BLOCK_BYTES = {"sha256_block": 64, "sha1_block": 64, "sha384_block": 128, "sha512_block": 128}
_CIPHER_BLOCK_BYTES = 16

# Medians over the discrete chips of TPMScan (Svenda et al., 2024), relative to an RSA-2048
# signature on the same firmware.
KEYGEN_RATIO = 40.0  # 20 firmware versions, from 11 to 73
ECDSA_RATIO = 0.32  # P-256; 18 firmware versions, from 0.16 to 0.44
PUBLIC_RATIO = 0.055  # 20 firmware versions, from 0.021 to 0.12

# The one chip with published ML-DSA times, relative to its RSA-2048 private operation: see
# profiles/mldsa-qvault.toml. In pqm4's fast code, a signature's first attempt takes this share.
_MLDSA_RATIOS = {"mldsa_keygen_44": 7.2, "mldsa_sign_44": 2.2, "mldsa_verify_44": 0.52}
_FIRST_ATTEMPT_SHARE = 0.46

# Schoolbook arithmetic is quadratic in the key size. A private exponent or a scalar adds one
# power, and the rarity of primes another.
_EXPONENTS = {"rsa_encrypt": 2, "rsa_verify": 2, "rsa_keygen": 4, "rsa_derive": 4}
_USUAL_EXPONENT = 3

# Each family's twins, and how many of a twin make one of its own.
_TWINS: dict[str, dict[str, float]] = {
    "rsa_sign": {"rsa_decrypt": 1},
    "rsa_decrypt": {"rsa_sign": 1},
    "rsa_encrypt": {"rsa_verify": 1},
    "rsa_verify": {"rsa_encrypt": 1},
    "rsa_keygen": {"rsa_derive": 1},
    "rsa_derive": {"rsa_keygen": 1},
    "ecc_sign": {"ecc_multiply": 1},
    "ecc_multiply": {"ecc_sign": 1},
    "ecc_keygen": {"ecc_multiply": 1, "ecc_sign": 1},
    "ecc_verify": {"ecc_multiply": 2, "ecc_sign": 2},
}

REQUIRED = (
    ("command",),
    ("in_byte",),
    ("out_byte",),
    tuple(_HASH_BLOCK_BYTES),
    ("rsa_sign_2048", "rsa_decrypt_2048"),
)
"""A profile states one op of each of these groups; the rest can be filled in."""


def filled(stated: Mapping[str, Cost]) -> dict[str, Cost]:
    """Return a cost for every op."""
    known = {**_twins(stated), **stated}
    guesses = _guesses(known["rsa_sign_2048"])
    sizes = {**_twins(guesses), **guesses}
    return {op: known.get(op) or _other_cost(op, known, sizes) for op in OPS}


def _split(op: str) -> tuple[str, str]:
    family, _, size = op.rpartition("_")
    return family, size


def _twins(stated: Mapping[str, Cost]) -> dict[str, Cost]:
    found: dict[str, Cost] = {}
    for op in OPS:
        family, size = _split(op)
        for twin_family, factor in _TWINS.get(family, {}).items():
            twin = f"{twin_family}_{size}"
            if twin in stated and op not in found:
                basis = max("derived", stated[twin].basis, key=BASES.index)
                times = "the same work as" if factor == 1 else f"{factor} times the work of"
                found[op] = stated[twin].scaled(factor, basis, f"{times} {twin}")
    return found


def _guesses(signature: Cost) -> dict[str, Cost]:
    def guess(ratio: float) -> Cost:
        source = f"{ratio:g} times rsa_sign_2048, the median of TPMScan's discrete chips"
        return replace(signature.scaled(ratio, "assumed", source), quantiles_ms={})

    return {
        "rsa_encrypt_2048": guess(PUBLIC_RATIO),
        "rsa_keygen_2048": replace(guess(KEYGEN_RATIO), prime_search=True),
        "ecc_sign_p256": guess(ECDSA_RATIO),
    }


def _other_cost(op: str, known: Mapping[str, Cost], guesses: Mapping[str, Cost]) -> Cost:
    if op == "nv_write":
        return known["command"].scaled(0, "assumed", "not known for this chip, and not charged")
    if op == "hmac":
        return known["command"].scaled(0, "derived", "an HMAC costs only its hash blocks")
    if op in _MLDSA_RATIOS:
        return _mldsa_guess(op, known["rsa_sign_2048"])
    if op.endswith("_block"):
        other = next(other for other in _HASH_BLOCK_BYTES if other in known)
        factor = _HASH_BLOCK_BYTES.get(op, _CIPHER_BLOCK_BYTES) / _HASH_BLOCK_BYTES[other]
        return known[other].scaled(factor, "assumed", f"as much per byte as {other}")
    return _from_nearest_size(op, known) or guesses.get(op) or _from_guess(op, guesses)


def _mldsa_guess(op: str, signature: Cost) -> Cost:
    source = f"{_MLDSA_RATIOS[op]:g} times rsa_sign_2048, as on the SEALSQ QVault"
    cost = replace(signature.scaled(_MLDSA_RATIOS[op], "assumed", source), quantiles_ms={})
    if op == "mldsa_sign_44":
        return spreads.with_attempts(cost, _FIRST_ATTEMPT_SHARE * cost.time_ms)
    return cost


def _from_guess(op: str, guesses: Mapping[str, Cost]) -> Cost:
    cost = _from_nearest_size(op, guesses)
    assert cost, f"no guess covers {op}"
    return cost


def _bits(op: str) -> int:
    size = _split(op)[1]
    return 256 if size in ("sm2", "ed25519") else int(size.lstrip("pbn"))


def _from_nearest_size(op: str, costs: Mapping[str, Cost]) -> Cost | None:
    family = _split(op)[0]
    others = [other for other in OPS if other in costs and _split(other)[0] == family]
    if not others:
        return None
    nearest = min(others, key=lambda other: abs(_bits(other) - _bits(op)))
    power = _EXPONENTS.get(family, _USUAL_EXPONENT)
    factor = _bits(op) ** power / _bits(nearest) ** power
    return costs[nearest].scaled(factor, "assumed", f"{nearest}, scaled by key size^{power}")
