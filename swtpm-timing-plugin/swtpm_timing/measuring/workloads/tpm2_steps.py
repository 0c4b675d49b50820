"""The TPM 2.0 tests. Each sets up, yields its step once, and then cleans up."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from swtpm_timing.errors import Error
from swtpm_timing.measuring.workloads.workbench import Step, Test, Workbench
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm import tpm2 as templates
from swtpm_timing.tpm.tpm2 import (
    AES_128_CFB,
    EMPTY,
    HMAC_SESSION,
    NO_TICKET,
    NULL,
    NULL_HIERARCHY,
    OWNER,
    POLICY_SESSION,
    SHA256,
    Code,
    Tpm2,
    algorithm,
    creation,
    sized,
)
from swtpm_timing.tpm.wire import DEBUG_PCR, u8, u16, u32

_FIRST_FIXED_PROPERTY = 0x100
_OWNERS_INDICES = range(0x01BF7A00, 0x01BF7A40)  # in the range that the TCG leaves to the owner
_NV_OWN_PASSWORD_NO_DA = 0x02040004
_NV_COUNTER = 0x10


_NONCE = sized(bytes(32))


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
        bench.flush_parent()  # The key and the sequence take two slots, and the third stays free.
        yield lambda: tpm.flush(tpm.call(test.code, parameters, authorized=[key]).number(4))


def sequence_update(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.tpm.flushing(_start_sequence(bench.tpm, test)) as sequence:
        yield lambda: bench.tpm.call(test.code, sized(test.data), authorized=[sequence])


def sequence_complete(bench: Workbench, test: Test) -> Iterator[Step]:
    tpm, parameters = bench.tpm, sized(test.data) + u32(NULL_HIERARCHY)
    yield lambda: tpm.call(test.code, parameters, authorized=[_start_sequence(tpm, test)])


def pcr_selection(test: Test) -> bytes:
    """Select the first PCRs of the SHA-256 bank."""
    return u32(1) + SHA256 + u8(3) + ((1 << int(test.get("pcrs"))) - 1).to_bytes(3, "little")


def get_capability(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.properties(_FIRST_FIXED_PROPERTY, int(test.get("properties")))


def read_clock(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.call(test.code)


def check_parameters(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.call(test.code, algorithm("KEYEDHASH") + NULL)


def pcr_read(bench: Workbench, test: Test) -> Iterator[Step]:
    selection = pcr_selection(test)
    yield lambda: bench.tpm.call(test.code, selection)


def pcr_extend(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.call(test.code, u32(1) + SHA256 + bytes(32), authorized=[DEBUG_PCR])


def pcr_event(bench: Workbench, test: Test) -> Iterator[Step]:
    yield lambda: bench.tpm.call(test.code, sized(test.data), authorized=[DEBUG_PCR])


def _start_session(tpm: Tpm2, kind: int, key: int = NULL_HIERARCHY, salt: bytes = b"") -> int:
    cipher = AES_128_CFB if salt else NULL
    parameters = sized(os.urandom(32)) + sized(salt) + u8(kind) + cipher + SHA256
    return tpm.call(Code.StartAuthSession, parameters, handles=[key, NULL_HIERARCHY]).number(4)


def _encrypted_salt(bench: Workbench, test: Test, key: int) -> bytes:
    family, _, bits = test.get("key").partition("-")
    if family == "ECC":
        return bench.tpm.call(Code.ECDH_KeyGen, handles=[key]).sized(2)
    modulus = bench.blob(test).public[-int(bits) // 8 :]
    return public_rsa.key(modulus).encrypt(os.urandom(32), public_rsa.tpm2_oaep(b"SECRET\0"))


def start_auth_session(bench: Workbench, test: Test) -> Iterator[Step]:
    if not test.get("key"):
        yield lambda: bench.tpm.flush(_start_session(bench.tpm, HMAC_SESSION))
        return
    with bench.key(test) as key:
        salt = _encrypted_salt(bench, test, key)
        yield lambda: bench.tpm.flush(_start_session(bench.tpm, HMAC_SESSION, key, salt))


def policy(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = b""
    if test.code == Code.PolicyPCR:
        parameters = EMPTY + pcr_selection(test)
    elif test.code == Code.PolicyCommandCode:
        parameters = u32(Code.Unseal)
    elif test.code == Code.PolicySecret:
        parameters = 3 * EMPTY + u32(0)
    secrets = [bench.parent] if test.code == Code.PolicySecret else []
    with bench.tpm.flushing(_start_session(bench.tpm, POLICY_SESSION)) as session:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=secrets, handles=[session])


@contextmanager
def _nv_index(tpm: Tpm2, size: int, kind: int = 0) -> Iterator[int]:
    taken = tpm.handles(_OWNERS_INDICES[0], len(_OWNERS_INDICES))
    index = next((index for index in _OWNERS_INDICES if index not in taken), None)
    if index is None:
        raise Error(f"every NV index from {_OWNERS_INDICES[0]:#x} on is in use")
    public = u32(index) + SHA256 + u32(_NV_OWN_PASSWORD_NO_DA | kind) + EMPTY + u16(size)
    tpm.call(Code.NV_DefineSpace, EMPTY + sized(public), authorized=[OWNER])
    try:
        yield index
    finally:
        tpm.call(Code.NV_UndefineSpace, authorized=[OWNER], handles=[index])


def _nv_write(tpm: Tpm2, index: int, size: int) -> None:
    """A TPM may skip a write that changes nothing, so the data are new each time."""
    tpm.call(Code.NV_Write, sized(os.urandom(size)) + u16(0), authorized=[index], handles=[index])


def nv_define_and_undefine(bench: Workbench, test: Test) -> Iterator[Step]:
    def step() -> None:
        with _nv_index(bench.tpm, len(test.data)):
            pass

    yield step


def nv_write(bench: Workbench, test: Test) -> Iterator[Step]:
    with _nv_index(bench.tpm, len(test.data)) as index:
        yield lambda: _nv_write(bench.tpm, index, len(test.data))


def nv_read(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = u16(len(test.data)) + u16(0)
    with _nv_index(bench.tpm, len(test.data)) as index:
        _nv_write(bench.tpm, index, len(test.data))
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[index], handles=[index])


def nv_read_public(bench: Workbench, test: Test) -> Iterator[Step]:
    with _nv_index(bench.tpm, 32) as index:
        yield lambda: bench.tpm.call(test.code, handles=[index])


def nv_increment(bench: Workbench, test: Test) -> Iterator[Step]:
    with _nv_index(bench.tpm, 8, _NV_COUNTER) as index:
        yield lambda: bench.tpm.call(test.code, authorized=[index], handles=[index])


def create(bench: Workbench, test: Test) -> Iterator[Step]:
    template = bench.template(test)
    yield lambda: bench.tpm.create(bench.parent, template)


def create_loaded(bench: Workbench, test: Test) -> Iterator[Step]:
    tpm, parameters = bench.tpm, creation(bench.template(test))
    yield lambda: tpm.flush(tpm.call(test.code, parameters, authorized=[bench.parent]).number(4))


def create_primary(bench: Workbench, test: Test) -> Iterator[Step]:
    """One template would time the same search for primes again and again, so each is new."""
    each = (templates.storage(test.get("key"), u32(number)) for number in itertools.count())
    yield lambda: bench.tpm.flush(bench.tpm.create_primary(next(each)))


def load(bench: Workbench, test: Test) -> Iterator[Step]:
    blob = bench.blob(test)
    yield lambda: bench.tpm.flush(bench.tpm.load(bench.parent, blob))


def load_external(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = EMPTY + sized(bench.blob(test).public) + u32(NULL_HIERARCHY)
    yield lambda: bench.tpm.flush(bench.tpm.call(test.code, parameters).number(4))


def look_at_key(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, handles=[key])


def context_load(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        context = bench.tpm.call(Code.ContextSave, handles=[key]).rest
    yield lambda: bench.tpm.flush(bench.tpm.call(test.code, context).number(4))


def unseal(bench: Workbench, test: Test) -> Iterator[Step]:
    blob = bench.tpm.create(bench.parent, templates.sealed_data(), test.data)
    with bench.tpm.flushing(bench.tpm.load(bench.parent, blob)) as sealed:
        yield lambda: bench.tpm.call(test.code, authorized=[sealed])


def quote(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = _NONCE + templates.signing_scheme(test.get("scheme")) + pcr_selection(test)
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[key])


def certify(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = _NONCE + templates.signing_scheme(test.get("scheme"))
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[bench.parent, key])


_RECIPES: dict[int, Callable[[Workbench, Test], Iterator[Step]]] = {
    Code.GetRandom: get_random,
    Code.Hash: hash_data,
    Code.HMAC: hmac,
    Code.EncryptDecrypt: encrypt_decrypt,
    Code.EncryptDecrypt2: encrypt_decrypt,
    Code.Commit: commit,
    Code.Sign: sign,
    Code.VerifySignature: verify_signature,
    Code.RSA_Encrypt: rsa_encrypt,
    Code.RSA_Decrypt: rsa_decrypt,
    Code.ECDH_KeyGen: ecdh_key_gen,
    Code.ECDH_ZGen: ecdh_z_gen,
    Code.EC_Ephemeral: ec_ephemeral,
    Code.ZGen_2Phase: z_gen_2_phase,
    Code.HashSequenceStart: hash_sequence_start,
    Code.HMAC_Start: hmac_start,
    Code.SequenceUpdate: sequence_update,
    Code.SequenceComplete: sequence_complete,
    Code.Create: create,
    Code.CreateLoaded: create_loaded,
    Code.CreatePrimary: create_primary,
    Code.Load: load,
    Code.FlushContext: load,
    Code.LoadExternal: load_external,
    Code.ReadPublic: look_at_key,
    Code.ContextSave: look_at_key,
    Code.ContextLoad: context_load,
    Code.Unseal: unseal,
    Code.Quote: quote,
    Code.Certify: certify,
    Code.GetCapability: get_capability,
    Code.ReadClock: read_clock,
    Code.TestParms: check_parameters,
    Code.PCR_Read: pcr_read,
    Code.PCR_Extend: pcr_extend,
    Code.PCR_Event: pcr_event,
    Code.StartAuthSession: start_auth_session,
    Code.PolicyPCR: policy,
    Code.PolicyCommandCode: policy,
    Code.PolicyAuthValue: policy,
    Code.PolicySecret: policy,
    Code.PolicyGetDigest: policy,
    Code.PolicyRestart: policy,
    Code.NV_DefineSpace: nv_define_and_undefine,
    Code.NV_UndefineSpace: nv_define_and_undefine,
    Code.NV_Write: nv_write,
    Code.NV_Read: nv_read,
    Code.NV_ReadPublic: nv_read_public,
    Code.NV_Increment: nv_increment,
}


def prepared(bench: Workbench, test: Test) -> AbstractContextManager[Step]:
    """Set a test up. A TPM that cannot do it raises TpmError, here or at the first step."""
    return contextmanager(_RECIPES[test.code])(bench, test)
