"""The TPM 1.2 tests, after Gunupudi and Tate (SPECTS 2010), section III.

A command that is made to fail before its RSA operation, and after it, shows what that operation
costs. The paper also sent wrong secrets; here none is, since each counts towards the lockout.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from swtpm_timing.measuring import paper_commands
from swtpm_timing.measuring.workloads.workbench import Step, Test
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.tpm12 import (
    CAPABILITY_VERSION,
    RESOURCE_SESSION,
    Key,
    Ordinal,
    Tpm12,
    Usage,
    sized,
)
from swtpm_timing.tpm.wire import DEBUG_PCR, TpmError

_DIGEST = bytes(20)


@dataclass(frozen=True)
class Workbench12:
    """An owned TPM 1.2, with a signing key and a binding key loaded."""

    tpm: Tpm12
    material: paper_commands.Material
    signing: Key
    binding: Key

    @classmethod
    @contextmanager
    def on(cls, tpm: Tpm12, *, as_owner: bool) -> Iterator["Workbench12"]:
        material = paper_commands.Material.create(tpm, as_owner=as_owner)
        with ExitStack() as stack:
            keys = []
            for blob in (material.signing, material.binding):
                keys.append(tpm.load_key(blob))
                stack.callback(tpm.flush_key, keys[-1])
            yield cls(tpm, material, *keys)

    @contextmanager
    def prepared(self, test: Test) -> Iterator[Step]:
        def fail() -> None:
            with suppress(TpmError):
                _FAILURES[test](self)

        if test in _FAILURES:
            yield fail
        elif test in _OTHERS:
            yield lambda: _OTHERS[test](self, test.data)
        else:
            steps = paper_commands.commands(self.tpm, self.material, self.signing, self.binding)
            yield steps[test.command]


def _hash(bench: Workbench12, data: bytes) -> None:
    bench.tpm.call(Ordinal.SHA1_START)
    bench.tpm.call(Ordinal.SHA1_UPDATE, sized(data or bytes(64)))
    bench.tpm.call(Ordinal.SHA1_COMPLETE, sized(b""))


def _load_and_flush(bench: Workbench12, _data: bytes) -> None:
    bench.tpm.flush_key(bench.tpm.load_key(bench.material.binding))


_OTHERS: dict[Test, Callable[[Workbench12, bytes], object]] = {
    Test("TPM_GetCapability"): lambda bench, _: bench.tpm.capability(CAPABILITY_VERSION),
    **{
        Test("TPM_GetRandom", f"bytes={size}"): lambda bench, data: bench.tpm.get_random(len(data))
        for size in (20, 128)
    },
    Test("TPM_PCRRead"): lambda bench, _: bench.tpm.pcr_read(0),
    Test("TPM_Extend"): lambda bench, _: bench.tpm.extend(DEBUG_PCR, _DIGEST),
    Test("TPM_OIAP"): lambda bench, _: bench.tpm.flush(bench.tpm.oiap().handle, RESOURCE_SESSION),
    Test("TPM_OSAP"): lambda bench, _: bench.tpm.flush(
        bench.tpm.osap(bench.signing).handle, RESOURCE_SESSION
    ),
    Test("TPM_SHA1Start"): _hash,
    Test("TPM_SHA1Update", "bytes=64"): _hash,
    Test("TPM_SHA1Update", "bytes=1024"): _hash,
    Test("TPM_SHA1Complete"): _hash,
    Test("TPM_LoadKey2"): _load_and_flush,
    Test("TPM_FlushSpecific"): _load_and_flush,
    Test("TPM_CreateWrapKey", "key=RSA-2048"): lambda bench, _: bench.tpm.create_wrap_key(
        Usage.SIGNING
    ),
}

_FAILURES: dict[Test, Callable[[Workbench12], object]] = {
    Test("TPM_Sign", "fails=wrong-key"): lambda bench: bench.tpm.sign(bench.binding, _DIGEST),
    Test("TPM_Sign", "fails=no-data"): lambda bench: bench.tpm.sign(bench.signing, b""),
    Test("TPM_Quote", "fails=wrong-key"): lambda bench: bench.tpm.quote(bench.binding, _DIGEST),
    Test("TPM_Seal", "fails=no-data"): lambda bench: bench.tpm.seal(bench.tpm.srk, b""),
    Test("TPM_UnBind", "fails=wrong-key"): lambda bench: bench.tpm.unbind(
        bench.signing, bench.material.binding.bind(_DIGEST)
    ),
    # It decrypts, and only then turns out to be no TPM_BOUND_DATA.
    Test("TPM_UnBind", "fails=after-decrypting"): lambda bench: bench.tpm.unbind(
        bench.binding, public_rsa.tpm12_encrypt(bench.material.binding.modulus, _DIGEST)
    ),
}

OWNERS_TESTS = (Test("TPM_AuthorizeMigrationKey"), Test("TPM_CreateMigrationBlob"))
"""Those that need the owner's secret."""

CATALOGUE_12 = (
    *(Test(f"TPM_{name}") for name in ("Seal", "UnBind", "Sign", "Quote", "Unseal", "ChangeAuth")),
    *OWNERS_TESTS,
    *_FAILURES,
    *_OTHERS,
)
