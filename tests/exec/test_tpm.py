"""`exec --tpm`: the TPM that a program is given, and its resource manager."""

import ctypes
import errno
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from fixtures.cli import cli
from swtpm_timing import testing, traces
from swtpm_timing._support import paths
from swtpm_timing.tpm import linux_devices
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.tpm2_templates import storage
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


@pytest.fixture(autouse=True)
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run(script, *flags, profile=CHIP, status=0):
    flags = ("--tpm", "--profile", profile, "--mode", "account", "--trace", "trace", *flags)
    return cli("exec", *flags, "--", "sh", "-ec", script, status=status)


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
        if LD_LIBRARY_PATH= tpm2_getrandom 4; then exit 1; fi
    """
    run(f"({script}) >/dev/null")
    sizes = {r.out_bytes - 12 for r in traces.read("trace") if r.command == "TPM2_GetRandom"}
    assert sizes == {1, 2, 3, 8}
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
    assert "sent its TPM no command" in run("true").stderr
    assert "is a TPM 1.2" in run("true", profile="infineon-1.2", status=2).stderr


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


@pytest.mark.parametrize(("flags", "uses_ciphers"), [((), True), (("--persona",), False)])
def test_the_tls_example_leaves_ciphers_to_software_under_a_persona(flags, uses_ciphers):
    assert "Cipher is" in run(str(EXAMPLES / "tls-server/tls-server.sh"), *flags).stdout
    assert (codes("TPM2_Sign").count(0), 0 in codes("TPM2_EncryptDecrypt2")) == (2, uses_ciphers)
    cli("trace", "check", "trace", "--profile", CHIP, status=int(uses_ciphers))


class Descriptor(Connection):
    def __init__(self, tpm):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(str(tpm.data_socket.with_name(linux_devices.MANAGED)))

    def _exchange(self, request):
        self.socket.send(request)
        if len(response := self.socket.recv(4096)) == 1:
            raise OSError(response[0], "")
        return response

    def close(self):
        self.socket.close()


@pytest.mark.tpm_profile("instant", resource_manager=True)
def test_each_descriptor_has_three_objects_of_its_own(timed_tpm):
    first, second = Tpm2(Descriptor(timed_tpm)), Tpm2(Descriptor(timed_tpm))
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
        with pytest.raises(OSError, match=f"Errno {errno.EINVAL}"):
            first.connection.transmit(bad)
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
    _startup, *on_host, _shutdown = traces.read("trace")

    def sequence(records):
        # libtpms asks for one retry after it has started, which the guest may have had already.
        return [(one.command, one.variant, one.rc) for one in records if one.rc != 0x922]

    assert sequence(on_host) == sequence(in_guest)
    assert sum(record.command == "TPM2_ContextLoad" for record in on_host) > 50
