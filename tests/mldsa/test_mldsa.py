"""Our ML-DSA beside two others, and within the memory that its profiles state."""

import hashlib
import os
import random
import signal
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey, MLDSA44PublicKey
from dilithium_py.ml_dsa import ML_DSA_44

from swtpm_timing import profiles
from swtpm_timing._support import paths
from swtpm_timing.extension import keys
from swtpm_timing.papers import post_quantum_tables
from tools.shipped_profiles import memory_tables

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "swtpm-timing-plugin/mldsa"
LIBRARY = [path for path in sorted(SOURCE.glob("*.c")) if path.name != "measure.c"]
KEYS = int(os.environ.get("MLDSA_KEYS", "40"))
OMEGA, HINTS = 80, keys.SIGNATURE_SIZE - 84

each_variant = pytest.mark.parametrize("variant", paths.MLDSA_LIBRARIES)
# The variant between them has no code that these lack.
both_extremes = pytest.mark.parametrize("variant", ["plain", "smallest"])


def build(compiler, variant, program, output, *flags):
    define = f"-DVARIANT={variant.upper().replace('-', '_')}"
    command = [compiler, "-std=c11", define, f"-I{SOURCE}", *flags, HERE / program, *LIBRARY]
    subprocess.run([*command, "-o", output], check=True)
    return output


def signed(variant, number):
    public, private = keys.generate(variant, hashlib.sha256(b"%d" % number).digest())
    return public, b"message", keys.mldsa_sign(variant, private, b"message", bytes(32))


def test_all_variants_agree_with_dilithium_py_and_verify_in_cryptography():
    """MLDSA_KEYS=1000 makes it a long run."""
    chance = random.Random(204)
    for number in range(KEYS):
        seed, message = chance.randbytes(32), chance.randbytes(number * 7 % 300)
        public, private = ML_DSA_44.key_derive(seed)
        noise = chance.randbytes(32) if number % 2 else bytes(32)
        signature = ML_DSA_44._sign_internal(private, b"\0\0" + message, noise)
        for variant in paths.MLDSA_LIBRARIES:
            assert keys.generate(variant, seed) == (public, private)
            assert keys.mldsa_sign(variant, private, message, noise) == signature
            assert keys.mldsa_verifies(variant, public, message, signature)
        MLDSA44PublicKey.from_public_bytes(public).verify(signature, message)
        # The first release stored a seed, and had `cryptography` make the key of it.
        theirs = MLDSA44PrivateKey.from_seed_bytes(seed)
        assert theirs.public_key().public_bytes_raw() == public
        assert keys.mldsa_verifies("smallest", public, message, theirs.sign(message))


@each_variant
def test_what_is_changed_or_cut_is_rejected(variant):
    chance, parts = random.Random(1), signed(variant, 0)
    for which, part in enumerate(parts):
        others = [b"", part[:-1], part[1:], part + b"\0"]
        for place in (0, len(part) - 1, *(chance.randrange(len(part)) for _ in range(60))):
            changed = part[place] ^ 1 << chance.randrange(8)
            others.append(part[:place] + bytes([changed]) + part[place + 1 :])
        for other in others:
            assert not keys.mldsa_verifies(variant, *parts[:which], other, *parts[which + 1 :])


@each_variant
def test_hints_have_one_encoding(variant):
    public, message, signature = signed(variant, 0)
    body, places, ends = signature[:HINTS], signature[HINTS:-4], signature[-4:]
    assert 2 <= ends[0] <= ends[-1] < OMEGA
    for hints in (
        places[1::-1] + places[2:] + ends,
        places[:1] + places[:-1] + bytes(end + 1 for end in ends),
        places[:-1] + b"\1" + ends,
        places + ends[::-1],
        places + ends[:3] + b"\xff",
    ):
        assert not keys.mldsa_verifies(variant, public, message, body + hints)


