"""`virsh start`: a VM gets the profile that it asks for or does not start; others are untouched."""

import contextlib
import json
import stat
import time
from pathlib import Path

import pytest

from fixtures.cli import swtpm_timing
from fixtures.libtpms import libtpms_with, stock_libtpms
from fixtures.virsh import eventually, run, succeed, timing, virsh
from swtpm_timing import profiles, traces
from swtpm_timing.virt import layout
from swtpm_timing.virt.lab import mounts
from swtpm_timing.virt.layout import VmFiles
from swtpm_timing.virt.status import read_counters

pytestmark = pytest.mark.vm

INFINEON = 'profile="infineon-1.2"'


def command(lab, name, *arguments):
    return run(*swtpm_timing(name, "-c", lab.uri, *arguments))


def status(lab, vm):
    (found,) = json.loads(succeed(command(lab, "status", vm, "--json")))
    return found


def plugin_is_mapped(lab, vm):
    """Look into the VM's swtpm itself, whatever `status` says."""
    processes = (lab.root / "proc").glob("[0-9]*")
    (swtpm,) = (one for one in processes if f"swtpm/{vm}/".encode() in read(one / "cmdline"))
    return layout.LIBRARY.name in (swtpm / "maps").read_text()


def read(path):
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def refusal(lab, vm):
    started = virsh(lab, "start", vm)
    assert started.returncode != 0
    assert "Traceback" not in started.stderr
    assert succeed(virsh(lab, "domstate", vm)).strip() == "shut off"
    assert not VmFiles.system(vm, lab.root).folder.exists()
    return started.stderr


@contextlib.contextmanager
def damaged(lab, path, old, new):
    """Change a file of the lab's installation for a while; with `old` None, the whole of it."""
    path = layout.under(lab.root, path)
    good = path.read_bytes()
    assert old is None or old.encode() in good
    path.write_bytes(new.encode() if old is None else good.replace(old.encode(), new.encode()))
    try:
        yield
    finally:
        path.write_bytes(good)


@pytest.mark.parametrize(
    ("element", "tpm", "causes"),
    [
        (timing('profile="infineon-1.3"'), "1.2", ["infineon-1.3", "infineon-1.2"]),
        (timing('profile="../profiles/infineon-1.2"'), "1.2", ["../profiles/infineon-1.2"]),
        (timing(f'{INFINEON} scael="2"'), "1.2", ["'scael'", "did you mean scale"]),
        (timing(INFINEON), "2.0", ["infineon-1.2", "2.0"]),
        (timing(INFINEON), None, ["no emulated TPM"]),
        (timing(INFINEON, "urn:swtpm-timing:3"), "1.2", ["urn:swtpm-timing:3", "upgrade"]),
    ],
)
def test_a_mistake_stops_the_start(lab, define, element, tpm, causes):
    message = refusal(lab, define(element, tpm)).partition("swtpm-timing: ")[2]
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ((layout.LIBRARY, None, "not a library"), "swtpm: ERROR: ld.so"),
        ((layout.WRAPPER, "LD_PRELOAD=", "LD_DROPPED="), "did not load into"),
        ((layout.WRAPPER, "type=unixio,", "type=nonono,"), "without the wrapper"),
        ((layout.WRAPPER, "TABLE=%s/", "TABLE=/no"), "/notable"),
        ((layout.HOOK, str(mounts.python()), "/nowhere/python"), "broken or gone"),
    ],
)
def test_a_broken_installation_stops_a_timed_vm(lab, define, damage, cause):
    with damaged(lab, *damage):
        assert cause in refusal(lab, define(timing(INFINEON)))


def test_a_libtpms_that_cannot_be_metered_stops_only_timed_vms(lab, define, tmp_path):
    changed = libtpms_with(tmp_path, "EVP_PKEY_verify", "EVP_PKEY_derive")
    succeed(run(*lab.inside("mount", "--bind", changed, stock_libtpms())))
    try:
        assert "it calls EVP_PKEY_derive" in refusal(lab, define(timing(INFINEON)))
        examined = command(lab, "doctor")
        assert examined.returncode == 1
        assert "it calls EVP_PKEY_derive" in " ".join(examined.stdout.split())
        succeed(virsh(lab, "start", define(), "--paused"))
    finally:
        succeed(run(*lab.inside("umount", "--lazy", stock_libtpms())))


def test_other_vms_start_with_the_package_and_library_broken(lab, define):
    decoy = '\n  <metadata><tpm:timing xmlns:tpm="urn:swtpm-timing:1" profile="x"/></metadata>\n'
    vm = define(timing('about="urn:swtpm-timing:1"', "urn:another-program"), description=decoy)
    with (
        damaged(lab, layout.HOOK, str(mounts.python()), "/nowhere/python"),
        damaged(lab, layout.LIBRARY, None, "not a library"),
    ):
        succeed(virsh(lab, "start", vm, "--paused"))
    assert not plugin_is_mapped(lab, vm)


