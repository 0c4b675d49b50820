"""Faults in XML, changes to a running VM, `top` and `doctor`. The firmware sends the commands."""

import json
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from fixtures.cli import cli, swtpm_timing
from fixtures.lab import restart_libvirtd
from fixtures.virsh import eventually, run, succeed, timing, virsh
from interfaces.printed import assert_fields
from swtpm_timing import traces
from swtpm_timing.virt import layout
from swtpm_timing.virt.lab import temporary_lab

pytestmark = pytest.mark.vm


def status_of(lab, vm, exit_status=0):
    return json.loads(cli("status", "-c", lab.uri, vm, "--json", status=exit_status).stdout)[0]


def commands_of(lab, vm):
    return list(traces.read(layout.VmFiles.system(vm, lab.root).trace))


def test_attach_live_changes_the_next_command_and_top_shows_it(lab, define):
    vm = define(timing('profile="instant" trace="yes" seed="3" persona="no"'), tpm="2.0")
    succeed(virsh(lab, "start", vm, "--paused"))
    fault = "TPM2_SelfTest,stall_ms=20,nth=1"
    attach = ["attach", "-c", lab.uri, vm, "--live"]
    cli(*attach, "--profile", "infineon-slb9670", "--fault", fault, "--variance", "mean")
    cli(*attach, "--scale", "0.5")
    before = status_of(lab, vm)
    assert (before["counters"]["profile"], before["pending"]) == ("instant", True)

    top = swtpm_timing("top", "-c", lab.uri, vm, "--json")
    with subprocess.Popen(top, stdout=subprocess.PIPE) as watching:
        try:
            succeed(virsh(lab, "resume", vm))
            seen = next(line for line in map(json.loads, watching.stdout) if "fault" in line)
        finally:
            watching.terminate()
    assert (seen["command"], seen["stall_ms"]) == ("TPM2_SelfTest", 20)
    assert_fields("top", {name: seen[name] for name in seen.keys() - {"late", "changed"}})
    shown = cli("top", "-c", lab.uri, "--once").stdout
    assert "fault: stall" in shown
    assert max(map(len, shown.splitlines())) <= 80

    after = status_of(lab, vm)
    assert_fields("status", [after])
    live = after["counters"]
    assert (live["profile"], live["faults"], live["faulted"]) == ("infineon-slb9670", [fault], 1)
    assert live["options"] == {"seed": 0, "scale": 0.5, "mode": "delay", "variance": "mean"}
    assert (after["pending"], after["configured"]["profile"]) == (False, "instant")
    changed = next(record for record in commands_of(lab, vm) if record.changed)
    assert (changed.changed["digest"], changed.charged_ms > 1) == (live["digest"], True)


def test_a_fault_in_the_xml_strikes(lab, define):
    element = timing('profile="instant" trace="yes"')
    element.append(element.makeelement("fault", {"command": "TPM_Startup", "answer": "retry"}))
    vm = define(element)
    succeed(virsh(lab, "start", vm))
    [startup, *_] = eventually(lambda: [r for r in commands_of(lab, vm) if r.fault])
    assert (startup.command, startup.rc) == ("TPM_Startup", 0x800)


def test_what_cannot_change_live_is_refused_and_changes_nothing(lab, define):
    untimed, timed = define(), define(timing('profile="infineon-1.2"'))
    for vm in (untimed, timed):
        succeed(virsh(lab, "start", vm, "--paused"))
    for vm, flags, cause in [
        (untimed, "--profile instant", "is not running with a profile"),
        (timed, "--profile infineon-slb9670", "is for TPM 2.0"),
        (timed, "--fault TPM2_Sign,answer=retry", "a TPM 1.2 has no such command"),
        (timed, "--trace", "a trace cannot begin"),
    ]:
        assert cause in cli("attach", "-c", lab.uri, vm, "--live", *flags.split(), status=2).stderr
    assert status_of(lab, timed)["pending"] is False

    by_hand = ["--live", "--key", "tpm", "--set", '<timing profile="atmel-1.2"/>']
    succeed(virsh(lab, "metadata", timed, "urn:swtpm-timing:2", *by_hand))
    assert "attach --live" in status_of(lab, timed, exit_status=1)["problem"]


# Runs the command line, and does something after each change that it makes to a VM's XML.
MEDDLING = """
import libvirt, os, signal, time
from swtpm_timing.__main__ import main
real, pid, calls = libvirt.virDomain.setMetadata, os.getpid(), []
def meddle(*arguments):
    calls.append(real(*arguments))
    if os.getpid() == pid:
        {action}
libvirt.virDomain.setMetadata = meddle
main()
"""


