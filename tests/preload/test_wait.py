"""A reply is never early, and a long wait blocks nothing that should end it.

The waits that must end are ten minutes long, so no bound here is tight.
"""

import json
import os
import select
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from fixtures.cli import COMMAND
from fixtures.virsh import eventually
from swtpm_timing import profiles, traces
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import SocketConnection
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import frame, u16, u32
from tools.bench.common import GET_RANDOM, flat_profile

PATIENCE_S = 30
PPOLL = "271 "  # on x86-64
GET_CAPABILITY, SHUTDOWN, SET_LOCALITY, CANCEL = u32(1), u32(3), u32(5) + u32(0), u32(9)
INIT = u32(2) + u32(0)


@pytest.fixture
def slow(tmp_path):
    """Start a swtpm whose TPM2_GetRandom takes so long, and whose other commands take no time."""

    def start(time_ms, **options):
        (tmp_path / "slow.toml").write_text(
            'format = 1\nextends = "instant"\n[[commands]]\ncommand = "TPM2_GetRandom"\n'
            f'time_ms = {time_ms}\nin_bytes = 12\nout_bytes = 44\nbasis = "assumed"\nsource = "x"'
        )
        return swtpm.started("2.0", profiles.load(tmp_path / "slow.toml"), Options(**options))

    return start


def connect(path):
    connection = SocketConnection(path)
    connection.socket.settimeout(PATIENCE_S)
    return closing(connection.socket)


def begin_command(tpm):
    tpm.connection.socket.settimeout(PATIENCE_S)
    tpm.connection.socket.sendall(GET_RANDOM)
    assert not select.select([tpm.connection.socket], [], [], 0.3)[0]


def interruption(tpm):
    deadline = time.monotonic() + PATIENCE_S
    while len(tpm.records()) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    return tpm.records()[1].interrupted


@pytest.mark.parametrize("time_ms", [0.05, 0.3, 2, 30])
def test_no_reply_is_early(time_ms):
    with swtpm.started("2.0", flat_profile(time_ms)) as tpm:
        for _ in range(20):
            tpm.connection.transmit(GET_RANDOM)
            assert tpm.connection.last_ms >= time_ms
        assert all(r.delivered_ms >= r.charged_ms == time_ms for r in tpm.records())
        assert len(tpm.records()) == 21


def test_account_mode_charges_without_waiting(slow):
    with slow(600_000, mode="account", scale=0.5) as tpm:
        tpm.connection.socket.settimeout(PATIENCE_S)
        tpm.connection.transmit(GET_RANDOM)
        assert tpm.records()[1].charged_ms == 300_000


def test_a_host_that_is_slower_than_the_chip_is_on_the_record():
    with swtpm.started("1.2", profiles.find("instant")) as tpm:
        Tpm12(tpm.connection).create_endorsement_key()
        assert tpm.records()[-1].late


@pytest.mark.parametrize("connected_before", [True, False])
@pytest.mark.parametrize("message", [GET_CAPABILITY, CANCEL])
def test_a_control_message_ends_the_wait(slow, message, connected_before):
    with slow(600_000) as tpm:
        if not connected_before:
            begin_command(tpm)
        with connect(tpm.control_socket) as control:
            if connected_before:
                control.sendall(GET_CAPABILITY)
                assert control.recv(64)
                begin_command(tpm)
            control.sendall(message)
            assert control.recv(64)
        assert len(tpm.connection.receive()) == 44
        assert interruption(tpm) == "control"


def test_a_shutdown_is_not_held_up(slow):
    with slow(600_000) as tpm:
        begin_command(tpm)
        with connect(tpm.control_socket) as control:
            control.sendall(SHUTDOWN)
        assert tpm.process.wait(PATIENCE_S) == 0


