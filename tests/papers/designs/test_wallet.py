import hashlib
import json
from dataclasses import replace

import pytest

from fixtures.cli import cli
from swtpm_timing.errors import Refused
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs.counters import LogCounters, LogSetup, TreeCounters
from swtpm_timing.papers.designs.wallet import Buyer, Directory, Issuer, Merchant
from swtpm_timing.tpm import public_rsa, swtpm
from swtpm_timing.tpm.tpm12 import Ordinal
from swtpm_timing.tpm.wire import TpmError, u32

NONCE = bytes(20)
BAD_COUNTER = 0x45


@pytest.fixture(scope="module")
def log(owned):
    with swtpm.started("1.2", state=owned.state) as stock:
        yield LogCounters(stock.connection, LogSetup.create(stock.connection))


@pytest.fixture(scope="module")
def tree(owned):
    with designs.untimed("1.2", ["hash-tree"], owned.state) as tpm:
        yield TreeCounters(tpm.connection, 1024)


@pytest.mark.parametrize("scheme", ["log", "tree"])
def test_a_balance_is_spent_once(request, scheme):
    counters, directory = request.getfixturevalue(scheme), Directory()
    issuer, buyer = Issuer("bank", directory), Buyer("buyer", counters)
    books, music = Merchant("books", directory), Merchant("music", directory)
    issuer.enrol(buyer, counters.verifier)
    for counter in (0, 1023):
        issuer.open_wallet(buyer, counter, 100)
    first = buyer.tokens[0]
    books.sell(buyer, 0, 30)
    books.sell(buyer, 1023, 1)
    music.sell(buyer, 0, 60)
    assert [token.balance for token in buyer.tokens.values()] == [10, 99]

    latest = buyer.tokens[0]
    for token, price, reason in (
        (first, 1, "replayed"),
        (latest, 11, "does not pay"),
        (latest, -1, "does not pay"),
        (replace(latest, balance=1000), 1, "neither the issuer"),
        (buyer.tokens[1023], 1, "another wallet's"),
    ):
        buyer.tokens[0] = token
        with pytest.raises(Refused, match=reason):
            music.sell(buyer, 0, price)


@pytest.mark.parametrize("scheme", ["log", "tree"])
def test_a_certificate_answers_one_request(request, scheme):
    counters = request.getfixturevalue(scheme)
    counters.increment(5, NONCE)
    certificate, verifier = counters.read(5, NONCE), counters.verifier
    verifier.read(5, NONCE, certificate)
    for check, counter, nonce in (
        (verifier.read, 5, b"1" * 20),
        (verifier.read, 6, NONCE),
        (verifier.increment, 5, NONCE),
    ):
        with pytest.raises(Refused):
            check(counter, nonce, certificate)


def test_a_log_that_hides_an_increment_is_rejected(log):
    old = log.increment(7, NONCE).latest
    other, again, last = (log.increment(counter, NONCE).latest for counter in (8, 7, 9))
    honest = log.read(7, NONCE)
    assert log.verifier.read(7, NONCE, honest).value == again.physical == old.physical + 2
    for history, reason in (
        ((old, other, last), "gap"),
        ((old, other), "gap"),
        ((old, other, other, last), "gap"),
        ((old, other, again, last), "incremented again"),
        ((old, other, replace(again, counter=8), last), "did not sign"),
        ((), "does not begin"),
    ):
        with pytest.raises(Refused, match=reason):
            log.verifier.read(7, NONCE, replace(honest, history=history))


def test_tpm_sign_cannot_forge_a_sessions_signature(log):
    entry = log.increment(7, NONCE).latest
    message = entry.log.signed_message(Ordinal.INCREMENT_COUNTER, u32(log.physical_id), NONCE)
    for data in (message, hashlib.sha1(message).digest()):
        assert not public_rsa.tpm12_verifies(
            log.verifier.modulus, message, log.tpm.sign(log.key, data)
        )


def test_the_tpm_refuses_a_forged_or_stale_path(tree):
    stale = list(tree.nodes)
    tree.increment(2, NONCE)
    honest = tree.nodes
    for node, forged in ((1024 + 2, (9).to_bytes(20)), (1024 + 3, b"1" * 20), (3, b"1" * 20)):
        tree.nodes = [*honest[:node], forged, *honest[node + 1 :]]
        for operation in (tree.read, tree.increment):
            with pytest.raises(TpmError) as raised:
                operation(2, NONCE)
            assert raised.value.rc == BAD_COUNTER
    tree.nodes = stale
    with pytest.raises(TpmError):
        tree.read(2, NONCE)
    tree.nodes = honest
    assert tree.read(2, NONCE).value == 1


def test_reproduce_wallet(tmp_path):
    output = cli("reproduce", "wallet", "--counters=4", "--figures", tmp_path, "--json").stdout
    result = json.loads(output)
    ours = {
        (cell["scheme"], cell["operation"], cell["chip"], cell["counters"]): cell["our_s"]
        for cell in result["cells"]
    }
    assert len(ours) == 2 * 2 * 4 * 2
    assert ours["log", "read", "atmel", 4] == pytest.approx(2 * ours["log", "read", "atmel", 2])
    # One more level is 20 bytes and two blocks of SHA-1.
    growth_s = ours["tree", "increment", "atmel", 4] - ours["tree", "increment", "atmel", 2]
    assert growth_s == pytest.approx((20 * 0.001 + 2 * 0.576) / 1000)
    for sample in result["samples"]:
        repriced_s = ours[sample["scheme"], sample["operation"], sample["chip"], 4]
        operations = 4 if sample["scheme"] == "log" else 1
        assert sample["clock_s"] >= sample["charged_s"] == pytest.approx(repriced_s / operations)
    assert len(list(tmp_path.glob("wallet-figure-?.png"))) == 2