def meddled_attach(lab, vm, action, *flags):
    program = [sys.executable, "-c", MEDDLING.format(action=action)]
    arguments = ["attach", "-c", lab.uri, vm, "--live", *flags]
    return subprocess.Popen([*program, *arguments], stdout=subprocess.PIPE, start_new_session=True)


def three_views(lab, vm):
    """Return the profile that the element, the digest's note and the plugin's settings name."""
    xml = ElementTree.fromstring(succeed(virsh(lab, "dumpxml", vm)))
    table = layout.VmFiles.system(vm, lab.root).settings.read_text()
    named = [element.get("profile") for element in xml.find("metadata")]
    return [*named, re.search('"profile":"(.*?)"', table)[1]]


def test_live_changes_at_once_all_take_effect(lab, define):
    vm = define(timing('profile="instant"'))
    succeed(virsh(lab, "start", vm, "--paused"))
    flags = [("--seed", "7"), ("--scale", "3"), ("--mode", "account")]
    for process in [meddled_attach(lab, vm, "time.sleep(0.4)", *one) for one in flags]:
        process.communicate()
        assert process.returncode == 0
    assert status_of(lab, vm)["pending"]
    succeed(virsh(lab, "resume", vm))
    eventually(lambda: not status_of(lab, vm)["pending"])
    options = status_of(lab, vm)["counters"]["options"]
    assert options == {"seed": 7, "scale": 3, "mode": "account", "variance": "sampled"}


@pytest.mark.parametrize("writes", [1, 2])
def test_a_live_change_that_is_killed_halfway_is_absent(lab, define, writes):
    vm = define(timing('profile="instant"'))
    succeed(virsh(lab, "start", vm, "--paused"))
    eventually(lambda: len(three_views(lab, vm)) == 3)
    kill = f"len(calls) == {writes} and os.killpg(0, signal.SIGKILL)"
    process = meddled_attach(lab, vm, kill, "--profile", "infineon-1.2")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert three_views(lab, vm) == ["instant"] * 3
    assert status_of(lab, vm)["pending"] is False


def test_doctor_finds_each_way_to_be_as_text():
    with temporary_lab() as lab:

        def problems():
            done = subprocess.run(
                swtpm_timing("doctor", "-c", lab.uri, "--json"), capture_output=True, check=False
            )
            found = {f["subject"]: f["problem"] for f in json.loads(done.stdout) if f["problem"]}
            assert done.returncode == bool(found)
            return found

        hook, wrapper, library = (
            layout.under(lab.root, path) for path in (layout.HOOK, layout.WRAPPER, layout.LIBRARY)
        )
        assert problems() == {}

        originals = {file: file.read_bytes() for file in (hook, wrapper, library)}

        def restore():
            for file, content in originals.items():
                file.write_bytes(content)
                file.chmod(0o755)

        hook.chmod(0o644)
        wrapper.write_text("#!/bin/sh\n")
        library.write_bytes(b"old")
        found = problems()
        assert "not readable and executable" in found["hook"]
        assert "is not swtpm-timing's" in found["wrapper"]
        assert "another release" in found["plugin"]
        restore()

        hook.unlink()
        assert "is missing" in problems()["hook"]
        succeed(run(*lab.inside("umount", layout.WRAPPER)))
        restart_libvirtd(lab)
        restore()
        assert "ignores the hook: restart libvirtd" in problems()["a timed test VM"]

        restart_libvirtd(lab)
        assert "ignores the wrapper: restart libvirtd" in problems()["a timed test VM"]

        hook.write_bytes(originals[hook].replace(b"swtpm_timing.virt", b"gone.virt"))
        assert "the package is broken or gone" in problems()["a timed test VM"]


def test_live_with_config_amends_what_is_pending(lab, define):
    vm = define(timing('profile="instant"'), tpm="2.0")
    succeed(virsh(lab, "start", vm, "--paused"))
    attach = ["attach", "-c", lab.uri, vm]
    cli(*attach, "--profile", "infineon-slb9670", "--seed", "7", "--extension", "post-quantum")
    pending = status_of(lab, vm)["configured"]
    cli(*attach, "--live", "--config", "--scale", "3")
    pending["options"]["scale"] = 3
    assert status_of(lab, vm)["configured"] == pending
    assert pending["persona"] is True
    assert three_views(lab, vm) == ["instant"] * 3
    assert 'scale="3.0"' in succeed(virsh(lab, "dumpxml", vm))

    cli("detach", "-c", lab.uri, vm)
    assert "no profile yet" in cli(*attach, "--live", "--config", "--scale", "4", status=2).stderr
    assert 'scale="3.0"' in succeed(virsh(lab, "dumpxml", vm))