def test_a_reset_is_neither_held_up_nor_charged():
    """swtpm 0.10 first sends a TPM2_Shutdown of its own. A client's is a command like any other."""
    stall = Fault("TPM2_Shutdown", stall_ms=2000 * PATIENCE_S)
    with swtpm.started("2.0", flat_profile(1), faults=[stall]) as tpm:
        with connect(tpm.control_socket) as control:
            control.sendall(INIT)
            assert control.recv(4) == u32(0)
        assert [record.command for record in tpm.records()] == ["TPM2_Startup"]
    with swtpm.started("2.0", flat_profile(1)) as tpm:
        tpm.connection.transmit(frame(0x8001, 0x145, u16(0)))
        assert (tpm.records()[-1].command, tpm.records()[-1].charged_ms) == ("TPM2_Shutdown", 1)


def test_a_signal_is_not_held_up(slow):
    with slow(600_000) as tpm:
        begin_command(tpm)
        tpm.process.send_signal(signal.SIGTERM)
        tpm.process.wait(PATIENCE_S)
        assert interruption(tpm) == "signal"


def test_a_closed_socket_ends_the_wait(slow):
    with slow(600_000) as tpm:
        begin_command(tpm)
        tpm.connection.close()
        assert interruption(tpm) == "closed"


def test_a_client_that_has_only_finished_writing_waits_in_full(slow):
    with slow(1500) as tpm:
        begin_command(tpm)
        tpm.connection.socket.shutdown(socket.SHUT_WR)
        assert len(tpm.connection.receive()) == 44
        assert tpm.records()[1].delivered_ms >= 1500


def test_a_client_that_has_finished_writing_gives_way_to_the_next(slow):
    with slow(600_000) as tpm:
        begin_command(tpm)
        tpm.connection.socket.shutdown(socket.SHUT_WR)
        with connect(tpm.data_socket):
            assert interruption(tpm) == "closed"


def test_other_clients_and_further_commands_wait_their_turn(slow):
    with slow(1500) as tpm:
        begin_command(tpm)
        tpm.connection.socket.sendall(GET_RANDOM)
        with connect(tpm.control_socket):
            pass
        with connect(tpm.data_socket), connect(tpm.control_socket) as control:
            control.sendall(SET_LOCALITY)
            assert control.recv(64) == u32(0)
            assert len(tpm.connection.socket.recv(88, socket.MSG_PEEK)) >= 44
        assert tpm.records()[1].delivered_ms >= 1500


def test_a_signal_ends_the_wait_of_swtpms_own_startup(tmp_path):
    stall = f"TPM2_Startup,stall_ms={2000 * PATIENCE_S}"
    arguments = ["--tpmstate", f"dir={tmp_path}", "--flags", "not-need-init,startup-clear"]
    arguments += ["--server", f"type=unixio,path={tmp_path}/data"]
    run = [COMMAND, "run", "--profile", "instant", "--fault", stall, "--trace", tmp_path / "trace"]
    with subprocess.Popen([*run, "--", "swtpm", "socket", "--tpm2", *arguments]) as process:
        try:
            eventually((tmp_path / "data").exists)
            eventually(lambda: Path(f"/proc/{process.pid}/syscall").read_text().startswith(PPOLL))
            process.terminate()
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()
    assert [record.interrupted for record in traces.read(tmp_path / "trace")] == ["signal"]


@pytest.mark.parametrize("has_reader", [True, False])
def test_a_trace_that_nobody_reads_blocks_nothing(tmp_path, has_reader):
    os.mkfifo(fifo := tmp_path / "trace")
    with ExitStack() as stack:
        if has_reader:
            stack.callback(os.close, os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
        run = [COMMAND, "run", "--profile", "instant", "--trace", fifo, "--", "swtpm"]
        tpm = stack.enter_context(swtpm.serving(run, "2.0", tmp_path))
        tpm.connection.socket.settimeout(PATIENCE_S)
        for _ in range(8000):
            assert len(tpm.connection.transmit(GET_RANDOM)) == 44
        reader = stack.enter_context(fifo.open("rb"))
        tpm.process.terminate()
        assert tpm.process.wait(PATIENCE_S) == 0
        _, *lines = map(json.loads, reader)
    assert [line["seq"] for line in lines] == list(range(1, len(lines) + 1))
    assert 100 < len(lines) < 8000
    assert "its reader does not keep up" in (tmp_path / "log").read_text()
