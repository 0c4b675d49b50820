"""What `status` and `doctor` say when a running VM has lost something that it needs."""

import json
from pathlib import Path

import psutil
import pytest

from fixtures.cli import swtpm_timing
from fixtures.virsh import eventually, run, succeed, timing, virsh
from swtpm_timing.virt.layout import VmFiles

pytestmark = pytest.mark.vm


def problem(lab, vm):
    done = run(*swtpm_timing("status", "-c", lab.uri, vm, "--json"))
    (found,) = json.loads(done.stdout)
    assert done.returncode == bool(found["problem"])
    return found["problem"]


def process_of(vm, program):
    (found,) = (
        one
        for one in psutil.process_iter(["cmdline", "name"])
        if vm in " ".join(one.info["cmdline"] or []) and one.info["name"] == program
    )
    return found


@pytest.fixture
def vm(lab, define):
    element = timing('profile="instant" trace="yes"')
    element.append(element.makeelement("extension", {"name": "hash-tree"}))
    uuid = define(element, name="watched")
    succeed(virsh(lab, "start", uuid, "--paused"))
    assert problem(lab, uuid) is None
    return uuid


def test_each_process_that_has_died_is_named(lab, vm):
    swtpm = process_of(vm, "swtpm")
    process_of(vm, "save-watcher").kill()
    assert "save watcher has ended" in eventually(lambda: problem(lab, vm))
    findings = json.loads(run(*swtpm_timing("doctor", "-c", lab.uri, "--json")).stdout)
    (failed,) = (one for one in findings if one["problem"])
    assert (failed["subject"], failed["problem"]) == ("VM watched", problem(lab, vm))
    assert "a TPM 1.2 test VM with hash-tree" in [one["subject"] for one in findings]

    swtpm.children()[0].kill()
    eventually(lambda: "runs its extensions has ended" in problem(lab, vm))
    swtpm.kill()
    eventually(lambda: "its swtpm has died" in problem(lab, vm))


def test_a_trace_that_has_ended_is_named(lab, vm):
    trace = VmFiles.system(vm, lab.root).trace
    trace.rename(trace.with_suffix(".moved"))
    assert "its trace has been removed" in problem(lab, vm)
    trace.with_suffix(".moved").rename(trace)

    with trace.open("ab") as file:
        file.truncate(1 << 20)
    limit = f"--fsize={1 << 20}"
    account = process_of(vm, "swtpm").uids().real, process_of(vm, "swtpm").gids().real
    succeed(
        run(
            "prlimit",
            f"--pid={process_of(vm, 'swtpm').pid}",
            limit,
            user=account[0],
            group=account[1],
        )
    )
    succeed(virsh(lab, "resume", vm))
    assert "ended because it could not be written" in eventually(lambda: problem(lab, vm))


def test_only_the_save_watcher_is_root_and_it_has_no_capability(lab, vm):
    watcher = process_of(vm, "save-watcher")
    facts = Path(f"/proc/{watcher.pid}/status").read_text()
    assert "CapPrm:\t0000000000000000" in facts
    assert "NoNewPrivs:\t1" in facts
    swtpm = process_of(vm, "swtpm")
    assert all(process.uids().effective for process in (swtpm, *swtpm.children(recursive=True)))
    succeed(virsh(lab, "destroy", vm))
    eventually(lambda: not watcher.is_running())
