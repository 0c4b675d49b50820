"""Finds the recipe of a test. A recipe sets up, yields its step once, and then tidies up."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from swtpm_timing.measuring.workloads import cryptography_steps, object_steps, state_steps
from swtpm_timing.measuring.workloads.workbench import Step, Test, Workbench
from swtpm_timing.tpm.tpm2 import Code

_RECIPES: dict[int, Callable[[Workbench, Test], Iterator[Step]]] = {
    Code.GetRandom: cryptography_steps.get_random,
    Code.Hash: cryptography_steps.hash_data,
    Code.HMAC: cryptography_steps.hmac,
    Code.EncryptDecrypt: cryptography_steps.encrypt_decrypt,
    Code.EncryptDecrypt2: cryptography_steps.encrypt_decrypt,
    Code.Commit: cryptography_steps.commit,
    Code.Sign: cryptography_steps.sign,
    Code.VerifySignature: cryptography_steps.verify_signature,
    Code.RSA_Encrypt: cryptography_steps.rsa_encrypt,
    Code.RSA_Decrypt: cryptography_steps.rsa_decrypt,
    Code.ECDH_KeyGen: cryptography_steps.ecdh_key_gen,
    Code.ECDH_ZGen: cryptography_steps.ecdh_z_gen,
    Code.EC_Ephemeral: cryptography_steps.ec_ephemeral,
    Code.ZGen_2Phase: cryptography_steps.z_gen_2_phase,
    Code.HashSequenceStart: cryptography_steps.hash_sequence_start,
    Code.HMAC_Start: cryptography_steps.hmac_start,
    Code.SequenceUpdate: cryptography_steps.sequence_update,
    Code.SequenceComplete: cryptography_steps.sequence_complete,
    Code.Create: object_steps.create,
    Code.CreateLoaded: object_steps.create_loaded,
    Code.CreatePrimary: object_steps.create_primary,
    Code.Load: object_steps.load,
    Code.FlushContext: object_steps.load,
    Code.LoadExternal: object_steps.load_external,
    Code.ReadPublic: object_steps.look_at_key,
    Code.ContextSave: object_steps.look_at_key,
    Code.ContextLoad: object_steps.context_load,
    Code.Unseal: object_steps.unseal,
    Code.Quote: object_steps.quote,
    Code.Certify: object_steps.certify,
    Code.GetCapability: state_steps.get_capability,
    Code.ReadClock: state_steps.read_clock,
    Code.TestParms: state_steps.check_parameters,
    Code.PCR_Read: state_steps.pcr_read,
    Code.PCR_Extend: state_steps.pcr_extend,
    Code.PCR_Event: state_steps.pcr_event,
    Code.StartAuthSession: state_steps.start_auth_session,
    Code.PolicyPCR: state_steps.policy,
    Code.PolicyCommandCode: state_steps.policy,
    Code.PolicyAuthValue: state_steps.policy,
    Code.PolicySecret: state_steps.policy,
    Code.PolicyGetDigest: state_steps.policy,
    Code.PolicyRestart: state_steps.policy,
    Code.NV_DefineSpace: state_steps.nv_define_and_undefine,
    Code.NV_UndefineSpace: state_steps.nv_define_and_undefine,
    Code.NV_Write: state_steps.nv_write,
    Code.NV_Read: state_steps.nv_read,
    Code.NV_ReadPublic: state_steps.nv_read_public,
    Code.NV_Increment: state_steps.nv_increment,
}


def prepared(bench: Workbench, test: Test) -> AbstractContextManager[Step]:
    """Set a test up. A TPM that cannot do it raises TpmError, here or at the first step."""
    return contextmanager(_RECIPES[test.code])(bench, test)
