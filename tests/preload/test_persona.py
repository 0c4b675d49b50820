"""A swtpm under a persona: what it says of itself, and what it refuses."""

from contextlib import contextmanager

import msgspec
import pytest

from fixtures.tpms import run_tool, tpm2_tools
from swtpm_timing import profiles, traces
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.profiles import abilities
from swtpm_timing.tpm import capabilities, swtpm
from swtpm_timing.tpm import tpm2 as templates
from swtpm_timing.tpm.connection import code_of
from swtpm_timing.tpm.tpm2 import (
    EMPTY,
    EMPTY_PASSWORD,
    NULL,
    NULL_HIERARCHY,
    OWNER,
    SHA256,
    Code,
    Tpm2,
    algorithm,
    sized,
)
from swtpm_timing.tpm.wire import TpmError, frame, u8, u16, u32
from tools.chroots.tree import SOURCE
from tools.shipped_profiles import personas

SLB9665, SLB9670 = "infineon-slb9665", "infineon-slb9670"
PERSONA = profiles.find(SLB9670).persona
SHA384 = algorithm("SHA384")
KEY, INDEX = 0x80000000, 0x01000001  # The refusal comes before a handle is looked up.


@contextmanager
def started(name, persona=True, **more):
    options = Options(mode="account", variance="mean")
    profile = profiles.load(name)
    with swtpm.started("2.0", profile, options, persona=persona, in_memory=True, **more) as tpm:
        yield tpm


@pytest.fixture(scope="module")
def chip():
    with started(SLB9670) as running:
        yield running


@pytest.fixture(scope="module")
def stock():
    with swtpm.started("2.0") as running:
        yield running


@pytest.fixture(scope="module")
def libtpms(stock):
    return capabilities.persona(Tpm2(stock.connection), "libtpms")


def latest(running):
    last_line = running.trace.path.read_bytes().splitlines()[-1]
    return msgspec.json.decode(last_line, type=traces.Record)


def request(code, parameters, handles=(), sessions=None):
    body = b"".join(map(u32, handles))
    if sessions is None:
        return frame(0x8001, code, body + parameters)
    return frame(0x8002, code, body + u32(len(sessions)) + sessions + parameters)


def primary(template, password=b"", pcrs=bytes(4), sessions=EMPTY_PASSWORD):
    parameters = sized(sized(password) + EMPTY) + sized(template) + EMPTY + pcrs
    return request(Code.CreatePrimary, parameters, [NULL_HIERARCHY], sessions)


def session(cipher, digest, nonce=16):
    parameters = sized(bytes(nonce)) + EMPTY + u8(0) + cipher + digest
    return request(Code.StartAuthSession, parameters, [NULL_HIERARCHY] * 2)


def nv_index(size, name_algorithm=SHA256):
    public = u32(INDEX) + name_algorithm + u32(0x20002) + EMPTY + u16(size)
    return request(Code.NV_DefineSpace, EMPTY + sized(public), [OWNER], EMPTY_PASSWORD)


def cipher(name, bits, mode="CFB"):
    return algorithm(name) + u16(bits) + algorithm(mode)


def selection(digest):
    return u32(1) + digest + bytes.fromhex("03 010000")


P256 = templates.storage("ECC-NIST_P256")
P384 = templates.storage("ECC-NIST_P384")
ENCRYPTING = u32(0x02000000) + sized(bytes(16)) + u8(0x21) + sized(bytes(32))

