"""trusted-boot's verifier, on logs that are made here. test_trusted_boot gives it real ones."""

import hashlib
import struct
from contextlib import suppress
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swtpm_timing.attestation import digest, pcr_value
from swtpm_timing.errors import Refused

logs, known_good, appraisal = (
    import_module(f"swtpm_timing.data.scenarios.trusted-boot.{name}")
    for name in ("logs", "known_good", "appraisal")
)

EV_NO_ACTION, EV_IPL = 3, 13
both_versions = pytest.mark.parametrize("version", ["1.2", "2.0"])


def sized(data):
    return struct.pack("<I", len(data)) + data


def event_log(version, events):
    if version == "1.2":
        log, bank = b"", b""
    else:
        banks = b"Spec ID Event03\0" + bytes(8) + struct.pack("<IHHB", 1, 0xB, 32, 0)
        log = struct.pack("<II20x", 0, EV_NO_ACTION) + sized(banks)
        bank = struct.pack("<IH", 1, 0xB)
    for pcr, kind, data in events:
        log += struct.pack("<II", pcr, kind) + bank + digest(version, data) + sized(b"words")
    return log


def template(path):
    return sized(b"sha256:\0" + hashlib.sha256(path).digest()) + sized(path + b"\0") + sized(b"")


def ima_entry(path, violation=False):
    listed = bytes(20) if violation else hashlib.sha1(template(path)).digest()
    return struct.pack("<I", 10) + listed + sized(b"ima-sig") + sized(template(path))


def ima_pcr(version, *paths):
    return pcr_value(version, [digest(version, template(path)) for path in paths])


@both_versions
def test_an_event_cannot_be_dropped_moved_or_passed_off_as_a_remark(version):
    first, second = (9, EV_IPL, b"kernel"), (9, EV_IPL, b"initrd")
    digests = [digest(version, b"kernel"), digest(version, b"initrd")]
    quoted = {9: pcr_value(version, digests)}
    honest = event_log(version, [first, (9, EV_NO_ACTION, b""), second])
    assert logs.replay_events(version, honest, quoted) == {9: digests}
    for events in ([first], [second, first], [first, (9, EV_NO_ACTION, b"initrd")]):
        with pytest.raises(Refused, match="does not replay to the quoted PCR 9"):
            logs.replay_events(version, event_log(version, events), quoted)


@both_versions
def test_the_ima_log_may_be_longer_than_the_quote_but_not_shorter(version):
    paths = [b"boot_aggregate", b"/a", b"/later"]
    log = b"".join(map(ima_entry, paths))
    assert [one.path for one in logs.replay_ima(version, log, ima_pcr(version, *paths[:2]))] == [
        "/a"
    ]
    for quoted in (ima_pcr(version, *paths, b"/hidden"), ima_pcr(version)):
        with pytest.raises(Refused, match="does not replay to the quoted PCR 10"):
            logs.replay_ima(version, log, quoted)


@both_versions
def test_a_violation_vouches_for_no_digest(version):
    start = digest(version, template(b"boot_aggregate"))
    quoted = pcr_value(version, [start, b"\xff" * len(start)])
    log = ima_entry(b"boot_aggregate") + ima_entry(b"/a", violation=True)
    assert logs.replay_ima(version, log, quoted) == [logs.File("/a", None)]


def test_each_difference_is_named_and_nothing_else():
    stage = known_good.Stage
    good = known_good.KnownGood(
        {2: [stage("separator", b"s")], 9: [stage("kernel", b"k"), stage("initrd", b"i")]},
        {"/a": {b"a"}, "/b": {b"b"}},
    )
    files = [("/a", b"a"), ("/b", b"a"), ("/\x1b[2J", b"a"), ("/a", None)]
    events = {2: [b"option ROM", b"s"], 9: [b"k", b"k"]}
    assert list(appraisal.differences(good, events, [logs.File(*one) for one in files])) == [
        "2 measurements in PCR 2 instead of 1",
        "changed initrd",
        "changed /b",
        r"unknown /\x1b[2J",
        "/a written while in use",
    ]


@both_versions
@settings(derandomize=True, deadline=None)
@given(at=st.integers(0, 250), cut=st.integers(0, 8), put=st.binary(max_size=8))
def test_a_damaged_log_is_refused_or_says_the_same(version, at, cut, put):
    def damaged(log):
        return log[:at] + put + log[at + cut :]

    kernel = digest(version, b"kernel")
    with suppress(Refused):
        log = damaged(event_log(version, [(9, EV_IPL, b"kernel")]))
        assert logs.replay_events(version, log, {9: pcr_value(version, [kernel])}) == {9: [kernel]}
    with suppress(Refused):
        log = damaged(ima_entry(b"boot_aggregate") + ima_entry(b"/a"))
        files = logs.replay_ima(version, log, ima_pcr(version, b"boot_aggregate", b"/a"))
        assert files == [logs.File("/a", hashlib.sha256(b"/a").digest())]
