"""Tate and Vishwanathan's digital wallet (their table I), over either scheme of counters.

The paper's merchant hands over the new balance in round 4 and trusts the buyer to increment in
round 5. A buyer who did not could spend the old balance again, so here the merchant signs only
once it has seen the increment's certificate.
"""

import os
from dataclasses import dataclass
from typing import Generic

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from swtpm_timing.errors import Refused
from swtpm_timing.papers.designs.counters import NONCE_SIZE, Certificate, Counters, Verifier


@dataclass(frozen=True)
class Token:
    """A balance, good for as long as a buyer's counter keeps a value."""

    buyer: str
    counter: int
    value: int
    balance: int
    signer: str
    signature: bytes = b""

    @property
    def message(self) -> bytes:
        return f"{self.counter} {self.value} {self.balance} {self.buyer}".encode()


class Buyer(Generic[Certificate]):
    """Trusted by nobody: only its TPM is. `tokens` holds a balance for each counter."""

    def __init__(self, name: str, counters: Counters[Certificate]) -> None:
        self.name = name
        self.counters = counters
        self.tokens: dict[int, Token] = {}


class Directory(Generic[Certificate]):
    """What the issuer gives merchants beforehand: who may sign, and each buyer's TPM."""

    def __init__(self) -> None:
        self.signers: dict[str, Ed25519PublicKey] = {}
        self.tpms: dict[str, Verifier[Certificate]] = {}


class _Signer(Generic[Certificate]):
    def __init__(self, name: str, directory: Directory[Certificate]) -> None:
        self.name = name
        self.directory = directory
        self._key = Ed25519PrivateKey.generate()
        directory.signers[name] = self._key.public_key()

    def _increment(self, buyer: Buyer[Certificate], counter: int) -> int:
        nonce = os.urandom(NONCE_SIZE)
        certificate = buyer.counters.increment(counter, nonce)
        return self.directory.tpms[buyer.name].increment(counter, nonce, certificate)

    def _grant(self, buyer: Buyer[Certificate], counter: int, value: int, balance: int) -> None:
        fields = buyer.name, counter, value, balance, self.name
        buyer.tokens[counter] = Token(*fields, self._key.sign(Token(*fields).message))


class Issuer(_Signer[Certificate]):
    def enrol(self, buyer: Buyer[Certificate], tpm: Verifier[Certificate]) -> None:
        """Take a key to be that of the buyer's TPM, as the paper does."""
        self.directory.tpms[buyer.name] = tpm

    def open_wallet(self, buyer: Buyer[Certificate], counter: int, credit: int) -> None:
        self._grant(buyer, counter, self._increment(buyer, counter), credit)


class Merchant(_Signer[Certificate]):
    def sell(self, buyer: Buyer[Certificate], counter: int, price: int) -> None:
        """Run the five rounds. The issuer takes no part."""
        token = buyer.tokens[counter]  # round 1
        self._check(token, buyer.name, counter, price)

        nonce = os.urandom(NONCE_SIZE)  # round 2
        certificate = buyer.counters.read(counter, nonce)  # round 3
        reading = self.directory.tpms[buyer.name].read(counter, nonce, certificate)  # round 4
        if reading.value != token.value:
            raise Refused("the balance is replayed: its counter has moved on")

        if self._increment(buyer, counter) != reading.next_value:  # round 5
            raise Refused("another increment came between the read and ours")
        self._grant(buyer, counter, reading.next_value, token.balance - price)

    def _check(self, token: Token, buyer: str, counter: int, price: int) -> None:
        try:
            self.directory.signers[token.signer].verify(token.signature, token.message)
        except (KeyError, InvalidSignature):
            raise Refused("neither the issuer nor a merchant signed this balance") from None
        if (token.buyer, token.counter) != (buyer, counter):
            raise Refused("the balance is another wallet's")
        if not 0 <= price <= token.balance:
            raise Refused(f"a balance of {token.balance} does not pay a price of {price}")
