"""ML-DSA-44, from the library in swtpm-timing-plugin/mldsa. It is for experiments only."""

import ctypes
import functools
from ctypes import c_char_p, c_size_t

from swtpm_timing._support import paths

PLAIN = "plain"
SEED_SIZE, PUBLIC_SIZE, PRIVATE_SIZE, SIGNATURE_SIZE = 32, 1312, 2560, 2420

chosen = PLAIN
"""The variant that the TPM's profile asks for. The runner sets it before each command."""


@functools.cache
def _library(variant: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(paths.MLDSA_LIBRARIES[variant]))
    library.mldsa_generate.argtypes = [c_char_p] * 3
    library.mldsa_sign.argtypes = [c_char_p, c_char_p, c_char_p, c_size_t, c_char_p]
    library.mldsa_verify.argtypes = [c_char_p, c_size_t] * 3
    library.mldsa_generate.restype = library.mldsa_sign.restype = None
    library.mldsa_verify.restype = ctypes.c_bool
    return library


def generate(variant: str, seed: bytes) -> tuple[bytes, bytes]:
    """Return the public key and the private key."""
    if len(seed) != SEED_SIZE:
        raise ValueError(f"a seed has {SEED_SIZE} bytes")
    public, private = map(ctypes.create_string_buffer, (PUBLIC_SIZE, PRIVATE_SIZE))
    _library(variant).mldsa_generate(public, private, seed)
    return public.raw, private.raw


def sign(variant: str, private: bytes, message: bytes, random: bytes) -> bytes:
    if (len(private), len(random)) != (PRIVATE_SIZE, SEED_SIZE):
        raise ValueError("the private key or the randomness has a wrong size")
    signature = ctypes.create_string_buffer(SIGNATURE_SIZE)
    _library(variant).mldsa_sign(signature, private, bytes(message), len(message), random)
    return signature.raw


def verifies(variant: str, public: bytes, message: bytes, signature: bytes) -> bool:
    parts = (part for whole in (public, message, signature) for part in (bytes(whole), len(whole)))
    return bool(_library(variant).mldsa_verify(*parts))
