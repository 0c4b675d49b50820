"""Checks the X.509 certificate of an EK or an AIK. OpenSSL validates the chain."""

from collections.abc import Iterable

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from OpenSSL import crypto

from swtpm_timing.errors import Refused

# The TCG's extended key usages.
PURPOSES = {
    "EK": x509.ObjectIdentifier("2.23.133.8.1"),
    "AIK": x509.ObjectIdentifier("2.23.133.8.3"),
}


def certified_key(
    kind: str, der: bytes, issuers: Iterable[x509.Certificate], stranger: str
) -> rsa.RSAPublicKey:
    """Return the key in a valid certificate from one of `issuers`, or refuse with `stranger`."""
    store = crypto.X509Store()
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)  # an issuer need not be a root
    for issuer in issuers:
        store.add_cert(crypto.X509.from_cryptography(issuer))
    try:
        signed = crypto.load_certificate(crypto.FILETYPE_ASN1, der)
        crypto.X509StoreContext(store, signed).verify_certificate()
        certificate = signed.to_cryptography()
        key = certificate.public_key()
        usages = [item.value for item in certificate.extensions]
    except crypto.X509StoreContextError as error:
        raise Refused(f"{stranger}: {error}") from None
    except (crypto.Error, UnsupportedAlgorithm, ValueError):
        raise Refused(f"the {kind} certificate is malformed") from None
    if not any(isinstance(one, x509.ExtendedKeyUsage) and PURPOSES[kind] in one for one in usages):
        raise Refused(f"the certificate is not one for an {kind}")
    if not isinstance(key, rsa.RSAPublicKey) or key.key_size != 2048:
        raise Refused(f"the {kind} is not an RSA-2048 key")
    return key
