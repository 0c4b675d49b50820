"""`exec --tpm`: the TPM that a program is given, and its resource manager."""

import ctypes
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fixtures.cli import cli, study, swtpm_timing
from fixtures.programs import on
from fixtures.virsh import eventually
from swtpm_timing import profiles, testing, traces
from swtpm_timing._support import lifetime, paths
from swtpm_timing.machine import linux_devices
from swtpm_timing.studies import store
from swtpm_timing.tpm.connection import SocketConnection
from swtpm_timing.tpm.tpm2 import Code, Tpm2, storage
from swtpm_timing.tpm.wire import TpmError, frame, u32

CHIP = "infineon-slb9670"
EXAMPLES = Path(__file__).parents[2] / "examples"
SEAL = """
    tpm2_createprimary -Q -G ecc -c parent
    tpm2_createpolicy -Q --policy-pcr -l sha256:7 -L policy
    echo word | tpm2_create -Q -C parent -L policy -i - -u public -r private
    tpm2_load -Q -C parent -u public -r private -c sealed
"""
UNSEAL = "tpm2_unseal -c sealed -p pcr:sha256:7"


pytestmark = pytest.mark.usefixtures("in_own_folder")


def run(script, *flags, profile=CHIP, status=0):
    return on(profile, script, *flags, status=status)


def codes(command):
    return [record.rc for record in traces.read("trace") if record.command == command]


def test_a_program_that_leaks_sessions_decrypts_many_credentials():
    script = """
        echo word | systemd-creds encrypt --with-key=tpm2 --name=c - c.cred
        for _ in $(seq 24); do systemd-creds decrypt --name=c c.cred -; done
    """
    assert run(script).stdout == "word\n" * 24


def test_every_way_to_name_the_machines_tpm_leads_to_it():
    script = """
        env -u TPM2TOOLS_TCTI tpm2_getrandom 1
        tpm2_getrandom -T device:/dev/tpmrm0 2
        tpm2_getrandom -T device 3
        tpm2_createprimary -Q -G ecc -T device:/dev/tpmrm0
        tpm2_getcap -T device:/dev/tpm0 handles-transient >managed
        tpm2_createprimary -Q -G ecc -T device:/dev/tpm0
        tpm2_getcap -T device:/dev/tpm0 handles-transient >bare
        env -i /usr/bin/tpm2_getrandom 4
    """
    run(f"({script}) >/dev/null")
    sizes = {r.out_bytes - 12 for r in traces.read("trace") if r.command == "TPM2_GetRandom"}
    assert sizes == {1, 2, 3, 4, 8}
    assert (Path("managed").read_text(), Path("bare").read_text()) == ("", "- 0x80000000\n")


def test_the_default_tcti_does_not_give_way_to_the_hosts_when_its_tpm_has_gone(tmp_path):
    library = ctypes.CDLL(str(paths.TCTI_LIBRARY))
    context = ctypes.create_string_buffer(256)
    assert library.Tss2_Tcti_Device_Init(context, None, bytes(tmp_path / "gone")) == 0


def test_fapi_finds_it():
    assert (
        len(run("tss2_provision && tss2_getrandom --numBytes 4 --hex --data -").stdout.strip()) == 8
    )


def test_the_state_lasts_and_ordinary_ends_never_lock_the_tpm_out():
    keep = "tpm2_createprimary -Q -G ecc -c p; echo word | tpm2_create -Q -C p -i - -p pin -c k"
    run(f"{keep}; tpm2_evictcontrol -Q -c k 0x81000005", "--state", "state")
    for _ in range(4):
        assert run("tpm2_unseal -c 0x81000005 -p pin", "--state", "state").stdout == "word\n"


def test_kills_never_lock_the_tpm_out():
    keep = "tpm2_createprimary -Q -G ecc -c p; echo word | tpm2_create -Q -C p -i - -p pin -c k"
    run(f"{keep}; tpm2_evictcontrol -Q -c k 0x81000005", "--state", "state", profile="instant")
    script = "tpm2_unseal -c 0x81000005 -p pin; tpm2_hash /dev/null"
    flags = ("--profile", "instant", "--state", "state", "--fault", "TPM2_Hash,stall_ms=60000")
    for _ in range(4):
        line = swtpm_timing("exec", "--tpm", *flags, "--", "sh", "-ec", script)
        with subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True) as process:
            assert process.stdout.readline() == b"word\n"
            os.killpg(process.pid, signal.SIGKILL)
        eventually(lambda: not lifetime.is_being_written(Path("state/.lock")))
    shown = run("tpm2_getcap properties-variable", "--state", "state", profile="instant").stdout
    assert "TPM2_PT_LOCKOUT_COUNTER: 0x0\n" in shown


def test_a_total_holds_only_what_the_program_caused():
    run("tpm2_pcrreset 16", "--state", "state", "--fault", "*,stall_ms=1,nth=1")
    first, second = traces.read("trace")  # tpm2-tss begins by asking for random bytes
    assert (first.seq, first.command, first.fault) == (1, "TPM2_GetRandom", "stall")
    assert second.command == "TPM2_PCR_Reset"
    assert traces.read("trace").is_whole()


