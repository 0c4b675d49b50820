"""What happens round a running TPM: new settings, lost files, a full disk, a kill."""

import os
import random
import resource
import signal
import threading
from contextlib import contextmanager, suppress

import pytest

from swtpm_timing import profiles, traces
from swtpm_timing.errors import Error
from swtpm_timing.faults import Fault
from swtpm_timing.launch import compiler, preloading
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.wire import call, u16, u32
from swtpm_timing.virt.status import read_counters
from tools.bench.common import GET_RANDOM, flat_profile

ACCOUNT = Options(mode="account")


@pytest.fixture
def live(tmp_path, monkeypatch):
    """Start a swtpm as the libvirt wrapper does: it reloads its settings, and keeps its status."""
    files = {"SWTPM_TIMING_STATUS": tmp_path / "status", "SWTPM_TIMING_RECENT": tmp_path / "recent"}
    plain = preloading.environment
    extra = {"SWTPM_TIMING_RELOAD": "1", **files}
    monkeypatch.setattr(preloading, "environment", lambda *a, **k: plain(*a, **k) | extra)

    @contextmanager
    def start():
        with swtpm.started("2.0", flat_profile(1), ACCOUNT) as tpm:
            tpm.connection.transmit(GET_RANDOM)
            yield tpm

    return start


def replace_settings(tpm, text):
    (tpm.folder / "draft").write_text(text)
    (tpm.folder / "draft").replace(tpm.folder / "table")


def test_new_settings_count_from_the_next_command(live, tmp_path):
    with live() as tpm:
        fault = Fault("TPM2_GetRandom", answer="retry", nth=2)
        replace_settings(
            tpm,
            compiler.compile_settings(flat_profile(7), Settings(options=ACCOUNT, faults=(fault,))),
        )
        for _ in range(2):
            tpm.connection.transmit(GET_RANDOM)
        before, first, second = tpm.records()[1:]
        status = read_counters(tmp_path / "status")
        assert (status.pid, status.commands, status.charged_ms) == (tpm.process.pid, 4, 16)
    assert [r.charged_ms for r in (before, first, second)] == [1, 7, 7]
    assert first.changed["digest"] == status.digest == profiles.digest(flat_profile(7))
    assert (second.changed, second.fault, status.faulted) == (None, "retry", 1)


def test_no_damage_to_the_settings_takes_the_tpm_down(live):
    other_version = compiler.compile_settings(profiles.find("infineon-1.2"), Settings())
    with live() as tpm:
        file = tpm.folder / "table"
        for damage in (
            lambda: replace_settings(tpm, file.read_text()[:999]),
            lambda: replace_settings(tpm, other_version),
            lambda: file.write_bytes(random.Random(0).randbytes(5 << 20)),
            lambda: file.write_text(""),
            file.unlink,
            lambda: os.mkfifo(file),
            lambda: (file.unlink(), file.mkdir()),
        ):
            damage()
            assert len(tpm.connection.transmit(GET_RANDOM)) == 44
        assert {(r.charged_ms, r.changed) for r in tpm.records()} == {(1, None)}


def test_a_trace_ends_at_its_limit_and_the_ring_goes_on(live, tmp_path):
    with live() as tpm:
        replace_settings(
            tpm,
            compiler.compile_settings(
                flat_profile(1), Settings(options=Options(mode="account", trace_mib=1))
            ),
        )
        for _ in range(6000):
            tpm.connection.transmit(GET_RANDOM)
        assert 0.9 < tpm.trace.path.stat().st_size / 2**20 <= 1
        with pytest.warns(traces.TruncatedTraceWarning, match="reached its limit"):
            kept = len(tpm.records())
    assert kept + read_counters(tmp_path / "status").lost == 6002
    assert [r.seq for r in traces.recent(tmp_path / "recent")] == list(range(6002 - 255, 6003))


def test_a_trace_that_cannot_grow_ends_without_a_gap(live, tmp_path):
    with live() as tpm:
        resource.prlimit(tpm.process.pid, resource.RLIMIT_FSIZE, (10_000, -1))
        for number in range(200):
            assert len(tpm.connection.transmit(GET_RANDOM)) == 44
            if number == 100:
                resource.prlimit(tpm.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        with pytest.warns(traces.TruncatedTraceWarning, match="is cut off"):
            kept = len(tpm.records())
        tpm.stop()
        assert tpm.trace.is_whole() is False
    assert 10 < kept < 100
    assert kept + read_counters(tmp_path / "status").lost == 202


def test_a_trace_whose_write_failed_at_the_end_of_a_line_is_not_whole(live):
    with live() as tpm:
        assert tpm.trace.is_whole()
        limit = tpm.trace.path.stat().st_size
        resource.prlimit(tpm.process.pid, resource.RLIMIT_FSIZE, (limit, -1))
        tpm.connection.transmit(GET_RANDOM)
        resource.prlimit(tpm.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        assert tpm.trace.is_whole() is False
        tpm.stop()
        assert tpm.trace.is_whole() is False


def test_the_bus_takes_its_share_of_the_wait_but_not_of_the_charge(live):
    with live() as tpm:
        # More than users may ask for, so that a wait in full would be a time-out.
        compiled = compiler.compile_settings(
            flat_profile(600_100), Settings(options=Options(bus_ms=600))
        )
        replace_settings(tpm, compiled.replace(" 600000000 ", " 600000000000 "))
        tpm.connection.socket.settimeout(30)
        tpm.connection.transmit(GET_RANDOM)
        assert tpm.connection.last_ms >= 100
        assert tpm.records()[-1].charged_ms == 600_100


OWNER, COUNTER = u32(0x40000001), u32(0x01000001)
PASSWORD = u32(9) + u32(0x40000009) + bytes(5)


def nv(tpm, code, handles, parameters=b""):
    return call(tpm.connection, 0x8002, code, handles + PASSWORD + parameters)


def read_value(tpm):
    return int.from_bytes(nv(tpm, 0x14E, OWNER + COUNTER, u16(4) + u16(0)).rest[6:10])


def write_value(tpm, value):
    nv(tpm, 0x137, OWNER + COUNTER, u16(4) + u32(value) + u16(0))


def test_a_kill_during_nv_writes_loses_no_acknowledged_write():
    """KILLS=200 makes it a long run."""
    chance = random.Random(0)
    with swtpm.started("2.0") as first:
        public = COUNTER + u16(0x0B) + u32(0x20002) + u16(0) + u16(4)
        nv(first, 0x12A, OWNER, u16(0) + u16(len(public)) + public)
        write_value(first, 0)
        for _ in range(int(os.environ.get("KILLS", "20"))):
            acknowledged = 0
            with swtpm.started("2.0", flat_profile(0.5), state=first.state) as timed:
                write_value(timed, 0)
                kill = threading.Timer(chance.uniform(0, 0.02), timed.process.kill)
                kill.start()
                with suppress(Error, OSError):
                    while True:
                        write_value(timed, acknowledged + 1)
                        acknowledged += 1
                kill.join()
                assert timed.process.wait() == -signal.SIGKILL
                with swtpm.started("2.0", state=timed.state) as stock:
                    assert read_value(stock) in (acknowledged, acknowledged + 1)
