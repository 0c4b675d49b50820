"""The TPM 1.2 tests, after Gunupudi and Tate (SPECTS 2010), section III.

A command that is made to fail before its RSA operation, and after it, shows what that operation
costs. The paper also sent wrong secrets; here none is, since each counts towards the lockout.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from swtpm_timing.measuring.workloads.workbench import Step, Test
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.tpm12 import (
    CAPABILITY_VERSION,
    RESOURCE_SESSION,
    Key,
    KeyBlob,
    Ordinal,
    Tpm12,
    Usage,
    sized,
)
from swtpm_timing.tpm.wire import DEBUG_PCR, TpmError

_DATA = b"eleven byte"
_PAPER_DIGEST = bytes(range(20))


_DIGEST = bytes(20)


@dataclass(frozen=True)
class Material:
    """What the commands work on. It stays good for as long as the TPM keeps its owner."""

    signing: KeyBlob
    binding: KeyBlob
    sealed: bytes
    migration_authorization: bytes

    @classmethod
    def create(cls, tpm: Tpm12, *, as_owner: bool = True) -> "Material":
        """Without the owner's secret, all but the two commands for migration can be run."""
        binding = tpm.create_wrap_key(Usage.BIND)
        return cls(
            signing=tpm.create_wrap_key(Usage.SIGNING, migratable=True),
            binding=binding,
            sealed=tpm.seal(tpm.srk, _DATA),
            migration_authorization=tpm.authorize_migration_key(binding) if as_owner else b"",
        )


def paper_commands(
    tpm: Tpm12, material: Material, signing: Key, binding: Key
) -> dict[str, Callable[[], object]]:
    """Return a function for each command, given the material's two keys as loaded."""
    bound = material.binding.bind(_DATA)
    prepare = functools.partial
    return {
        "TPM_Seal": prepare(tpm.seal, tpm.srk, _DATA),
        "TPM_UnBind": prepare(tpm.unbind, binding, bound),
        "TPM_Sign": prepare(tpm.sign, signing, _PAPER_DIGEST),
        "TPM_Quote": prepare(tpm.quote, signing, _PAPER_DIGEST),
        "TPM_Unseal": prepare(tpm.unseal, tpm.srk, material.sealed),
        "TPM_AuthorizeMigrationKey": prepare(tpm.authorize_migration_key, material.binding),
        "TPM_CreateMigrationBlob": prepare(
            tpm.create_migration_blob, material.signing, material.migration_authorization
        ),
        "TPM_ChangeAuth": prepare(tpm.change_auth, material.signing, _PAPER_DIGEST),
    }


@dataclass(frozen=True)
class Workbench12:
    """An owned TPM 1.2, with a signing key and a binding key loaded."""

    tpm: Tpm12
    material: Material
    signing: Key
    binding: Key

    @classmethod
    def on(cls, tpm: Tpm12, *, as_owner: bool) -> "Workbench12":
        material = Material.create(tpm, as_owner=as_owner)
        return cls(tpm, material, tpm.load_key(material.signing), tpm.load_key(material.binding))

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
            steps = paper_commands(self.tpm, self.material, self.signing, self.binding)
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
