"""`exec`: a program that starts its own swtpms."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from fixtures.cli import cli, swtpm_timing
from fixtures.virsh import eventually
from swtpm_timing import traces

CHIP = "infineon-slb9670"
# Starts a swtpm in the folder $1, with the flags that follow, and ends it.
START = """
start() {
    mkdir -p "$1" && dir=$PWD/$1 && shift
    $CLEAR swtpm socket "$@" --tpmstate dir="$dir" --daemon --flags not-need-init,startup-clear \
        --server type=unixio,path="$dir/tpm" --ctrl type=unixio,path="$dir/tpm.ctrl"
    [ "$*" != --tpm2 ] || tpm2_getrandom -T swtpm:path="$dir/tpm" 8 >/dev/null
    swtpm_ioctl --unix "$dir/tpm.ctrl" -s
}
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """The current folder and TMPDIR. Its path is short, for the sockets below it."""
    with tempfile.TemporaryDirectory(prefix="exec-", dir="/tmp") as name:
        monkeypatch.chdir(name)
        (Path(name) / "tmp").mkdir()
        monkeypatch.setenv("TMPDIR", f"{name}/tmp")
        yield Path(name)


def run(script, *flags, profile=CHIP, status=0):
    return cli(
        "exec", "--profile", profile, *flags, "--", "sh", "-ec", START + script, status=status
    )


def test_every_tpm_is_timed_also_at_once_and_with_a_cleared_environment(folder):
    script = 'CLEAR="env -i PATH=$PATH"; for n in 1 2 3 4 5; do start $n --tpm2 & done; wait'
    done = run(script, "--trace-dir", "out", "--seed", "4", "--persona")
    found = traces.read_all([folder / "out"])
    assert [(one.options.seed, "persona" in one.header) for one in found] == [(4, True)] * 5
    assert all(record.delivered_ms >= record.charged_ms > 0 for one in found for record in one)
    assert done.stdout == ""
    assert "5 TPMs" in done.stderr
    assert cli("trace", "summary", "out").stdout.strip() == done.stderr.strip()
    assert not any((folder / "tmp").iterdir())

    again = run("start 6 --tpm2", "--trace-dir", "out", "--trace", "one.jsonl")
    assert "earlier traces" in again.stderr
    assert "TPMs" not in again.stderr
    assert (folder / "one.jsonl").read_bytes() == (folder / "out/tpm-0006.jsonl").read_bytes()


def test_probes_and_swtpm_setup_pass_untouched_and_are_no_timed_tpm():
    script = """
        swtpm --version; swtpm socket --help; swtpm socket --tpm2 --print-capabilities
        mkdir state; swtpm_setup --tpm2 --tpmstate state --pcr-banks sha256
    """
    done = run(script, status=1)
    assert '"type": "swtpm"' in done.stdout
    assert "no TPM was timed" in done.stderr
    assert (Path("state") / "tpm2-00.permall").exists()


def test_each_version_is_timed_where_the_profile_has_it():
    both = "start a --tpm2; start b"
    assert "2 TPMs" in run(both, profile="instant").stderr
    assert "1 swtpm ran at its own speed: the settings are not for TPM 1.2" in run(both).stderr
    assert "no TPM was timed" in run("start c", status=1).stderr
    refused = run("touch ran", "--fault", "TPM_Seal,stall_ms=1", status=2)
    assert "no such command" in refused.stderr
    assert not Path("ran").exists()


DAEMON = """
    swtpm socket --tpm2 --tpmstate dir=$PWD --daemon --pid file=$PWD/pid --flags startup-clear \
        --server type=unixio,path=$PWD/tpm --ctrl type=unixio,path=$PWD/tpm.ctrl
"""


def test_it_waits_for_a_swtpm_that_outlives_the_program():
    later = "sleep 1.5; tpm2_pcrreset -T swtpm:path=$PWD/tpm 16; kill $(cat pid)"
    assert "TPM2_PCR_Reset" in run(f"{DAEMON} ({later}) &", "--trace", "trace").stderr
    assert traces.read("trace").is_whole()


def test_it_fails_if_that_swtpm_stays(folder):
    program = "from swtpm_timing.launch import shim; shim.IDLE_SECONDS = 0.2; import swtpm_timing.__main__ as m; m.main()"  # noqa: E501
    line = [sys.executable, "-c", program, "exec", "--profile", CHIP, "--trace-dir", "out", "--"]
    done = subprocess.run([*line, "sh", "-c", DAEMON], capture_output=True, text=True, check=False)
    trace = traces.read(folder / "out/tpm-0001.jsonl")
    was_whole = trace.is_whole()
    os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
    assert (done.returncode, "is still running" in done.stderr, was_whole) == (1, True, True)
    eventually(lambda: trace.is_whole() is False)