def test_a_response_that_is_too_large_is_rejected(monkeypatch):
    """A signer that skips its checks makes signatures that are right in every other way."""
    public, private = ML_DSA_44.key_derive(bytes(32))
    monkeypatch.setattr(ML_DSA_44, "beta", 2)
    made = [(m, ML_DSA_44.sign(private, m, deterministic=True)) for m in map(bytes, range(12))]
    laxly = [ML_DSA_44.verify(public, *one) for one in made]
    monkeypatch.undo()
    strictly = [ML_DSA_44.verify(public, *one) for one in made]
    assert laxly != strictly
    for variant in paths.MLDSA_LIBRARIES:
        assert [keys.mldsa_verifies(variant, public, *one) for one in made] == strictly


@pytest.fixture(scope="module")
def on_stack(tmp_path_factory):
    program = tmp_path_factory.mktemp("mldsa") / "on-stack"
    command = ["gcc", "-O2", "-D_GNU_SOURCE", f"-I{SOURCE}", HERE / "on-stack.c", "-o", program]
    subprocess.run(command, check=True)

    def run(variant, operation, size):
        arguments = [paths.MLDSA_LIBRARIES[variant], operation, str(size)]
        return subprocess.run([program, *arguments], check=False).returncode

    return run


@each_variant
@pytest.mark.parametrize("operation", ["create", "sign", "verify"])
def test_it_runs_on_a_stack_of_its_stated_size_and_leaves_no_secret(on_stack, variant, operation):
    stated = post_quantum_tables.recorded().of("mldsa", variant, operation).peak_bytes
    assert on_stack(variant, operation, stated) == 0
    assert on_stack(variant, operation, stated * 9 // 10) == -signal.SIGSEGV


@each_variant
def test_the_profile_states_what_was_measured(variant):
    chip = profiles.find(memory_tables.PROFILES[variant])
    assert chip.mldsa_variant == variant
    assert chip.path.read_text().endswith(
        memory_tables.memory_table(post_quantum_tables.recorded(), variant)
    )


def test_the_smallest_signs_in_10_kib():
    assert post_quantum_tables.recorded().of("mldsa", "smallest", "sign").peak_bytes <= 10 << 10


@each_variant
def test_it_uses_no_heap(variant):
    listed = ["nm", "--dynamic", "--undefined-only", paths.MLDSA_LIBRARIES[variant]]
    symbols = [line.split() for line in subprocess.check_output(listed, text=True).splitlines()]
    needed = {name.partition("@")[0] for kind, name in symbols if kind == "U"}
    assert needed <= {"memcpy", "memmove", "memcmp", "memset", "__stack_chk_fail"}


@both_extremes
def test_no_branch_or_index_depends_on_a_secret(variant, tmp_path):
    flags = ["-O2", "-DMLDSA_UNDER_MEMCHECK"]
    program = build("gcc", variant, "secret-flow.c", tmp_path / "check", *flags)
    memcheck = ["valgrind", "--quiet", "--error-exitcode=9", program]
    assert subprocess.run(memcheck, check=False).returncode == 0
    if variant == "plain":
        assert subprocess.run([*memcheck, "leak"], check=False).returncode == 9


@both_extremes
def test_a_short_seeded_run_of_the_fuzzer(variant, tmp_path):
    """FUZZ_SECONDS makes it a long one."""
    flags = ["-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    fuzzer = build("clang", variant, "fuzz.c", tmp_path / "fuzz", *flags)
    (tmp_path / "corpus").mkdir()
    for number in range(3):
        public, message, signature = signed(variant, number)
        (tmp_path / "corpus" / str(number)).write_bytes(signature + public + message)
    seconds = os.environ.get("FUZZ_SECONDS")
    limit = f"-max_total_time={seconds}" if seconds else "-runs=200"
    # clang 14's sanitizer cannot start where the kernel randomises 32 bits of each address.
    command = ["setarch", "--addr-no-randomize", fuzzer, "-seed=1", limit, "corpus"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    print(done.stderr.splitlines()[-1])
