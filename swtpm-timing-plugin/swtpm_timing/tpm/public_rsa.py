"""RSA for the other party in a TPM's protocols: public keys, and each version's padding."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

EXPONENT = 65537
TPM12_OAEP = padding.OAEP(padding.MGF1(hashes.SHA1()), hashes.SHA1(), b"TCPA")


def key(modulus: bytes) -> rsa.RSAPublicKey:
    return rsa.RSAPublicNumbers(EXPONENT, int.from_bytes(modulus)).public_key()


def tpm2_oaep(label: bytes | None) -> padding.OAEP:
    """Return the padding of a key whose name is a SHA-256 digest."""
    return padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), label)


def tpm12_encrypt(modulus: bytes, data: bytes) -> bytes:
    return key(modulus).encrypt(data, TPM12_OAEP)


def tpm12_verifies(modulus: bytes, message: bytes, signature: bytes) -> bool:
    try:
        key(modulus).verify(signature, message, padding.PKCS1v15(), hashes.SHA1())
    except (InvalidSignature, ValueError):
        return False
    return True
