"""Each event in a VM's life, idle and in the middle of a command, on one guest for each interface.

The tests of a guest follow one another, and each leaves it running in the first lab.
"""

import contextlib
import hashlib
import uuid

import pytest

from fixtures.cli import cli, swtpm_timing
from fixtures.lab import restart_libvirtd
from fixtures.virsh import eventually, run, succeed, timing, virsh
from swtpm_timing import traces
from swtpm_timing.errors import Error
from swtpm_timing.guests import domain, images
from swtpm_timing.virt import metadata, status
from swtpm_timing.virt.lab import temporary_lab
from swtpm_timing.virt.layout import VmFiles
from tools.bench import bare_guest

pytestmark = pytest.mark.vm

PROFILE = "infineon-slb9670-7.85"
SECRET = "open-sesame"
STATE_KEY = str(uuid.uuid4())
# Linux allows TPM2_Hash 120 s.
STALL_MS = 100_000
PPOLL = "271"  # on x86-64, as the guest is
HASH = bytes.fromhex("8001 00000015 0000017d 0003 616263 000b 40000007")
GET_RANDOM = bytes.fromhex("8001 0000000c 0000017b 0008")
# With an empty password, of the object at 0x81000100.
UNSEAL = bytes.fromhex("8002 0000001b 0000015e 81000100 00000009 40000009 0000 00 0000")
READ_PCR_15 = bytes.fromhex("8001 00000014 0000017e 00000001 000b 03 008000")
MEASUREMENT = hashlib.sha256(b"measured").digest()
EXTEND_PCR_15 = (
    bytes.fromhex("8002 00000041 00000182 0000000f 00000009 40000009 0000 00 0000 00000001 000b")
    + MEASUREMENT
)
SEAL = (
    f"cd /run && tpm2 createprimary -QG ecc -c parent && printf {SECRET} |"
    " tpm2 create -QC parent -i - -a 'fixedtpm|fixedparent|userwithauth|noda' -c sealed"
    " && tpm2 evictcontrol -Qc sealed 0x81000100"
)


@pytest.fixture(scope="module")
def labs():
    """Two hosts. Each has the key to the encrypted TPM, and a folder of profiles of its own."""
    secret = f"<secret><uuid>{STATE_KEY}</uuid><usage type='vtpm'><name>n</name></usage></secret>"
    with temporary_lab() as first, temporary_lab() as second:
        for lab in (first, second):
            succeed(virsh(lab, "secret-define", "/dev/stdin", input=secret))
            succeed(virsh(lab, "secret-set-value", STATE_KEY, "--file", "/dev/stdin", input="a2V5"))
            own = f"ln -sfT {lab.directory} /etc/swtpm-timing && mkdir /etc/swtpm-timing/profiles"
            succeed(run(*lab.inside("sh", "-c", own)))
        yield first, second


@pytest.fixture(scope="module", params=["tpm-tis", "tpm-crb"])
def guest(request, labs):
    """The one with CRB has its TPM's state encrypted."""
    element = timing(f'profile="{PROFILE}" seed="5" trace="yes" persona="no"')
    key = STATE_KEY if request.param == "tpm-crb" else None
    with bare_guest.running(labs[0], request.param, element, key) as started:
        started.run(f"(export TPM2TOOLS_TCTI=device:/dev/tpmrm0; {SEAL})")
        exchange(started, EXTEND_PCR_15)
        yield started


on_one_guest = pytest.mark.parametrize("guest", ["tpm-tis"], indirect=True)


def shell_for(command):
    escaped = "".join(f"\\x{byte:02x}" for byte in command)
    # dd writes a command whole; printf would split it at a line end.
    write = f"printf '{escaped}' >/run/command; dd if=/run/command status=none >&3"
    return f"{{ {write} && od -An -v -tx1 <&3; }} 3<>/dev/tpm0"


def exchange(guest, command):
    return bytes.fromhex(guest.run(shell_for(command)))


def files(guest):
    return VmFiles.system(guest.uuid, guest.lab.root)


