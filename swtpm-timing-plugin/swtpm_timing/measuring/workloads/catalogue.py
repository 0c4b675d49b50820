"""The tests, by name. Parameters are spelt as in the TPMScan figures."""

import itertools
from collections.abc import Sequence

from swtpm_timing.measuring.workloads.workbench import Test

_RSA = ("RSA-1024", "RSA-2048", "RSA-3072")
_ECC = ("ECC-NIST_P224", "ECC-NIST_P256", "ECC-NIST_P384", "ECC-BN_P256", "ECC-SM2_P256")
_CIPHERS = ("AES-128", "AES-192", "AES-256", "SM4-128")
_MODES = ("CBC", "CFB", "CTR", "ECB", "OFB")
_HASHES = ("SHA1", "SHA256", "SHA384", "SHA512")
_USUAL = ("RSA-2048", "ECC-NIST_P256")


def _each(commands: str, **choices: str | int | Sequence[str | int]) -> list[Test]:
    """Return every combination of the commands and of each parameter's values."""
    pairs = [
        [f"{name}={value}" for value in ([values] if isinstance(values, str | int) else values)]
        for name, values in choices.items()
    ]
    return [
        Test(f"TPM2_{command}", ";".join(parameters))
        for command in commands.split()
        for parameters in itertools.product(*pairs)
    ]


ALGTEST = (
    *_each("GetRandom", bytes=32),
    *_each("Hash", hash=(*_HASHES, "SHA3_256", "SHA3_384", "SM3_256"), bytes=256),
    *_each("HMAC", hash="SHA256", bytes=256),
    *_each("Create", key=(*_RSA, *_ECC, *_CIPHERS, "HMAC-SHA256")),
    *_each("Sign VerifySignature", key=_RSA, scheme=("RSASSA", "RSAPSS"), bytes=32),
    *_each("Sign VerifySignature", key=_ECC, scheme=("ECDSA", "ECSCHNORR", "SM2"), bytes=32),
    *_each("Sign", key=_ECC, scheme="ECDAA", bytes=32),
    *_each("Commit", key=_ECC, scheme="ECDAA"),
    *_each("RSA_Encrypt RSA_Decrypt", key=_RSA, scheme=("NULL", "OAEP", "RSAES"), bytes=64),
    *_each("ECDH_KeyGen ECDH_ZGen", key=_ECC),
    *_each("EC_Ephemeral ZGen_2Phase", key=_ECC, scheme=("ECDH", "SM2")),
    *_each("EncryptDecrypt", key=_CIPHERS, mode=_MODES, dir=("encrypt", "decrypt"), bytes=256),
)
"""What tpm2-algtest times."""

FURTHER = (
    *_each("CreatePrimary CreateLoaded", key=(*_USUAL, "ECC-NIST_P384", "RSA-3072")),
    *_each("CreateLoaded", key=("HMAC-SHA256", "AES-128")),
    *_each("Load", key=(*_USUAL, "HMAC-SHA256")),
    *_each("LoadExternal ReadPublic ContextSave ContextLoad", key=_USUAL),
    *_each("FlushContext", key="ECC-NIST_P256"),
    *_each("Unseal", bytes=32),
    *_each("Quote", key="RSA-2048", scheme="RSASSA", pcrs=8),
    *_each("Quote", key="ECC-NIST_P256", scheme="ECDSA", pcrs=8),
    *_each("Certify", key="RSA-2048", scheme="RSASSA"),
    *_each("Certify", key="ECC-NIST_P256", scheme="ECDSA"),
    *_each("GetRandom", bytes=8),
    *_each("GetCapability", properties=(1, 32)),
    *_each("ReadClock TestParms"),
    *_each("PCR_Read", pcrs=(1, 8)),
    *_each("PCR_Extend", hash="SHA256"),
    *_each("PCR_Event", bytes=64),
    *_each("StartAuthSession"),
    *_each("StartAuthSession", key=_USUAL),
    *_each("PolicyPCR", pcrs=8),
    *_each("PolicyCommandCode PolicyAuthValue PolicySecret PolicyGetDigest PolicyRestart"),
    *_each("Hash", hash="SHA256", bytes=(32, 1024)),
    *_each("HashSequenceStart HMAC_Start", hash="SHA256"),
    *_each("SequenceUpdate", hash=_HASHES, bytes=(128, 1024)),
    *_each("SequenceComplete", hash="SHA256", bytes=32),
    *_each("EncryptDecrypt2", key=_CIPHERS, mode=_MODES, dir=("encrypt", "decrypt"), bytes=256),
    *_each("NV_DefineSpace NV_UndefineSpace", bytes=32),
    *_each("NV_Write NV_Read", bytes=(32, 512)),
    *_each("NV_ReadPublic NV_Increment"),
)
"""What applications use besides, and nobody has published times for."""

CATALOGUE = ALGTEST + FURTHER
