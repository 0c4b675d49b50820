"""The eight TPM 1.2 commands that Gunupudi and Tate timed, at the sizes that they used."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from swtpm_timing.tpm.tpm12 import Key, KeyBlob, Tpm12, Usage

_DATA = b"eleven byte"
_DIGEST = bytes(range(20))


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


def commands(
    tpm: Tpm12, material: Material, signing: Key, binding: Key
) -> dict[str, Callable[[], object]]:
    """Return a function for each command, given the material's two keys as loaded."""
    bound = material.binding.bind(_DATA)
    prepare = functools.partial
    return {
        "TPM_Seal": prepare(tpm.seal, tpm.srk, _DATA),
        "TPM_UnBind": prepare(tpm.unbind, binding, bound),
        "TPM_Sign": prepare(tpm.sign, signing, _DIGEST),
        "TPM_Quote": prepare(tpm.quote, signing, _DIGEST),
        "TPM_Unseal": prepare(tpm.unseal, tpm.srk, material.sealed),
        "TPM_AuthorizeMigrationKey": prepare(tpm.authorize_migration_key, material.binding),
        "TPM_CreateMigrationBlob": prepare(
            tpm.create_migration_blob, material.signing, material.migration_authorization
        ),
        "TPM_ChangeAuth": prepare(tpm.change_auth, material.signing, _DIGEST),
    }
