"""Every command of the three designs, cut short, made longer, mistagged or scrambled."""

import random

import pytest

from swtpm_timing.launch import extension_files
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs import oracle
from swtpm_timing.papers.designs.counters import TreeCounters
from swtpm_timing.papers.designs.post_quantum import Algorithm, PostQuantumTpm
from swtpm_timing.tpm.connection import Relay, code_of
from swtpm_timing.tpm.wire import frame


class Collector(Relay):
    def __init__(self, inner):
        super().__init__(inner)
        self.requests = {}

    def _exchange(self, request):
        self.requests[code_of(request)] = request
        return super()._exchange(request)


def use_tpm12(connection):
    party, nonce = oracle.Party(connection), bytes(20)
    members = [party.member]
    key = party.create(members, nonce)
    party.query(party.install(key, members, nonce, party.export(key, members, party.member)), b"x")
    TreeCounters(connection, 4).read(1, nonce)


def use_tpm2(connection):
    tpm = PostQuantumTpm(connection)
    key = tpm.create(Algorithm.HYBRID)
    tpm.verify(key, b"digest", tpm.sign(key, b"digest"))
    tpm.quote(key, b"nonce", [0])
    tpm.delete(tpm.create(Algorithm.ECDSA))


@pytest.mark.parametrize(
    ("version", "extensions", "use"),
    [("1.2", ["oracle", "hash-tree"], use_tpm12), ("2.0", ["post-quantum"], use_tpm2)],
)
def test_malformed_bytes_get_a_tpm_error(owned, version, extensions, use):
    lines = extension_files.manifest(extensions, version).splitlines()
    claimed = [int(line.split()[1]) for line in lines if line.startswith("claim")]
    chance = random.Random(0)
    with designs.untimed(version, extensions, owned.state if version == "1.2" else None) as tpm:
        collector = Collector(tpm.connection)
        use(collector)
        for code in claimed:
            request = collector.requests[code]
            tag, body = int.from_bytes(request[:2]), request[10:]
            cuts = {*range(min(len(body), 8)), *chance.sample(range(len(body)), min(len(body), 8))}
            bodies = [body + b"\0", body + bytes(100), *(body[:size] for size in cuts)]
            for bad in (frame(tag + 1, code, body), *(frame(tag, code, one) for one in bodies)):
                assert code_of(tpm.connection.transmit(bad)), f"{code:#x} took {bad.hex()}"
            # These may still be valid. None may make the extension raise.
            for _ in range(30 if body and code >= 0x20000000 else 0):
                scrambled = bytearray(body)
                scrambled[chance.randrange(min(len(body), chance.choice([12, 4096])))] ^= 0xFF
                tpm.connection.transmit(frame(tag, code, bytes(scrambled)))
        assert "extension failed" not in (tpm.folder / "log").read_text()
