"""`calibrate` as users run it. Every test names its TPM: none may reach the machine's own."""

import errno
import json
import os
import pty
import signal
import subprocess
import threading
import tty
from contextlib import closing
from pathlib import Path

import pytest

from fixtures.cli import COMMAND, cli
from swtpm_timing import profiles
from swtpm_timing.errors import Error, InputError
from swtpm_timing.options import Options
from swtpm_timing.profiles import toml_writer
from swtpm_timing.tpm import device, swtpm
from swtpm_timing.tpm.capabilities import identify
from swtpm_timing.tpm.connection import SocketConnection
from swtpm_timing.tpm.tpm2 import Tpm2

SCALE = 0.02


def test_tpm2_through_a_tcti(tmp_path):
    truth = profiles.find("infineon-slb9670-7.85")
    with swtpm.started(
        "2.0", truth, Options(scale=SCALE, variance="mean", persona=False)
    ) as running:
        running.connection.close()
        result = cli(
            *("calibrate", "--tcti", f"swtpm:path={running.data_socket}", "--json"),
            *("--samples", 2, "--key-samples", 0, "-o", tmp_path / "mine.toml"),
        )
    report, key = json.loads(result.stdout), ("TPM2_Sign", "rsa2048:rsassa")
    figure = profiles.load(tmp_path / "mine.toml").commands[key].cost
    assert figure.basis == "measured"
    assert figure.time_ms >= SCALE * truth.commands[key].cost.time_ms
    assert (report["tpm_version"], report["skipped"]) == ("2.0", [])
    assert report["held_out"]["tests"] > 60
    assert {test["samples"] for test in report["tests"]} == {2}
    assert "[1/" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.toml"]


def test_tpm12_through_a_socket(owned, tmp_path):
    options = Options(scale=SCALE, variance="mean")
    with swtpm.started("1.2", profiles.find("atmel-1.2"), options, state=owned.state) as running:
        running.connection.close()
        result = cli(
            *("calibrate", "--device", running.data_socket),
            *("--samples", 2, "--key-samples", 0, "-o", tmp_path / "mine.toml"),
        )
        assert "TPM_AuthorizeMigrationKey" not in {record.command for record in running.records()}
    profile = profiles.load(tmp_path / "mine.toml")
    assert profile.tpm_version == "1.2"
    assert profile.commands["TPM_Sign", "rsa2048"].cost.time_ms >= SCALE * 791.8
    assert "fails=after-decrypting" in result.stdout
    assert "kept out of the fit: median" in result.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_key_and_the_old_file(number, tmp_path):
    output = tmp_path / "mine.toml"
    output.write_text("old")
    with swtpm.started("2.0", profiles.find("infineon-slb9670-7.85")) as running:
        running.connection.close()
        arguments = ["--tcti", f"swtpm:path={running.data_socket}", "--key-samples", "0"]
        with subprocess.Popen(
            ["env", "--default-signal", COMMAND, "calibrate", *arguments, "-o", output, "--force"],
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            next(line for line in process.stderr if "[1/" in line)
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode > 0
        with closing(SocketConnection(running.data_socket)) as connection:
            assert Tpm2(connection).handles(0x80000000) == []
        assert "TPM2_CreatePrimary" in {record.command for record in running.records()}
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_output_is_checked_before_the_tpm_is_touched(tmp_path):
    (tmp_path / "old.toml").write_text("old")
    with swtpm.started("2.0", profiles.find("instant")) as running:
        running.connection.close()
        for name, message in [
            ("missing/mine.toml", "cannot be written"),
            ("old.toml", "add --force"),
        ]:
            arguments = "--device", running.data_socket, "-o", tmp_path / name
            assert message in cli("calibrate", *arguments, status=2).stderr
        assert {record.command for record in running.records()} <= {"TPM2_Startup"}
    assert (tmp_path / "old.toml").read_text() == "old"


def test_a_file_that_appears_meanwhile_and_the_profile_are_both_kept(tmp_path):
    with (
        pytest.raises(Error, match="the new profile is in"),
        toml_writer.reserved(tmp_path / "mine.toml") as write,
    ):
        (tmp_path / "mine.toml").write_text("theirs")
        write("ours")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["ours", "theirs"]


def test_a_tcti_that_reaches_nothing(tmp_path):
    arguments = "--tcti", f"swtpm:path={tmp_path}/none", "-o", tmp_path / "mine.toml"
    assert "does not reach a TPM" in cli("calibrate", *arguments, status=1).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", ["1.2", "2.0"])
def test_a_character_device(version):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    with swtpm.started(version) as running:

        def serve():
            for _ in range(2):
                os.write(ours, running.connection.transmit(os.read(ours, 4096)))

        threading.Thread(target=serve, daemon=True).start()
        with closing(device.open_device(Path(os.ttyname(theirs)))) as connection:
            found = identify(connection)
    os.close(ours)
    os.close(theirs)
    assert (found.tpm_version, found.vendor) == (version, "IBM")


def test_a_plain_file_is_not_written_to(tmp_path):
    (tmp_path / "notes").write_text("notes")
    with pytest.raises(InputError, match="neither"):
        device.open_device(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "notes"


def test_default_devices_missing_or_held_by_tcsd(tmp_path, monkeypatch):
    def busy(_path):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(device, "DEFAULT_DEVICES", (tmp_path / "tpmrm0", tmp_path / "tpm0"))
    monkeypatch.setattr(device, "DeviceConnection", busy)
    with pytest.raises(Error, match="shows no TPM"):
        device.open_device()
    (tmp_path / "tpm0").symlink_to(os.devnull)
    with pytest.raises(Error, match=r"tpm0: .*tcsd"):
        device.open_device()
