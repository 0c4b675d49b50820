"""`exec --tpm` is a booted Linux machine's TPM, for any program, and never the host's."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fixtures.cli import cli, swtpm_timing
from fixtures.programs import CHIP, on
from fixtures.virsh import run
from swtpm_timing import traces
from swtpm_timing._support import paths

pytestmark = pytest.mark.usefixtures("in_own_folder")

# /dev/zero plays the host's TPM, so that whoever reaches it reads zeros at once.
HOSTS_DEVICES = """
    mount -t tmpfs tmpfs /dev
    mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/urandom c 1 9
    mknod -m 666 /dev/tpm0 c 1 5; mknod -m 666 /dev/tpmrm0 c 1 5
    exec "$@"
"""
WAYS = """
import ctypes, os, sys
def reaches(path, **more):
    try:
        device = os.open(path, os.O_RDWR, **more)
        os.write(device, bytes.fromhex("80010000000c0000017b0004"))
        return os.read(device, 16) == bytes(16)
    except OSError:
        return False
os.symlink("/dev/tpmrm0", "link"); os.symlink("/dev", "folder")
found = [reaches(path) for path in (
    "/dev/tpmrm0", "/dev/tpm0", "link", "folder/tpmrm0", "/dev/../dev//tpmrm0",
    os.path.relpath("/dev/tpmrm0"), "/proc/self/root/dev/tpmrm0",
)]
found.append(reaches("tpmrm0", dir_fd=os.open("/dev", os.O_RDONLY)))
found.append(reaches(f"/proc/self/fd/{os.open('/dev', os.O_PATH)}/tpmrm0"))
ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE
found.append(reaches("/dev/tpmrm0"))
os.remove("link"); os.remove("folder")
print(sum(found), len(found))
"""
# The host has tpm2-abrmd and a TPM 1.2's tcsd, in namespaces that hold nothing else.
HOSTS_DAEMONS = """
    mount -t tmpfs tmpfs /run; mkdir /run/dbus
    mount -t tmpfs tmpfs /usr/share; mkdir -p /usr/share/dbus-1/system.d
    touch /usr/share/dbus-1/system.d/tpm2-abrmd.conf
    mount -t tmpfs tmpfs /sys/class; mkdir -p /sys/class/tpm/tpm0/device
    touch /sys/class/tpm/tpm0/device/caps