def counters_of(guest):
    return status.read_counters(files(guest).status)


def attach(guest, *flags, profile=PROFILE):
    cli("attach", "-c", guest.lab.uri, guest.name, "--live", "--profile", profile, *flags)


def stall(guest, stall_ms, command="TPM2_Hash"):
    attach(guest, "--seed", "5", "--fault", f"{command},stall_ms={stall_ms}")


def is_waiting(guest):
    """swtpm's main loop calls poll, and only the plugin's wait calls ppoll."""
    call = guest.lab.root / f"proc/{counters_of(guest).pid}/syscall"
    return call.read_text().split()[0] == PPOLL


def begin_long_command(guest):
    guest.run(f"{shell_for(HASH)} >/run/reply 2>&1 &")
    eventually(lambda: is_waiting(guest))


def finish_long_command(guest):
    guest.run("wait")
    assert hashlib.sha256(b"abc").digest() in bytes.fromhex(guest.run("cat /run/reply"))


def assert_intact(guest):
    assert SECRET.encode() in exchange(guest, UNSEAL)
    assert exchange(guest, READ_PCR_15).endswith(hashlib.sha256(bytes(32) + MEASUREMENT).digest())
    live = counters_of(guest)
    assert (live.profile, live.options["seed"]) == (PROFILE, 5)
    *_, unseal, _ = traces.read(files(guest).trace)
    assert (unseal.command, unseal.interrupted) == ("TPM2_Unseal", None)
    assert unseal.delivered_ms >= unseal.charged_ms - live.bus_ms > 1


def save_and_restore(guest, labs):
    guest.virsh("save", guest.folder / "memory")
    succeed(virsh(guest.lab, "restore", guest.folder / "memory"))


def managedsave(guest, labs):
    guest.virsh("managedsave")
    guest.virsh("start")


def snapshot_and_revert(guest, labs):
    guest.virsh("snapshot-create-as", "then")
    guest.run("wait")
    exchange(guest, EXTEND_PCR_15)  # which the revert must undo
    guest.virsh("snapshot-revert", "then")
    guest.virsh("snapshot-delete", "then")


def migrate(guest, labs):
    destination = labs[guest.lab is labs[0]]
    addresses = ("--migrateuri", "tcp://127.0.0.1", "--listen-address", "127.0.0.1")
    eventually(lambda: metadata.NOTE_NAMESPACE in guest.virsh("dumpxml"))
    destination.share(guest.folder, images.build().folder, domain.IMAGE)
    guest.virsh("migrate", destination.uri, "--live", "--unsafe", *addresses)
    guest.lab = destination


@pytest.mark.parametrize("event", [save_and_restore, managedsave, snapshot_and_revert, migrate])
def test_the_tpm_survives(guest, labs, event):
    stall(guest, STALL_MS)
    event(guest, labs)
    assert_intact(guest)

    begin_long_command(guest)
    with files(guest).trace.open("rb") as trace:  # a new swtpm moves it aside
        event(guest, labs)
        assert b'"interrupted":"save"' in trace.read()
    finish_long_command(guest)
    assert_intact(guest)


@on_one_guest
def test_a_new_swtpm_starts_the_sequence_and_the_counters_again(guest, labs):
    def charges():
        for _ in range(3):
            exchange(guest, UNSEAL)
        assert counters_of(guest).commands == 3
        return [record.charged_ms for record in traces.read(files(guest).trace)]

    managedsave(guest, labs)
    first = charges()
    managedsave(guest, labs)
    assert charges() == first


def test_a_restart_of_libvirtd_restarts_nothing(guest):
    stall(guest, STALL_MS)
    pid = counters_of(guest).pid
    restart_libvirtd(guest.lab)
    assert_intact(guest)

    begin_long_command(guest)
    before = counters_of(guest)
    restart_libvirtd(guest.lab)
    assert counters_of(guest) == before
    # The save watcher still hears of a job.
    guest.virsh("snapshot-create-as", "after")
    guest.virsh("snapshot-delete", "after")
    finish_long_command(guest)
    assert_intact(guest)
    assert counters_of(guest).pid == pid
    assert list(traces.read(files(guest).trace))[-3].interrupted == "save"


