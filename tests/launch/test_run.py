"""`swtpm-timing run`, and the promise that timing changes nothing but time."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fixtures.cli import COMMAND, cli
from fixtures.tpms import PAPER_PRO, send_paper_commands
from swtpm_timing import profiles
from swtpm_timing._support import paths
from swtpm_timing.errors import Error
from swtpm_timing.launch import compiler, preloading
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import SocketConnection
from swtpm_timing.tpm.tpm12 import Tpm12, Usage
from swtpm_timing.tpm.wire import frame, u16, u32
from tools.bench.common import GET_RANDOM


def swtpm_arguments(folder, *more):
    server = ["--server", f"type=unixio,path={folder}/data"]
    flags = ["--flags", "not-need-init,startup-clear"]
    return ["swtpm", "socket", "--tpmstate", f"dir={folder}", *server, *flags, *more]


@contextmanager
def running(command, socket):
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None and not socket.exists():
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


def test_run_becomes_swtpm_with_its_filter_on(tmp_path):
    (tmp_path / "chip.pro").write_text(PAPER_PRO)
    arguments = swtpm_arguments(tmp_path, "--tpm2")
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"format":1,"an":"earlier trace"}\n')
    flags = ["--profile", tmp_path / "chip.pro", "--seed", "7", "--scale", "2", "--trace", trace]
    with running([COMMAND, "run", *flags, "--", *arguments], tmp_path / "data") as process:
        time.sleep(0.2)  # the socket exists a moment before it listens
        connection = SocketConnection(tmp_path / "data")
        connection.transmit(GET_RANDOM)
        connection.close()
        assert Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")[:-1] == arguments
        assert "Seccomp:\t2" in Path(f"/proc/{process.pid}/status").read_text()

    assert trace.stat().st_mode & 0o777 == 0o600
    header, *lines = map(json.loads, trace.read_text().splitlines())
    assert "command" not in header
    assert (header["format"], header["profile"], header["options"]["seed"]) == (1, "chip", 7)
    assert [(line["seq"], line["command"]) for line in lines] == [
        (1, "TPM2_Startup"),
        (2, "TPM2_GetRandom"),
    ]
    assert lines[1]["charged_ms"] == pytest.approx(2 * (19.225 + 12 * 0.0025 + 44 * 0.001))
    assert connection.last_ms >= lines[1]["delivered_ms"] >= lines[1]["charged_ms"]


def test_the_exit_status_is_swtpms():
    arguments = ["swtpm", "socket", "--no-such-flag"]
    stock = subprocess.run(arguments, capture_output=True, check=False).returncode
    assert stock != 0
    cli("run", "--profile", "instant", "--", *arguments, status=stock)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--profile infineon-12 -- swtpm socket", "did you mean infineon-1.2?"),
        ("--profile infineon-1.2 -- swtpm socket --tpm2", "is for TPM 1.2"),
        ("--profile instant --scale nan -- swtpm socket", "scale must be"),
        ("--profile instant --seed -1 -- swtpm socket", "seed must be"),
        ("--profile instant --trace /nowhere/trace -- swtpm socket", "cannot write the trace"),
        ("--profile instant -- true", "does not load libtpms"),
        ("--profile instant -- no-such-program", "cannot run no-such-program"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    assert cause in cli("run", *arguments.split(), status=2).stderr


def test_a_file_that_is_no_trace_is_not_overwritten(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    cli("run", "--profile", "instant", "--trace", tmp_path / "notes", "swtpm", "socket", status=2)
    assert (tmp_path / "notes").read_text() == "my notes"


def test_a_library_that_does_not_load_is_noticed(monkeypatch, tmp_path):
    monkeypatch.setattr(paths, "PRELOAD_LIBRARY", tmp_path / "gone.so")
    with pytest.raises(Error, match="did not load"):
        preloading.probe("swtpm")


def test_the_library_loads_from_a_folder_with_a_space(monkeypatch, tmp_path):
    (tmp_path / "my files").symlink_to(paths.PRELOAD_LIBRARY.parent)
    monkeypatch.setattr(paths, "PRELOAD_LIBRARY", tmp_path / "my files/libswtpm-timing.so")
    with swtpm.started("2.0", profiles.find("instant")) as tpm:
        tpm.connection.transmit(GET_RANDOM)
        assert len(tpm.records()) == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda text: text[:2000], "the settings are damaged"), (str, "the profile is for TPM 1.2")],
)
def test_the_plugin_itself_refuses_settings_that_it_cannot_use(tmp_path, damage, cause):
    text = compiler.compile_settings(profiles.find("infineon-1.2"), Settings())
    (tmp_path / "table").write_text(damage(text))
    result = subprocess.run(
        swtpm_arguments(tmp_path, "--tpm2"),
        env=preloading.environment() | {"SWTPM_TIMING_TABLE": tmp_path / "table"},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert result.returncode == 2
    assert cause in result.stderr


def test_replies_are_stock_and_stock_opens_the_state(owned):
    chip, account = profiles.find("infineon-1.2"), Options(mode="account")
    with swtpm.started("1.2", chip, account, state=owned.state) as timed:
        tpm = Tpm12(timed.connection)
        ours = send_paper_commands(tpm, owned.material)
        key = tpm.create_wrap_key(Usage.BIND, 512)
        with swtpm.started("1.2", state=timed.state) as stock:
            tpm = Tpm12(stock.connection)
            theirs = send_paper_commands(tpm, owned.material)
            assert tpm.unseal(tpm.srk, ours["TPM_Seal"]) == b"eleven byte"
            assert tpm.unbind(tpm.load_key(key), key.bind(b"x")) == b"x"
    for command in ("TPM_UnBind", "TPM_Sign", "TPM_Quote", "TPM_AuthorizeMigrationKey"):
        assert ours[command] == theirs[command]


def test_the_self_tests_that_remain_are_those_of_stock():
    incremental_self_test = frame(0x8001, 0x142, u32(1) + u16(0x0B))
    with swtpm.started("2.0") as stock, swtpm.started("2.0", profiles.find("instant")) as timed:
        replies = [tpm.connection.transmit(incremental_self_test) for tpm in (stock, timed)]
    assert replies[0] == replies[1]
    assert len(replies[0]) > 20


def dynamic_section(*command):
    return subprocess.check_output([*command, paths.PRELOAD_LIBRARY], text=True, env=os.environ)


def test_the_library_exports_only_what_it_intercepts():
    exported = set(dynamic_section("nm", "-Dj", "--defined-only").split())
    prefixes = ("TPMLIB_", "SHA", "EVP_", "RSA_", "EC_", "ECDSA_", "BN_", "AES_")
    others = {name for name in exported if not name.startswith(prefixes)}
    assert others == {"accept", "pipe", "poll", "signal"}


def test_the_library_needs_nothing_that_swtpm_has_not_loaded():
    lines = dynamic_section("objdump", "-p").splitlines()
    assert {line.split()[1] for line in lines if "NEEDED" in line} == {
        "libc.so.6",
        "libcrypto.so.3",
    }