def test_one_script_has_one_total_under_exec_a_study_and_the_fixture(timed_tpm):
    script = SEAL + UNSEAL
    subprocess.run(["sh", "-ec", script], check=True)
    cli("exec", "--tpm", "--profile", CHIP, "--trace", "trace", "--", "sh", "-ec", script)
    Path("s.toml").write_text(
        f'format = 1\nprofiles = ["{CHIP}"]\nrepeats = 1\n'
        f"[scenarios.app]\nvm = false\ncommand = {json.dumps(script)}\n"
    )
    study("run", "s.toml")
    (cell,) = [one for one in store.load(Path("s.results")).finished if one.cell.profile]
    totals = timed_tpm.summary(), traces.summarize(traces.read("trace")), cell.tpm
    assert len({(one.count, round(one.charged_ms, 3)) for one in totals}) == 1
    assert timed_tpm.records("TPM2_ContextLoad")


def test_a_run_that_is_refused_or_sends_nothing_fails_and_keeps_the_old_trace():
    run("tpm2_pcrreset 16")
    old = Path("trace").read_bytes()
    assert "sent its TPM no command" in run("true", status=1).stderr
    flags = ("--tpm", "--profile", CHIP, "--trace", "trace")
    cli("exec", *flags, "--", "nowhere", status=127)
    inner = shlex.join(swtpm_timing("exec", *flags, "--state", "state", "--", "true"))
    outer = cli("exec", *flags[:3], "--state", "state", "--", "sh", "-c", inner, status=1)
    assert "swtpm did not start" in outer.stderr
    cli("run", *flags[1:], "--", "swtpm", "socket", "--tpm2", "--flags", "unknown", status=1)
    assert Path("trace").read_bytes() == old