def test_a_reset_keeps_the_swtpm_and_its_counts(guest):
    """The first reset finds the TPM idle. The second finds it in the firmware's self-test."""
    attach(guest, "--seed", "5", "--fault", "TPM2_SelfTest,stall_ms=5000,nth=1")
    before = counters_of(guest)
    guest.virsh("reset")
    eventually(lambda: counters_of(guest).commands > before.commands and is_waiting(guest))
    guest.virsh("reset")
    guest.wait_for_boot()
    assert exchange(guest, READ_PCR_15).endswith(bytes(32))
    exchange(guest, EXTEND_PCR_15)
    assert_intact(guest)
    assert (counters_of(guest).pid, counters_of(guest).faulted) == (before.pid, before.faulted + 1)


@on_one_guest
def test_a_destination_without_the_same_figures_refuses(guest, labs):
    ours, theirs = (lab.directory / "profiles/own.pro" for lab in labs)
    names = ("overconst", "overinrate", "overoutrate", "decrypt", "encrypt", "sign", "hashrate")
    ours.write_text("".join(f"{name} 1\n" for name in names))
    theirs.unlink(missing_ok=True)
    command = ("attach", "-c", "qemu:///system", guest.name, "--live", "--profile", "own")
    succeed(run(*guest.lab.inside(*swtpm_timing(*command))))
    with pytest.raises(Error, match=r"swtpm-timing: .*profile.*own"):
        migrate(guest, labs)

    # From here on, the digest is the one that a plain start notes.
    guest.virsh("metadata", metadata.NOTE_NAMESPACE, "--live", "--remove")
    managedsave(guest, labs)
    theirs.write_text(ours.read_text().replace("sign 1", "sign 2"))
    with pytest.raises(Error, match="the destination has other figures for the profile own"):
        migrate(guest, labs)
    assert guest.virsh("domstate").strip() == "running"
    attach(guest, "--seed", "5")
    assert_intact(guest)


def test_a_stall_gives_the_guest_its_own_time_out(guest):
    stall(guest, 3000, "TPM2_GetRandom")
    before = counters_of(guest).commands
    guest.run(f"{shell_for(GET_RANDOM)} >/run/reply 2>&1 &")
    answers_during_the_wait = 0
    while counters_of(guest).commands == before:
        was_waiting = is_waiting(guest)
        guest.run(":")
        guest.virsh("qemu-monitor-command", "--hmp", "info status")
        answers_during_the_wait += was_waiting and is_waiting(guest)
    assert answers_during_the_wait
    assert "Timer expired" in guest.run("wait; cat /run/reply")
    *_, stalled = traces.read(files(guest).trace)
    assert (stalled.rc, stalled.interrupted) == (0, "control")
    assert stalled.delivered_ms > 1500  # Linux's 2 s began before the command arrived
    assert_intact(guest)


@contextlib.contextmanager
def watcher_stopped(guest):
    pid = int(files(guest).watcher.read_text())
    succeed(run(*guest.lab.inside("sh", "-c", f"kill -STOP {pid}")))
    try:
        yield
    finally:
        run(*guest.lab.inside("sh", "-c", f"kill -CONT {pid}"))


def test_without_a_warning_tis_waits_and_crb_refuses(guest, labs):
    stall(guest, 8000)
    with watcher_stopped(guest):
        begin_long_command(guest)
        if guest.name.endswith("tis"):
            managedsave(guest, labs)
        else:
            with pytest.raises(Error, match="managedsave failed"):
                managedsave(guest, labs)
            log = guest.lab.root / f"var/log/swtpm/libvirt/qemu/{guest.name}-swtpm.log"
            assert "whose reply tpm-crb would lose" in log.read_text()
    finish_long_command(guest)
    assert_intact(guest)
