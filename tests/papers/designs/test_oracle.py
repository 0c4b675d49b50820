import hashlib
import hmac
import json
import os
from contextlib import ExitStack
from dataclasses import replace

import pytest

from fixtures.cli import cli
from swtpm_timing.errors import Refused
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs import oracle, oracle2
from swtpm_timing.tpm import public_rsa, swtpm
from swtpm_timing.tpm.connection import Relay
from swtpm_timing.tpm.tpm12 import sized
from swtpm_timing.tpm.wire import TpmError

NONCE = bytes(range(20))
AUTHFAIL, KEYHANDLE, MIGRATE_FAIL, DECRYPT_ERROR = 0x01, 0x0C, 0x0F, 0x21


class Wiretap(Relay):
    heard = b""

    def _exchange(self, request):
        response = super()._exchange(request)
        Wiretap.heard += request + response
        return response


@pytest.fixture(scope="module", params=["1.2", "2.0"])
def world(request, owned):
    """Three members, of which the first has made a key, and an outsider."""
    with ExitStack() as stack:
        parties = []
        for _ in range(4):
            if request.param == "1.2":
                tpm = stack.enter_context(designs.untimed("1.2", ["oracle"], owned.state))
                parties.append(oracle.Party(Wiretap(tpm.connection)))
            else:
                tpm = stack.enter_context(swtpm.started("2.0"))
                parties.append(oracle2.Party(Wiretap(tpm.connection)))
        members = [party.member for party in parties[:3]]
        yield parties, members, parties[0].create(members, NONCE)


def refusal(action, *arguments):
    with pytest.raises(TpmError) as raised:
        action(*arguments)
    return raised.value.rc


def test_members_compute_one_function_whose_key_never_crosses_a_bus(world):
    (source, *others, _), members, key = world
    handles = [
        party.install(key, members, NONCE, source.export(key, members, party.member))
        for party in others
    ]
    answer = source.query(key.handle, b"question")
    assert [p.query(h, b"question") for p, h in zip(others, handles, strict=True)] == 2 * [answer]
    assert source.query(key.handle, b"another") != answer

    size, algorithm = len(answer), {20: "sha1", 32: "sha256"}[len(answer)]
    candidates = {Wiretap.heard[at : at + size] for at in range(len(Wiretap.heard))}
    assert len(candidates) > 2000
    assert all(hmac.digest(one, b"question", algorithm) != answer for one in candidates)


def test_a_tpm_that_is_not_on_the_list_is_refused(world):
    (source, member, _, outsider), members, key = world
    widened = [*members, outsider.member]
    for claimed in (members, widened):
        assert refusal(source.export, key, claimed, outsider.member) in (MIGRATE_FAIL, 0x1C4, 0x99D)
    anothers = source.export(key, members, member.member)
    refusal(outsider.install, key, members, NONCE, anothers)


def test_a_destination_checks_the_certificate_and_the_list(world):
    (source, member, _, outsider), members, key = world
    blob = source.export(key, members, member.member)
    with pytest.raises(Refused, match="did not certify"):
        member.install(key, members, bytes(20), blob)
    with pytest.raises(Refused, match="did not certify"):
        member.install(key, [outsider.member, *members], NONCE, blob)
    with pytest.raises(Refused, match="other TPMs"):
        member.install(key, members[:2], NONCE, blob)


@pytest.mark.parametrize("world", ["1.2"], indirect=True)
def test_a_key_that_the_host_knows_is_neither_loaded_nor_certified(world):
    (source, *_), members, key = world
    secret = os.urandom(20)
    public = key.public[:20] + hashlib.sha1(b"HMAC key" + secret).digest()

    def encrypted(inside):
        return sized(public_rsa.tpm12_encrypt(source.member.storage, inside))

    forged = b"\2" + bytes(20) + hashlib.sha1(public).digest() + secret
    assert refusal(source.load, sized(public) + encrypted(forged)) == DECRYPT_ERROR

    call, listed = source.tpm.call, sized(oracle.destinations(members))
    convert = oracle.Ordinal.CONVERT_MIGRATION
    migrating = encrypted(b"\4" + secret)
    assert refusal(call, convert, listed + sized(key.public) + migrating) == DECRYPT_ERROR
    imported = source.load(call(convert, listed + sized(public) + migrating).rest)
    handles = [imported, source.load(source.identity_blob)]
    assert refusal(call, oracle.Ordinal.CERTIFY_KEY, NONCE, handles) == KEYHANDLE
    assert refusal(source.query, handles[1], b"") == KEYHANDLE


@pytest.mark.parametrize("world", ["1.2"], indirect=True)
def test_nothing_is_made_or_sent_without_the_owner(world):
    (source, *_), members, key = world
    assert refusal(source.tpm.call, oracle.Ordinal.CREATE_KEY, NONCE) == AUTHFAIL
    to_itself = sized(oracle.destinations(members)) + sized(source.member.storage) + key.blob
    assert refusal(source.tpm.call, oracle.Ordinal.CREATE_BLOB, to_itself) == AUTHFAIL
    blob = replace(key, blob=source.identity_blob)
    assert refusal(source.export, blob, members, members[1]) == MIGRATE_FAIL


def test_reproduce_oracle():
    result = json.loads(cli("reproduce", "oracle", "--json").stdout)
    assert len(result["commands"]) == 7
    assert all(abs(row["our_ms"] - row["model_ms"]) < 5 for row in result["commands"])
    totals = {row["name"]: row for row in result["totals"]}
    for name in ("source: constant", "source: for each party", "destination"):
        assert totals[name]["our_ms"] == pytest.approx(totals[name]["paper_ms"], abs=5)
        assert totals[name]["tpm2_ms"] > 0
    assert 19 < totals["query: TPM_HMAC"]["our_ms"] < 27