@pytest.mark.parametrize("output", ["--trace", "--json"])
def test_a_full_disk_does_not_change_the_status(output, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    flags = ("--tpm", "--profile", CHIP, output, "/dev/full", "--")
    for script, status in (("tpm2_pcrreset 16", 0), ("tpm2_pcrreset 16; exit 7", 7)):
        done = cli("exec", *flags, "sh", "-c", script, status=status)
        assert "No space left" in done.stderr
        with Path("/dev/full").open("w") as full:
            line = swtpm_timing("exec", *flags, "sh", "-c", script)
            assert subprocess.run(line, stderr=full, check=False).returncode == status


def test_traces_and_state_are_private():
    Path("trace").touch(0o644)
    run("tss2_provision", "--state", "state", "--trace-dir", "all")
    made = [Path("trace"), Path("state"), Path("all"), *Path().glob("all/*")]
    made += [Path("state/fapi"), Path("state/tpm2-00.permall")]
    assert [one for one in made if one.stat().st_mode & 0o077] == []


def test_when_descriptors_run_out_a_program_gets_an_error_and_the_tpm_goes_on():
    Path("hog.py").write_text(
        "import os, resource, subprocess\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))\n"
        "held = [os.open('/dev/tpmrm0', os.O_RDWR) for _ in range(100)]\n"
        "assert subprocess.run(['tpm2_pcrreset', '16'], timeout=60).returncode\n"
        "os.write(held[0], bytes.fromhex('80010000000c0000017b0004'))\n"
        "assert len(os.read(held[0], 99)) == 16\n"
    )
    script = f"{sys.executable} hog.py; tpm2_pcrreset 16"
    line = swtpm_timing("exec", "--tpm", "--profile", "instant", "--", "sh", "-ec", script)
    subprocess.run(["prlimit", "--nofile=50:200", *line], check=True, timeout=120)


def test_the_fixtures_sockets_are_swtpms_own_and_work_beside_the_resource_manager(timed_tpm):
    assert (timed_tpm.profile.model, timed_tpm.options.mode) == (
        profiles.load(CHIP).model,
        "account",
    )
    subprocess.run(["tpm2_createprimary", "-Q"], check=True)
    assert timed_tpm.summary().charged_ms > 100
    with closing(SocketConnection(timed_tpm.data_socket)) as connection:
        assert Tpm2(connection).handles(0x80000000) == []
    subprocess.run(["swtpm_ioctl", "--unix", timed_tpm.control_socket, "-i"], check=True)
    subprocess.run(["tpm2_startup", "-c", "-T", f"swtpm:path={timed_tpm.data_socket}"], check=True)
    subprocess.run(["tpm2_pcrreset", "16"], check=True)
    assert len(timed_tpm.records("TPM2_Startup")) == 1


def test_extend_pcr_makes_one_unseal_fail_and_the_next_succeed():
    read = "tpm2_pcrread -Q sha256:10 -o"
    script = f"{SEAL} {read} before; {UNSEAL} || {UNSEAL}; {read} after"
    assert run(script, "--fault", "TPM2_Unseal,extend_pcr=10,nth=1").stdout == "word\n"
    assert codes("TPM2_Unseal") == [0x128, 0]
    assert [r.fault for r in traces.read("trace") if r.fault] == ["extend_pcr"]
    assert Path("before").read_bytes() != Path("after").read_bytes()


def test_a_tpm_that_is_testing_for_a_while_is_asked_again_as_linux_does():
    run("echo text >text; tpm2_hash --hex text", "--fault", "TPM2_Hash,answer=testing,for_ms=300")
    hashes = [r for r in traces.read("trace") if r.command == "TPM2_Hash"]
    assert [r.rc for r in hashes] == [0x90A] * (len(hashes) - 1) + [0]
    assert hashes[-1].time - hashes[0].time >= 0.299


@pytest.mark.parametrize(("flags", "uses_ciphers"), [(("--no-persona",), True), ((), False)])
def test_the_tls_example_leaves_ciphers_to_software_under_a_persona(flags, uses_ciphers):
    assert "Cipher is" in run(str(EXAMPLES / "tls-server/tls-server.sh"), *flags).stdout
    assert (codes("TPM2_Sign").count(0), 0 in codes("TPM2_EncryptDecrypt2")) == (2, uses_ciphers)
    cli("trace", "check", "trace", "--profile", CHIP, status=int(uses_ciphers))


def descriptor(tpm):
    return Tpm2(SocketConnection(tpm.data_socket.with_name("dev") / linux_devices.MANAGED))


@pytest.mark.tpm_profile("instant")
def test_each_descriptor_has_three_objects_of_its_own(timed_tpm):
    first, second = descriptor(timed_tpm), descriptor(timed_tpm)
    key = storage("ECC-NIST_P256")
    handles = [first.create_primary(key) for _ in range(2)]
    assert handles == first.handles(0x80000000) == [0x80FFFFFF, 0x80FFFFFE]
    assert [second.create_primary(key) for _ in range(3)] == [*handles, 0x80FFFFFD]
    with pytest.raises(TpmError, match="0x902"):
        second.create_primary(key)
    with pytest.raises(TpmError, match="0xb0143"):
        first.call(0x20000077)
    for bad in (
        frame(0x8001, Code.ReadPublic, u32(0x80FFFFFD)),
        frame(0x8001, Code.ReadPublic),
        b"x",
    ):
        assert first.connection.transmit(bad) == frame(0x8001, 0xA000A)
    timed_tpm.clear()
    first.flush(handles[0])
    sent = [(record.command.removeprefix("TPM2_"), record.rc) for record in timed_tpm.records()]
    assert sent == [
        *[("ContextLoad", 0)] * 2,
        ("FlushContext", 0),
        ("ContextSave", 0x910),
        ("ContextSave", 0),
        ("FlushContext", 0),
    ]
    assert first.handles(0x80000000) == handles[1:]
    first.connection.close()
    second.connection.close()
    subprocess.run(
        ["tpm2_getrandom", "-T", timed_tpm.tcti, "1"], check=True, env={"PATH": "/usr/bin"}
    )


# The three libraries' own programs. A guest gets this host's copy of OpenSSL's. systemd-creds asks
# for random bytes unless /run/systemd says that it has done so, so each side gets an empty one.
BOTH_WAYS = f"""
    set -e
    mkdir -p /run/systemd; mount -t tmpfs none /run/systemd
    export OPENSSL_CONF=/dev/null
    tpm2_pcrextend 7:sha256={"07" * 32}
    {SEAL} {UNSEAL}
    echo word | systemd-creds encrypt --with-key=tpm2 --name=c - c.cred
    systemd-creds decrypt --name=c c.cred -
    provider="-provider-path $PWD -provider tpm2 -provider default -propquery ?provider=tpm2"
    ./openssl genpkey $provider -algorithm EC -pkeyopt group:P-256 -out key.pem
    ./openssl pkeyutl $provider -sign -inkey key.pem -rawin -in policy -out signature
"""


@pytest.mark.vm
def test_a_guests_kernel_sends_the_same_commands_in_the_same_order(lab, tmp_path):
    shutil.copy("/usr/bin/openssl", tmp_path)
    shutil.copy(next(Path("/usr/lib").glob("*/ossl-modules/tpm2.so")), tmp_path)
    request = testing.Request.of("instant", {}, tmp_path)
    with testing.vm(lab, request, {"files": ["openssl", "tpm2.so"]}, tmp_path / "test.py") as vm:
        device = "TPM2TOOLS_TCTI=device:/dev/tpmrm0 TPM2OPENSSL_TCTI=device:/dev/tpmrm0"
        vm.run(f"{device} unshare --mount sh -c {shlex.quote(BOTH_WAYS)}")
        in_guest = vm.records()
    Path("state").mkdir()
    subprocess.run(
        ["swtpm_setup", "--tpm2", "--tpmstate", "state", "--pcr-banks", "sha256"], check=True
    )
    run(f"unshare --mount sh -c {shlex.quote(BOTH_WAYS)}", "--state", "state", profile="instant")
    on_host = list(traces.read("trace"))

    def sequence(records):
        # libtpms asks for one retry after it has started, which the guest may have had already.
        return [(one.command, one.variant, one.rc) for one in records if one.rc != 0x922]

    assert sequence(on_host) == sequence(in_guest)
    assert sum(record.command == "TPM2_ContextLoad" for record in on_host) > 50
