"""The plugin, the runner and the API, through extensions written for the purpose."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from fixtures.cli import COMMAND, cli
from swtpm_timing import profiles, traces
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import code_of
from swtpm_timing.tpm.tpm2 import OWNER, Tpm2
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import frame, u16, u32
from swtpm_timing.traces.repricing import reprice

TAGS = {"1.2": 0xC1, "2.0": 0x8001}
FAILURE = {"1.2": 0x09, "2.0": 0x101}
RANDOM = {"1.2": frame(0xC1, 0x46, u32(4)), "2.0": frame(0x8001, 0x17B, u16(4))}
STARTUP = {"1.2": frame(0xC1, 0x99, u16(1)), "2.0": frame(0x8001, 0x144, u16(0))}
EVALUATE = 0x20000001

# Its one command runs the Python that it is sent.
EXTENSION = """
import os, signal, time
from swtpm_timing.extension import *

extension = Extension({version!r}{arguments})

@extension.command(0x20000001, "{prefix}_Evaluate")
def evaluate(tpm, request):
    names = globals() | {{"tpm": tpm, "out": b""}}
    exec(request.take(len(request.rest)), names)
    return names["out"]
"""
KEEP = "tpm.persistent['p'] = b'a lasting secret'; tpm.volatile['v'] = b'!'"
SHOW = "out = tpm.persistent.get('p', b'') + tpm.volatile.get('v', b'')"


@pytest.fixture
def start(tmp_path):
    def started(version, profile="instant", extension_arguments="", **named):
        path = tmp_path / "evaluate.py"
        prefix = "TPM2" if version == "2.0" else "TPM"
        path.write_text(
            EXTENSION.format(version=version, prefix=prefix, arguments=extension_arguments)
        )
        named.setdefault("extensions", [str(path)])
        return swtpm.started(version, profiles.load(profile), Options(mode="account"), **named)

    return started


def request(tpm, code):
    return frame(TAGS[tpm.trace.header["tpm_version"]], EVALUATE, code.encode())


def evaluate(tpm, code):
    """Return the output, or else the error code."""
    response = tpm.connection.transmit(request(tpm, code))
    return code_of(response) or response[10:]


def ioctl(tpm, *arguments):
    subprocess.run(["swtpm_ioctl", "--unix", tpm.control_socket, *arguments], check=True)


def test_the_tutorial_runs_as_printed(tmp_path):
    page = (Path(__file__).parents[2] / "docs/extensions.md").read_text()
    example, commands = (
        re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "sh")
    )
    assert example.count("\n") < 40
    (tmp_path / "stamp.py").write_text(example)
    output = subprocess.check_output(
        ["bash", "-e", "-c", commands],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"},
        text=True,
        timeout=120,
    )
    assert "".join(output.split()).startswith("80010000003200000000" + "0000000000000001")
    (stamp,) = [one for one in traces.read(tmp_path / "stamp.jsonl") if one.command == "TPM2_Stamp"]
    assert stamp.ops == {"nv_write": 1, "hmac": 1, "sha256_block": 4}
    assert stamp.delivered_ms >= stamp.charged_ms > 0


def test_blocks_count_what_the_meter_counts_in_libtpms(start, owned):
    with start("1.2", "infineon-1.2-paper", state=owned.state) as tpm:
        client = Tpm12(tpm.connection)
        client.unbind(client.load_key(owned.material.binding), owned.material.binding.bind(b"x"))
        # TPM_UnBind hashes 16 blocks for its session, beside the decryption.
        assert evaluate(tpm, "k = tpm.rsa_generate(); c = tpm.rsa_encrypt(k.modulus, b'x')") == b""
        evaluate(tpm, "k = tpm.rsa_generate(1024); tpm.rsa_decrypt(k, bytes(128))")
        evaluate(tpm, "tpm.hash('sha1', bytes(55)); tpm.hash('sha512', bytes(112))")
        evaluate(tpm, "out = tpm.decrypt(bytes(16), tpm.encrypt(bytes(16), bytes(17)))")
        *_, unbind, encrypt, refused, hashes, cipher = records = tpm.records()
    assert encrypt.ops == {"sha1_block": 17, "rsa_keygen_2048": 1, "rsa_encrypt_2048": 1}
    assert unbind.ops["sha1_block"] == 16 + encrypt.ops["sha1_block"]
    assert (refused.rc, refused.ops["rsa_decrypt_1024"]) == (0x21, 1)
    assert hashes.ops == {"sha1_block": 1, "sha512_block": 2}
    assert (cipher.command, cipher.out_bytes, cipher.ops) == (
        "TPM_Evaluate",
        27,
        {"cipher_block": 6},
    )
    again = reprice(records, profiles.find("infineon-1.2-paper"), Options(mode="account"))
    assert [one.charged_ms for one in again] == [one.charged_ms for one in records]


def test_an_rsa_signature_verifies_and_is_charged_either_way(start):
    code = (
        "key = tpm.rsa_generate(1024); signature = tpm.rsa_sign(key, b'a')\n"
        "out = bytes([tpm.rsa_verify(key.modulus, b'a', signature),"
        " tpm.rsa_verify(key.modulus, b'b', signature)])"
    )
    with start("1.2") as tpm:
        assert evaluate(tpm, code) == bytes([True, False])
        assert tpm.records()[-1].ops["rsa_verify_1024"] == 2


def test_a_command_underneath_adds_its_work(start):
    with start("2.0") as tpm:
        hashing = bytes(u16(100) + bytes(100) + u16(0x0B) + u32(0x40000007))
        direct = Tpm2(tpm.connection).call(0x17D, hashing).rest
        assert evaluate(tpm, f"out = tpm.call(0x17D, {hashing!r}).rest") == direct
        assert evaluate(tpm, "tpm.call(0x17D)") == 0x1DA
        assert tpm.records()[-2].ops == tpm.records()[-3].ops == {"sha256_block": 2}


@pytest.mark.parametrize("version", TAGS)
def test_state_outlasts_restarts_and_migration(start, tmp_path, version):
    key = ["--key", f"pwdfile={__file__},mode=aes-256-cbc,kdf=sha512"]
    with start(version, arguments=key) as first, start(version) as second:
        evaluate(first, KEEP)
        assert evaluate(first, "tpm.persistent.clear(); raise Refusal(7)") == 7
        assert not any(b"lasting" in file.read_bytes() for file in first.state.iterdir())

        evaluate(second, "tpm.persistent['p'] = b'what migration replaces'")
        ioctl(second, "--stop")
        for kind in ("permanent", "volatile"):
            ioctl(first, "--save", kind, tmp_path / kind)
            ioctl(second, "--load", kind, tmp_path / kind)
        ioctl(second, "-i")
        assert evaluate(second, SHOW) == b"a lasting secret!"

        ioctl(second, "-i")
        assert evaluate(second, SHOW) == {"1.2": 0x26, "2.0": 0x100}[version]  # not started yet
        second.connection.transmit(STARTUP[version])
        assert evaluate(second, SHOW) == b"a lasting secret"

        with start(version, state=second.state, extensions=[]) as without:
            assert evaluate(without, SHOW) == {"1.2": 0x0A, "2.0": 0x143}[version]
            with start(version, state=without.state) as third:
                assert evaluate(third, SHOW) == b"a lasting secret"


@pytest.mark.parametrize("version", TAGS)
def test_stock_swtpm_opens_the_state_after_erase(start, version):
    with start(version) as first:
        evaluate(first, KEEP)
        with start(version, state=first.state, extensions=["erase"]) as erased:
            erased.connection.transmit(RANDOM[version])
            assert not any(b"lasting" in file.read_bytes() for file in erased.state.iterdir())
            with swtpm.started(version, state=erased.state) as stock:
                assert code_of(stock.connection.transmit(RANDOM[version])) == 0


def test_clearing_a_tpm_12_leaves_the_state(start, owned):
    with start("1.2", state=owned.state) as tpm:
        client = Tpm12(tpm.connection)
        indices = client.call(0x65, u32(0x0D) + u32(0)).rest  # TPM_CAP_NV_LIST
        evaluate(tpm, KEEP)
        assert client.call(0x65, u32(0x0D) + u32(0)).rest == indices
        client.call(0x5B, sessions=[client.oiap()])  # TPM_OwnerClear
        assert b"a lasting secret" in (tpm.state / "tpm-00.permall").read_bytes()
        assert evaluate(tpm, SHOW) == 7  # TPM_DISABLED, like any other command


def test_clearing_a_tpm_2_leaves_the_state(start):
    with start("2.0") as tpm:
        client = Tpm2(tpm.connection)
        evaluate(tpm, KEEP)
        assert client.handles(0x01000000) == client.handles(0x81000000) == []
        client.call(0x126, authorized=[OWNER + 9])  # TPM2_Clear, by the lockout authority
        with start("2.0", state=tpm.state) as cleared:
            assert evaluate(cleared, SHOW) == b"a lasting secret"


def test_state_of_another_version_is_upgraded_or_left_alone(start):
    upgrade = ", 3, lambda old, state: {'p': state['p'] + b' from %d' % old}"
    with start("2.0", extension_arguments=", 2") as first:
        evaluate(first, KEEP)
        with start("2.0", state=first.state) as older:
            assert evaluate(older, KEEP) == FAILURE["2.0"]
            assert "its state has version 2" in (older.folder / "log").read_text()
        with start("2.0", extension_arguments=upgrade, state=first.state) as newer:
            assert evaluate(newer, SHOW) == b"a lasting secret from 2"


@pytest.mark.parametrize("version", TAGS)
def test_a_broken_extension_fails_only_its_command(start, version):
    with start(version) as tpm:
        evaluate(tpm, KEEP)
        for code in (
            "raise ValueError('a guest' + 'secret')",
            "out = None",
            "out = bytes(5000)",
            "tpm.persistent['p'] = 'not bytes'",
            "os._exit(0)",
            "os.kill(os.getpid(), signal.SIGSEGV)",
            "assert 0 < signal.setitimer(signal.ITIMER_REAL, 0.05)[0] <= 10; time.sleep(600)",
        ):
            assert evaluate(tpm, f"tpm.persistent['p'] = b''; {code}") == FAILURE[version], code
            assert code_of(tpm.connection.transmit(RANDOM[version])) == 0
            assert evaluate(tpm, SHOW) == b"a lasting secret!"
        assert evaluate(tpm, "tpm.persistent['p'] = bytes(40000)") in (0x11, 0x14B)
        log = (tpm.folder / "log").read_text()
        assert "ValueError in line 10" in log
        assert "took more than 10 s" in log
        assert "guestsecret" not in log

        for process in psutil.Process(tpm.process.pid).children(recursive=True):
            process.kill()
        assert evaluate(tpm, SHOW) == FAILURE[version]
        assert code_of(tpm.connection.transmit(RANDOM[version])) == 0


def test_a_hung_extension_holds_up_no_control_message_and_ends_with_swtpm(start):
    with start("2.0") as tpm, socket.socket(socket.AF_UNIX) as control:
        evaluate(tpm, "")
        helpers = psutil.Process(tpm.process.pid).children(recursive=True)
        assert len(helpers) == 2
        tpm.connection.socket.sendall(request(tpm, "signal.alarm(0); time.sleep(600)"))
        time.sleep(0.3)
        control.connect(str(tpm.control_socket))
        control.sendall(u32(1))  # CMD_GET_CAPABILITY
        assert control.recv(8)
        assert code_of(tpm.connection.receive()) == FAILURE["2.0"]
        assert "swtpm could wait no longer" in (tpm.folder / "log").read_text()
        assert evaluate(tpm, "") == FAILURE["2.0"]

        tpm.process.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 30
        while any(map(is_alive, helpers)):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        (["orakle"], "did you mean oracle"),
        (["./absent.py"], "no extension file"),
        (["post-quantum"], "is for TPM 2.0, but this is a TPM 1.2"),
        (["oracle", "oracle"], "one name"),
        (["oracle", "erase"], "give it alone"),
        (["{folder}/empty.py"], "must define `extension"),
        (["{folder}/broken.py"], "NameError in line 2"),
    ],
)
def test_an_unusable_extension_stops_the_start(tmp_path, extensions, message):
    (tmp_path / "empty.py").touch()
    (tmp_path / "broken.py").write_bytes(b"\xef\xbb\xbfimport os\r\noops\r\n")
    flags = [f"--extension={one.format(folder=tmp_path)}" for one in extensions]
    assert message in cli("run", "--profile=instant", *flags, "--", "swtpm", status=2).stderr


@pytest.mark.vm  # It needs root.
@pytest.mark.parametrize("flags", [["--runas", "nobody"], ["-rnobody"], ["--runas=65534"]])
def test_extensions_run_as_the_account_that_swtpm_ends_up_as(flags):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        (folder / "state").mkdir()
        for path in (folder, folder / "state"):
            shutil.chown(path, "nobody")
        text = EXTENSION.format(version="2.0", prefix="TPM2", arguments="")
        (folder / "own.py").write_text(f"{text}\nassert os.getuid() and os.getgid()")
        run = [COMMAND, "run", "--profile", "instant", "--extension", folder / "own.py"]
        with swtpm.serving([*run, "--", "swtpm"], "2.0", folder, arguments=flags) as tpm:
            code = b"out = repr((os.getresuid(), os.getresgid())).encode()"
            response = tpm.connection.transmit(frame(TAGS["2.0"], EVALUATE, code))
            assert response[10:].decode() == repr(((65534,) * 3,) * 2)
            family = psutil.Process(tpm.process.pid).children(recursive=True)
            assert {uid for process in family for uid in process.uids()} == {65534}
