"""Commands that compute with a loaded key or with none, done as tpm2-algtest does them."""

from collections.abc import Iterator

from swtpm_timing.measuring.workloads.workbench import Step, Test, Workbench
from swtpm_timing.tpm import tpm2_templates as templates
from swtpm_timing.tpm.tpm2 import EMPTY, NO_TICKET, NULL_HIERARCHY, Code, Tpm2, sized
from swtpm_timing.tpm.tpm2_templates import NULL, algorithm
from swtpm_timing.tpm.wire import u8, u16, u32


def get_random(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.call(test.code, u16(len(test.data)))


def hash_data(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = sized(test.data) + algorithm(test.get("hash")) + u32(NULL_HIERARCHY)
    yield lambda: bench.tpm.call(test.code, parameters)


def hmac(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = sized(test.data) + algorithm(test.get("hash"))
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[key])


def encrypt_decrypt(bench: Workbench, test: Test) -> Iterator[Step]:
    block_size = 8 if test.get("key").startswith("TDES") else 16
    iv = bytes(0 if test.get("mode") == "ECB" else block_size)
    how, data = u8(test.get("dir") == "decrypt") + NULL + sized(iv), sized(test.data)
    parameters = how + data if test.code == Code.EncryptDecrypt else data + how
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[key])


def _commit(tpm: Tpm2, key: int) -> bytes:
    """Return the counter."""
    return tpm.call(Code.Commit, sized(EMPTY + EMPTY) + EMPTY + EMPTY, authorized=[key]).rest[-2:]


def _sign(tpm: Tpm2, key: int, test: Test) -> bytes:
    counter = _commit(tpm, key) if test.get("scheme") == "ECDAA" else EMPTY
    scheme = templates.signing_scheme(test.get("scheme"), counter)
    return tpm.call(Code.Sign, sized(test.data) + scheme + NO_TICKET, authorized=[key]).rest


def commit(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        yield lambda: _commit(bench.tpm, key)


def sign(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        yield lambda: _sign(bench.tpm, key, test)


def verify_signature(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        parameters = sized(test.data) + _sign(bench.tpm, key, test)
        yield lambda: bench.tpm.call(test.code, parameters, handles=[key])


def _padding(test: Test) -> bytes:
    scheme = test.get("scheme")
    return algorithm(scheme) + (algorithm("SHA1") if scheme == "OAEP" else b"") + EMPTY


def _rsa_encrypt(tpm: Tpm2, key: int, test: Test) -> bytes:
    return tpm.call(Code.RSA_Encrypt, sized(test.data) + _padding(test), handles=[key]).rest


def rsa_encrypt(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        yield lambda: _rsa_encrypt(bench.tpm, key, test)


def rsa_decrypt(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        parameters = _rsa_encrypt(bench.tpm, key, test) + _padding(test)
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[key])


def ecdh_key_gen(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, handles=[key])


def ecdh_z_gen(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        point = sized(bench.tpm.call(Code.ECDH_KeyGen, handles=[key]).sized(2))
        yield lambda: bench.tpm.call(test.code, point, authorized=[key])


def ec_ephemeral(bench: Workbench, test: Test) -> Iterator[Step]:
    curve = templates.curve(test.get("key"))
    yield lambda: bench.tpm.call(test.code, curve)


def z_gen_2_phase(bench: Workbench, test: Test) -> Iterator[Step]:
    def step() -> None:
        reply = bench.tpm.call(Code.EC_Ephemeral, templates.curve(test.get("key")))
        parameters = 2 * sized(reply.sized(2)) + algorithm(test.get("scheme")) + reply.rest
        bench.tpm.call(test.code, parameters, authorized=[key])

    with bench.key(test) as key:
        yield step


def _start_sequence(tpm: Tpm2, test: Test) -> int:
    return tpm.call(Code.HashSequenceStart, EMPTY + algorithm(test.get("hash"))).number(4)


def hash_sequence_start(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.flush(_start_sequence(bench.tpm, test))


def hmac_start(bench: Workbench, test: Test) -> Iterator[Step]:
    tpm, parameters = bench.tpm, EMPTY + algorithm(test.get("hash"))
    with bench.key(test) as key:
        yield lambda: tpm.flush(tpm.call(test.code, parameters, authorized=[key]).number(4))


def sequence_update(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.tpm.flushing(_start_sequence(bench.tpm, test)) as sequence:
        yield lambda: bench.tpm.call(test.code, sized(test.data), authorized=[sequence])


def sequence_complete(bench: Workbench, test: Test) -> Iterator[Step]:
    tpm, parameters = bench.tpm, sized(test.data) + u32(NULL_HIERARCHY)
    yield lambda: tpm.call(test.code, parameters, authorized=[_start_sequence(tpm, test)])