# What an SLB 9670 lacks: the request, the response code, and the name in the trace.
REFUSED = {
    "command": (request(Code.EncryptDecrypt2, EMPTY, [KEY]), 0x143, "TPM2_EncryptDecrypt2"),
    "command in a policy": (
        request(Code.PolicyCommandCode, u32(Code.EncryptDecrypt), [0x03000000]),
        0x1E4,
        "TPM2_EncryptDecrypt",
    ),
    "long command": (request(Code.Load, sized(bytes(1500)), [KEY]), 0x142, "max_command_size"),
    "curve": (primary(P384), 0x2E6, "p384"),
    "curve behind an encrypted secret": (
        primary(P384, b"x" * 40, sessions=ENCRYPTING),
        0x2E6,
        "p384",
    ),
    "bare curve": (request(0x178, u16(4)), 0x1E6, "p384"),
    "RSA key": (primary(templates.storage("RSA-3072")), 0x2C4, "rsa3072"),
    "parent's cipher": (
        primary(P256.replace(templates.AES_128_CFB, cipher("AES", 256))),
        0x2C4,
        "aes256",
    ),
    "name algorithm": (primary(P256.replace(SHA256, SHA384, 1)), 0x2C3, "sha384"),
    "HMAC key's hash": (primary(templates.ordinary("HMAC-SHA512")), 0x2C3, "sha512"),
    "cipher": (primary(templates.ordinary("CAMELLIA-128")), 0x2D6, "camellia"),
    "mode": (primary(templates.ordinary("AES-128", mode="CBC")), 0x2C9, "cbc"),
    "creation PCRs": (primary(P256, pcrs=selection(SHA384)), 0x4C3, "sha384"),
    "long password": (primary(P256, bytes(33)), 0x1D5, "max_digest"),
    "external key": (request(Code.LoadExternal, EMPTY + sized(P384) + u32(OWNER)), 0x2E6, "p384"),
    "scheme": (
        request(Code.Sign, sized(bytes(32)) + algorithm("SM2") + SHA256, [KEY], EMPTY_PASSWORD),
        0x2D2,
        "sm2",
    ),
    "scheme's hash": (
        request(Code.Sign, sized(bytes(48)) + algorithm("ECDSA") + SHA384, [KEY], EMPTY_PASSWORD),
        0x2C3,
        "sha384",
    ),
    "padding's hash": (
        request(Code.RSA_Encrypt, EMPTY + algorithm("OAEP") + SHA384 + EMPTY, [KEY]),
        0x2C3,
        "sha384",
    ),
    "session's hash": (session(NULL, SHA384, nonce=48), 0x5C3, "sha384"),
    "session's cipher": (session(cipher("AES", 256), SHA256), 0x4C4, "aes256"),
    "hash": (request(Code.Hash, EMPTY + SHA384 + u32(OWNER)), 0x2C3, "sha384"),
    "hash sequence": (request(Code.HashSequenceStart, EMPTY + SHA384), 0x2C3, "sha384"),
    "bank": (request(Code.PCR_Read, selection(SHA384)), 0x1C3, "sha384"),
    "second digest": (
        request(
            Code.PCR_Extend, u32(2) + SHA256 + bytes(32) + SHA384 + bytes(48), [16], EMPTY_PASSWORD
        ),
        0x1C3,
        "sha384",
    ),
    "NV name algorithm": (nv_index(8, SHA384), 0x2C3, "sha384"),
    "NV write": (
        request(Code.NV_Write, sized(bytes(769)) + u16(0), [OWNER, INDEX], EMPTY_PASSWORD),
        0x1D5,
        "nv_buffer_max",
    ),
    "NV read": (
        request(Code.NV_Read, u16(1024) + u16(0), [OWNER, INDEX], EMPTY_PASSWORD),
        0x1D5,
        "nv_buffer_max",
    ),
    "question": (
        request(Code.TestParms, algorithm("SYMCIPHER") + cipher("AES", 256)),
        0x1C4,
        "aes256",
    ),
}


@pytest.mark.parametrize(("command", "rc", "name"), REFUSED.values(), ids=REFUSED)
def test_what_the_chip_lacks_is_refused_and_costs_no_work(chip, stock, command, rc, name):
    assert hex(code_of(chip.connection.transmit(command))) == hex(rc)
    record = latest(chip)
    assert (record.rc, record.refused, record.ops) == (rc, name, {})
    assert code_of(stock.connection.transmit(command)) != rc
    for handle in (tpm := Tpm2(stock.connection)).handles(KEY) + tpm.handles(0x02000000):
        tpm.flush(handle)


def test_a_secret_that_is_encrypted_is_left_to_libtpms(chip):
    chip.connection.transmit(primary(P256, bytes(33), sessions=ENCRYPTING))
    record = latest(chip)
    assert (record.refused, record.needs.limits) == (None, {})


def test_an_index_may_be_as_large_as_the_chips_and_no_larger():
    with started(SLB9665) as tpm:
        assert code_of(tpm.connection.transmit(nv_index(1665))) == 0x2D5
        assert code_of(tpm.connection.transmit(nv_index(1664))) == 0