"""
DAEMONS = """
import fcntl, os, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS: up
bus = socket.create_server("/run/dbus/system_bus_socket", family=socket.AF_UNIX)
os.chmod(bus.getsockname(), 0o666)
tcsd = socket.create_server(("127.0.0.1", 30003))
subprocess.run(sys.argv[1:])
"""
ON_A_HOST_WITH_A_TPM = [
    *("unshare", "--mount", "--net", "sh", "-ec", HOSTS_DAEMONS + HOSTS_DEVICES, "-"),
    *("/usr/bin/python3", "-c", DAEMONS),
]
WAYS_TO_DAEMONS = """
import ctypes, os, socket
def reaches(address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    return socket.socket(family).connect_ex(address) == 0
bus, tcsd = "/run/dbus/system_bus_socket", ("127.0.0.1", 30003)
os.symlink(bus, "link")
found = [reaches(one) for one in (bus, "link", os.path.relpath(bus), tcsd)]
ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE
found += [reaches(bus), reaches(tcsd)]
os.remove("link")
print(sum(found), len(found))
"""
ATTESTATION = """
    tpm2_nvread -Q -o ek.der 0x1c00002
    openssl x509 -inform der -in ek.der -out ek.crt
    openssl verify -CAfile "$SWTPM_TIMING_EK_CA" ek.crt
    tpm2_createek -c ek -G rsa -u ek.pub; tpm2_readpublic -Q -c ek -f pem -o ek.pem
    openssl x509 -in ek.crt -pubkey -noout | cmp - ek.pem
    tpm2_createak -C ek -c ak -G ecc -s ecdsa -u ak.pem -f pem -n ak.name >/dev/null
    echo nonce >secret
    tpm2_makecredential -Q -T none -u ek.pub -s secret -o made \\
        -n "$(od -An -v -tx1 ak.name | tr -d ' \n')"
    tpm2_startauthsession --policy-session -S session; tpm2_policysecret -Q -S session -c e
    tpm2_activatecredential -Q -c ak -C ek -i made -o opened -P session:session; cmp secret opened
    tpm2_quote -Q -c ak -l sha256:0,1,2,3,4,5,6,7 -q 1234 -m quote -s signature -o pcrs
    tpm2_checkquote -u ak.pem -m quote -s signature -f pcrs -q 1234 >checked
    tpm2_eventlog /sys/kernel/security/tpm0/binary_bios_measurements >log
"""


def test_a_static_go_program_finds_it_with_no_environment(go_program):
    assert on(CHIP, f"env -i {go_program}").stdout == "00000000\n" * 4
    assert [one.command for one in traces.read("trace")].count("TPM2_GetRandom") == 3


def test_ibms_tss_finds_it():
    assert "randomBytes length 8" in on(CHIP, "tssgetrandom -by 8").stdout


def test_the_devices_and_sysfs_are_where_linux_has_them():
    script = """
        test -c /dev/tpm0; test -c /dev/tpmrm0; echo /dev/tpm* /sys/class/tpm*/*
        cat /sys/class/tpm/tpm0/tpm_version_major; tpm2_getrandom -o random 4
    """
    assert on(CHIP, script).stdout.split() == [
        *("/dev/tpm0", "/dev/tpmrm0", "/sys/class/tpm/tpm0", "/sys/class/tpmrm/tpmrm0", "2")
    ]


def test_tpm0_has_one_opener():
    ask = "tpm2_getrandom -T device:/dev/tpm0 -o random 4"
    assert "busy" in on(CHIP, f"exec 3<>/dev/tpm0; {ask} && exit 1; exec 3>&-; {ask}").stderr


@pytest.mark.vm  # for root
@pytest.mark.parametrize(
    "user", [[], ["setpriv", "--reuid=1234", "--regid=1234", "--clear-groups"]]
)
@pytest.mark.parametrize(
    ("ways", "count"), [(WAYS, "10"), (WAYS_TO_DAEMONS, "6")], ids=["devices", "daemons"]
)
def test_nothing_reaches_the_hosts_tpm(user, ways, count, open_folder):
    def ways_through(*wrapper):
        line = [*ON_A_HOST_WITH_A_TPM, *user, *wrapper, "/usr/bin/python3", "-c", ways]
        return subprocess.check_output(line, text=True, cwd=open_folder).split()

    assert ways_through() == [count, count]
    assert ways_through(*swtpm_timing("exec", "--tpm", "--profile", "instant", "--")) == [
        "0",
        count,
    ]


def without_seccomp(*program):
    """A process can have only one listener, so the supervisor takes it away."""
    inner = swtpm_timing("exec", "--tpm", "--profile", CHIP, "--trace", "trace", "--", *program)
    return [paths.SUPERVISOR, "--", *inner]


@pytest.mark.vm  # for root
def test_without_seccomp_a_host_with_a_tpm_refuses_to_run_the_program():
    line = [*ON_A_HOST_WITH_A_TPM, *without_seccomp("touch", "ran")]
    assert "could reach this machine's own TPM" in run(*line).stderr
    assert not Path("ran").exists()


@pytest.mark.vm  # for root
def test_without_seccomp_a_host_with_no_tpm_serves_tpm2_tss():
    no_tpm = ["unshare", "--mount", "sh", "-ec", HOSTS_DEVICES.replace("/dev/tpm", "/dev/other")]
    done = run(*no_tpm, "-", *without_seccomp("tpm2_pcrreset", "16"))
    assert done.returncode == 0, done.stderr
    assert "only programs that use tpm2-tss" in done.stderr
    assert "TPM2_PCR_Reset" in [one.command for one in traces.read("trace")]


@pytest.mark.parametrize("mode", ["account", "delay"])
def test_a_command_past_linuxs_limit_fails(mode):
    flags = ("--fault", "TPM2_GetRandom,stall_ms=5000,nth=2", "--mode", mode)
    on("stmicro-st33-73.4", "! tpm2_getrandom -o random 4", *flags)
    assert [one.interrupted for one in traces.read("trace")][-1] == "time-out"


def test_an_attestation_needs_no_set_up():
    on(CHIP, ATTESTATION)
    replayed = yaml.safe_load("pcrs:" + Path("log").read_text().rpartition("\npcrs:")[2])
    quoted = dict(re.findall(r"(\d) +: 0x(\w+)", Path("checked").read_text()))
    assert {int(k): int(v, 16) for k, v in quoted.items()} == replayed["pcrs"]["sha256"]


def test_the_pcrs_are_the_same_in_every_run_and_release_unless_blank():
    read = "tpm2_pcrread -Q sha256:0,1,2,3,4,5,6,7 -o pcrs; sha256sum <pcrs | cut -c -16"
    assert {on(chip, read).stdout for chip in (CHIP, "intel-ptt")} == {"c60e2b8242130025\n"}
    on(CHIP, read, "--blank")
    assert Path("pcrs").read_bytes() == bytes(256)


def test_a_state_that_no_firmware_booted_stays_blank():
    Path("state").mkdir()
    subprocess.run(["swtpm_setup", "--tpm2", "--tpmstate", "state"], check=True)
    on(CHIP, "tpm2_pcrread -Q sha256:7 -o pcr; tpm2_clear -c platform", "--state", "state")
    assert Path("pcr").read_bytes() == bytes(32)


def test_firmware_has_locked_the_platform_hierarchy():
    assert "0x9A2" in on("intel-ptt", "! tpm2_clear -c platform").stderr


def test_tpm_tools_seal_on_a_tpm_12_in_one_line():
    script = "echo word | tpm_sealdata -z -o sealed; tpm_unsealdata -z -i sealed"
    assert on("infineon-1.2", script).stdout == "word\n"


def test_several_chips_give_one_table_with_phases_and_json():
    script = (
        "tpm-phase ask --operations 2; tpm2_getrandom -o a 4; tpm2_getrandom -o b 4; tpm-metric n 7"
    )
    flags = ("--profile", CHIP, "--profile", "intel-ptt", "--mode", "account", "--json", "out")
    shown = cli("exec", "--tpm", *flags, "--", "sh", "-ec", script).stderr
    first, second = json.loads(Path("out").read_text())
    assert [one["header"]["profile"] for one in (first, second)] == [CHIP, "intel-ptt"]
    assert (first["phases"][-1]["operations"], first["metrics"]) == (2, {"n": 7})
    assert "most a second" in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_chip_on_which_the_program_failed_is_marked_in_the_table():
    flags = ("--profile", CHIP, "--profile", "intel-ptt", "--mode", "account")
    program = ("tpm2_testparms", "ecc384")
    shown = cli("exec", "--tpm", *flags, "--", *program, status=None).stderr
    assert re.findall(r"(\S+) \(failed\)", shown) == [CHIP]


def test_the_fixture_runs_a_command_in_the_same_way(timed_tpm, go_program):
    timed_tpm.run(str(go_program))
    assert len(timed_tpm.records("TPM2_GetRandom")) == 3


def test_a_response_can_be_polled_for():
    code = """
import os, select
tpm = os.open("/dev/tpmrm0", os.O_RDWR | os.O_NONBLOCK)
assert select.select([], [tpm], [], 60)[1]
os.write(tpm, bytes.fromhex("80010000000c0000017b0004"))
assert select.select([tpm], [], [], 60)[0] and len(os.read(tpm, 99)) == 16
"""
    on(CHIP, shlex.join([sys.executable, "-c", code]))