def test_an_extension_comes_along():
    script = "start a --tpm2"
    assert "TPM2_GetRandom" in run(script, "--extension", "post-quantum", profile="instant").stderr


def test_streams_descriptors_and_status_are_the_programs():
    read, write = os.pipe()
    script = f"cat; echo extra >/proc/self/fd/{write}; echo complaint >&2; exit 7"
    line = swtpm_timing("exec", "--profile", CHIP, "--", "sh", "-c", script)
    done = subprocess.run(line, input=b"\0\xff", capture_output=True, pass_fds=[write], check=False)
    os.close(write)
    assert (done.returncode, done.stdout, os.read(read, 99)) == (7, b"\0\xff", b"extra\n")
    assert done.stderr.startswith(b"complaint\n")
    os.close(read)
    assert (
        "cannot run nowhere" in cli("exec", "--profile", CHIP, "--", "nowhere", status=127).stderr
    )


@pytest.mark.parametrize(
    ("number", "script", "status"),
    [
        (signal.SIGTERM, "exec sleep 60", -signal.SIGTERM),
        (signal.SIGTERM, "while :; do sleep 0.1; done", 5),
        (signal.SIGKILL, "exec sleep 60", -signal.SIGKILL),
    ],
)
def test_a_signal_is_the_programs_and_nothing_is_left(folder, number, script, status):
    script = f"trap 'tpm2_getrandom 1 >/dev/null && exit 5' TERM; touch ready; {script}"
    line = swtpm_timing("exec", "--tpm", "--profile", CHIP, "--", "sh", "-c", script)
    with subprocess.Popen(line) as process:
        eventually((folder / "ready").exists)
        family = psutil.Process(process.pid).children()
        assert "swtpm" in [one.name() for one in family]
        process.send_signal(number)
    assert process.returncode == status

    def has_ended(one):
        try:
            return one.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, family)))
    assert not any((folder / "tmp").iterdir())


def test_several_traces_add_up_wherever_one_is_taken(folder):
    for name, count in (("old", 2), ("new", 3)):
        run(f"for n in $(seq {count}); do start $n --tpm2; done", "--trace-dir", name)

    def printed(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    one, total = (printed("trace", "summary", path) for path in ("new/tpm-0001.jsonl", "new"))
    assert total["charged_ms"] == pytest.approx(3 * one["charged_ms"])
    assert printed("trace", "summary", "new", "new/tpm-0002.jsonl")["count"] == total["count"]
    assert printed("trace", "reprice", "new")[0]["charged_ms"] == total["charged_ms"]
    rows = cli("trace", "export", "new").stdout.splitlines()
    assert (len(rows), rows[-1].endswith(f"tpm-0003.jsonl,{CHIP}")) == (total["count"] + 1, True)
    events = json.loads(cli("trace", "export", "new", "--format", "perfetto").stdout)["traceEvents"]
    assert {event["pid"] for event in events} == {1, 2, 3}
    assert printed("study", "report", "new")["cells"][0]["charged_ms"] == total["charged_ms"]
    assert "REGRESSION" in cli("study", "compare", "old", "new", status=1).stdout

    cli("trace", "reprice", "old", "--profile", "intel-ptt", "-o", "other")
    for command in (("trace", "summary"), ("trace", "reprice"), ("study", "report")):
        assert "differ in their profile" in cli(*command, "new", "other", status=2).stderr
    mixed = printed("trace", "reprice", "new", "other", "--profile", CHIP)
    assert mixed[0]["charged_ms"] == pytest.approx(5 * one["charged_ms"])
    cli("trace", "reprice", "old", "--seed", "9", "-o", "reseeded")
    assert "differ in their seed" in cli("trace", "summary", "new", "reseeded").stderr
    assert "holds no trace" in cli("trace", "summary", folder / "tmp", status=2).stderr


def test_it_fails_if_the_swtpm_got_no_command():
    script = """
        swtpm socket --tpm2 --tpmstate dir=. --ctrl type=unixio,path=control --daemon
        swtpm_ioctl --unix control -s
    """
    done = cli("exec", "--profile", CHIP, "--", "sh", "-ec", script, status=1)
    assert "no command" in done.stderr