def pages(tpm, capability, entry_size, size):
    entries, first = [], 0
    while True:
        reply = tpm.call(Code.GetCapability, u32(capability) + u32(first) + u32(size))
        has_more, _, count = reply.number(1), reply.number(4), reply.number(4)
        entries += [reply.take(entry_size) for _ in range(count)]
        assert not reply.rest
        if not has_more:
            assert count <= size
            return entries
        assert count == size
        first = (int.from_bytes(entries[-1][: 4 if entry_size == 4 else 2]) & 0x2000FFFF) + 1


@pytest.mark.parametrize(("capability", "entry_size", "count"), [(0, 6, 19), (2, 4, 96), (8, 2, 2)])
def test_pages_of_any_size_give_the_same_list(chip, capability, entry_size, count):
    tpm = Tpm2(chip.connection)
    whole = pages(tpm, capability, entry_size, 1000)
    assert len(whole) == count
    for size in (1, 2, 7, count - 1, count):
        assert pages(tpm, capability, entry_size, size) == whole
    none = tpm.call(Code.GetCapability, u32(capability) + u32(0) + u32(0))
    assert none.rest == u8(1) + u32(capability) + u32(0)


def test_the_counts_are_those_of_the_lists(chip):
    tpm = Tpm2(chip.connection)
    commands = len(pages(tpm, 2, 4, 1000))
    assert tpm.properties(0x129, 3) == {0x129: commands, 0x12A: commands, 0x12B: 0}
    assert tpm.properties(0x20D, 1) == {0x20D: 2}


def test_nothing_else_shows_a_hash_that_the_chip_lacks(chip):
    tpm = Tpm2(chip.connection)
    assert len(tpm.call(Code.GetRandom, u16(64)).sized(2)) == 32
    digests = tpm.call(Code.PCR_Event, sized(b"event"), authorized=[16]).rest
    assert (digests[:4], len(digests)) == (u32(2), 4 + 22 + 34)
    untested = tpm.call(0x142, u32(0))
    names = {abilities.name_of("algorithms", untested.number(2)) for _ in range(untested.number(4))}
    assert names <= set(PERSONA.lists["algorithms"].known)


REPORTS = personas.reports_in(SOURCE / "profiles/measurements")
# The runs of these firmware versions disagree with one another, on these commands.
DISPUTED = {
    "intel-ptt-403.1": {"TPM2_EncryptDecrypt2"},
    "stmicro-st33-73.64": {"TPM2_EncryptDecrypt", "TPM2_EncryptDecrypt2"},
}


@pytest.mark.parametrize("chip", REPORTS)
def test_each_chip_answers_as_its_runs_did_as_far_as_libtpms_can(chip, libtpms):
    with started(chip, trace=False) as running:
        found = capabilities.persona(Tpm2(running.connection), "test")
    for report in REPORTS[chip]:
        for name, value in report.properties.items():
            most = libtpms.values[name] if name in abilities.LIMITS else None
            expected = min(filter(None, [value, most]), default=0) if most is not None else value
            assert found.values[name] == expected, name
        for kind in ("commands", "algorithms", "curves"):
            expected = {name for name in getattr(report, kind) if libtpms.has(kind, name)}
            assert expected ^ set(found.lists[kind].known) <= DISPUTED.get(chip, set())
        assert set(report.active_pcr_banks) <= found.lists["pcr_banks"].known.keys()
        assert found.lists["pcr_banks"].known.keys() <= set(report.algorithms)
        for name, has in report.persona("").lists["key_sizes"].known.items():
            assert found.has("key_sizes", name) == (has and libtpms.has("key_sizes", name)), name


def fails(running, line):
    """Run one of tpm2-tools."""
    done = run_tool(running, line)
    tpm2_tools(running, "flushcontext -t")
    return done.returncode != 0


def last_rc(running, line):
    """Run one of tpm2-tools, which must fail, and return the code of the command refused."""
    assert fails(running, line)
    return [record.rc for record in running.records() if record.refused][-1]


