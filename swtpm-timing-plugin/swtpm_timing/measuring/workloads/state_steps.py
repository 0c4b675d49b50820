"""Commands about what a TPM holds: properties, PCRs, sessions, policies and NV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from swtpm_timing.errors import Error
from swtpm_timing.measuring.workloads.workbench import Step, Test, Workbench
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.tpm2 import (
    EMPTY,
    HMAC_SESSION,
    NULL_HIERARCHY,
    OWNER,
    POLICY_SESSION,
    Code,
    Tpm2,
    sized,
)
from swtpm_timing.tpm.tpm2_templates import AES_128_CFB, NULL, SHA256, algorithm
from swtpm_timing.tpm.wire import DEBUG_PCR, u8, u16, u32

_FIRST_FIXED_PROPERTY = 0x100
_OWNERS_INDICES = range(0x01BF7A00, 0x01BF7A40)  # in the range that the TCG leaves to the owner
_NV_OWN_PASSWORD_NO_DA = 0x02040004
_NV_COUNTER = 0x10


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