def test_each_vm_gets_its_own_profile(lab, define):
    vms = {
        "infineon-1.2": define(timing(INFINEON), name="$(false) `id` 'a\" --ctrl *"),
        "instant": define(timing('profile="instant"'), "2.0"),
        None: define(),
    }
    for vm in vms.values():
        succeed(virsh(lab, "start", vm, "--paused"))
    for profile, vm in vms.items():
        found = status(lab, vm)
        assert found["live"] == plugin_is_mapped(lab, vm) == (profile is not None)
        assert (found["counters"] or {}).get("profile") == profile
        assert found["trace"] is None


def test_attach_start_detach(lab, define):
    vm = define()
    refused = command(lab, "attach", vm, "--profile", "infineon")
    assert (refused.returncode, status(lab, vm)["configured"]) == (2, None)

    attach = command(lab, "attach", vm, "--profile", "infineon-1.2", "--seed", "7", "--trace")
    assert "next start" in succeed(attach)
    succeed(virsh(lab, "start", vm))
    eventually(lambda: status(lab, vm)["counters"]["commands"])
    assert "shut down and started" in succeed(command(lab, "detach", vm))
    found = status(lab, vm)
    assert (found["configured"], found["counters"]["profile"]) == (None, "infineon-1.2")
    assert found["counters"]["charged_ms"] > 0
    trace = Path(found["trace"])
    assert "TPM_Startup" in [record.command for record in traces.read(trace)]
    assert stat.S_IMODE(trace.stat().st_mode) == 0o600

    # As if the hook had had no chance to clean up after this run.
    files = VmFiles.system(vm, lab.root)
    table = files.settings.read_bytes()
    succeed(virsh(lab, "destroy", vm))
    assert status(lab, vm)["trace"] == str(trace)
    files.folder.mkdir()
    files.settings.write_bytes(table)
    succeed(virsh(lab, "start", vm, "--paused"))
    assert not plugin_is_mapped(lab, vm)
    assert status(lab, vm)["trace"] is None


def test_each_start_has_a_trace_of_its_own(lab, define):
    vm = define(timing('profile="instant" trace="yes"'))
    trace = VmFiles.system(vm, lab.root).trace
    succeed(virsh(lab, "start", vm))
    eventually(lambda: list(traces.read(trace)))
    succeed(virsh(lab, "destroy", vm))
    first = trace.read_bytes()
    for _ in range(2):
        succeed(virsh(lab, "start", vm, "--paused"))
        succeed(virsh(lab, "destroy", vm))
    assert list(traces.read(trace)) == []
    assert trace.with_suffix(".previous.jsonl").read_bytes() == first


def test_status_does_not_take_the_xml_for_proof(lab, define):
    vm = define(timing(INFINEON))
    with damaged(lab, layout.HOOK, None, "#!/bin/sh\ncat >/dev/null\n"):
        succeed(virsh(lab, "start", vm, "--paused"))
    shown = run(*swtpm_timing("status", vm, "--json"), env={"LIBVIRT_DEFAULT_URI": lab.uri})
    assert shown.returncode == 1
    assert "its TPM is not timed" in shown.stderr
    assert json.loads(shown.stdout)[0]["live"] is False


@pytest.mark.parametrize(
    "namespace", ["https://example.org/xmlns/vtpm-timestamps/1", "urn:example:tmp:time-to-live"]
)
def test_another_tools_metadata_is_neither_refused_nor_removed(lab, define, namespace):
    vm = define(timing('theirs="yes"', namespace))
    with damaged(lab, layout.HOOK, str(mounts.python()), "/nowhere/python"):
        succeed(virsh(lab, "start", vm, "--paused"))
    for arguments in (("attach", vm, "--profile", "instant"), ("detach", vm)):
        succeed(command(lab, *arguments))
        assert "theirs" in succeed(virsh(lab, "metadata", vm, namespace, "--config"))


def test_a_changed_profile_counts_from_the_next_start(lab, define):
    """The hook keeps what it compiles, once the files have been left alone for two seconds."""
    folder = layout.under(lab.root, layout.RUN) / "profiles"
    folder.mkdir(exist_ok=True)
    parent, own = folder.parent / "parent.toml", folder / "infineon-1.2.toml"
    vm = define(timing(INFINEON))

    def digest(settle_s=0):
        time.sleep(settle_s)
        succeed(virsh(lab, "start", vm, "--paused"))
        found = read_counters(VmFiles.system(vm, lab.root).status).digest
        succeed(virsh(lab, "destroy", vm))
        return found

    try:
        assert digest(2.1) == digest() == profiles.digest(profiles.find("infineon-1.2"))
        assert any((folder.parent / ".compiled").iterdir())
        parent.write_text('format = 1\nextends = "atmel-1.2"\n')
        own.write_text('format = 1\nextends = "../parent.toml"\n')
        assert digest(2.1) == profiles.digest(profiles.load(own))
        parent.write_text('format = 1\nextends = "winbond-1.2"\n')
        assert digest() == profiles.digest(profiles.load(own))
    finally:
        own.unlink(missing_ok=True)
        parent.unlink(missing_ok=True)