def test_tpm2_tools_meet_the_limits_of_an_slb9665():
    with started(SLB9665) as tpm:
        tpm2_tools(tpm, "createprimary -G ecc -c parent")
        failed = fails(tpm, "tpm2_create -C parent -G hmac -c key")
        last = [r for r in tpm.records() if r.command.startswith("TPM2_Create")][-1]
        assert (failed, last.command, last.rc) in (
            (True, "TPM2_CreateLoaded", 0x143),  # tpm2-tools 5.4
            (False, "TPM2_Create", 0),  # tpm2-tools 5.8
        )
        assert last_rc(tpm, "tpm2_createprimary -G rsa2048:aes256cfb") == 0x2C4


def test_tpm2_tools_meet_the_limits_of_an_slb9670_and_stock_swtpm_opens_the_state():
    with started(SLB9670) as tpm:
        (tpm.folder / "block").write_bytes(b"0123456789abcdef" * 64)
        tpm2_tools(tpm, "createprimary -G ecc -c parent", "create -C parent -G aes128 -c aes")
        assert last_rc(tpm, "tpm2_encryptdecrypt -c aes -o out block") == 0x143
        assert last_rc(tpm, "tpm2_createprimary -G ecc384") == 0x2E6
        tpm2_tools(tpm, "nvdefine -C o -s 1024 1", "nvwrite -C o -i block 1")
        writes = [r.needs.limits for r in tpm.records() if r.command == "TPM2_NV_Write"]
        assert writes == [{"nv_buffer_max": 768}, {"nv_buffer_max": 256}]
        with swtpm.started("2.0", state=tpm.state) as afterwards:
            again = Tpm2(afterwards.connection)
            whole = again.call(
                Code.NV_Read, u16(1024) + u16(0), authorized=[OWNER], handles=[INDEX]
            )
            assert whole.sized(2) == (tpm.folder / "block").read_bytes()
            again.create_primary(P384)


def test_without_the_option_only_the_needs_are_recorded(libtpms):
    with started(SLB9670, persona=False) as running:
        tpm = Tpm2(running.connection)
        tpm.create_primary(P384)
        needs = running.records()[-1].needs
        assert (needs.algorithms, needs.curves) == (("ecc", "sha256", "aes", "cfb"), ("p384",))
        assert capabilities.persona(tpm, "libtpms") == libtpms
        assert "persona" not in running.trace.header


def test_a_fault_comes_before_a_refusal_and_an_extensions_commands_stay():
    busy = Fault.from_spec("TPM2_CreatePrimary,answer=retry,nth=1")
    with started(SLB9670, faults=[busy], extensions=["post-quantum"]) as running:
        assert [code_of(running.connection.transmit(primary(P384))) for _ in "12"] == [0x922, 0x2E6]
        running.connection.transmit(request(0x20000303, b""))
        record = running.records()[-1]
        assert ("0x" not in record.command, record.refused) == (True, None)


def test_a_persona_can_be_changed_through_extends(tmp_path):
    (tmp_path / "what-if.toml").write_text(f"""
        format = 1
        extends = "{SLB9670}"
        [persona]
        curves = {{ has = ["NIST_P384"], lacks = ["p256"], basis = "assumed", source = "what if" }}
        pcr_banks = {{ lacks = ["SHA1"], basis = "assumed", source = "what if" }}
        limits = {{ input_buffer = 512, basis = "assumed", source = "what if" }}
        identity = {{ vendor_string_2 = "999", basis = "assumed", source = "what if" }}
    """)
    with started(tmp_path / "what-if.toml") as running:
        tpm = Tpm2(running.connection)
        found = capabilities.persona(tpm, "test")
        assert list(found.lists["curves"].known) == ["p384", "bn256"]
        assert list(found.lists["pcr_banks"].known) == ["sha256"]
        assert found.values["vendor_string_2"].to_bytes(4) == b"999\0"
        tpm.call(Code.Hash, sized(bytes(512)) + algorithm("SHA1") + u32(OWNER))
        with pytest.raises(TpmError, match="0x1d5"):
            tpm.call(Code.Hash, sized(bytes(513)) + SHA256 + u32(OWNER))
        with pytest.raises(TpmError, match="0x1c3"):
            tpm.call(Code.PCR_Read, selection(algorithm("SHA1")))
