"""A boot that is made up here, and one real one. tests/boots has the long ones."""

import json
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.boots import assert_adds_up, assert_agrees_with_the_logs, timed_cell
from swtpm_timing.scenarios import boot_log, boot_phases
from swtpm_timing.scenarios.boot_log import BootLog, Clock, Job, Reading
from swtpm_timing.tpm.event_log import EV_EFI_BOOT_SERVICES_APPLICATION, Event
from swtpm_timing.traces import Record

ZERO = 110.0
COMMANDS = [
    *[(101, "Startup"), (102, "PCR_Extend"), (103, "PCR_Extend"), (105, "PCR_Extend")],
    *[(111, "GetCapability"), (111.5, "SelfTest"), (112, "PCR_Extend"), (116, "Unseal")],
    *[(121, "CreatePrimary"), (123, "Load"), (126, "GetRandom"), (132, "Quote")],
]
LOG = BootLog(
    events=[Event(0, 8, b""), Event(4, EV_EFI_BOOT_SERVICES_APPLICATION, b""), Event(9, 6, b"")],
    ima_entries=1,
    initrd_s=4,
    user_space_s=9,
    jobs=[
        Job("systemd-cryptsetup@root.service", 5, 7),
        Job("udev.service", 4.5, 6.5),
        Job("aside.service", 10, 12),
        Job("needed.service", 12.5, 14),
        Job("slow.service", 10, 15),
        Job("last.service", 17, 19),
        Job("goal.target", 19.5, 19.5),
    ],
    tpm_users={"systemd-cryptsetup@root.service", "aside.service", "needed.service"},
)


def records(commands):
    sizes = {"rc": 0, "in_bytes": 10, "out_bytes": 10, "ops": {}, "idle_ms": 0, "delivered_ms": 10}
    return [
        Record(seq=seq, time=at, command=f"TPM2_{name}", charged_ms=10, basis="derived", **sizes)
        for seq, (at, name) in enumerate(sorted(commands), 1)
    ]


BOOT = boot_phases.Boot(records(COMMANDS), 100, 130, 135, Clock(ZERO, 0.6), LOG)


def counts(boot):
    return {part.name: len(part.seqs) for part in boot_phases.of(boot)}


def test_phases_and_units():
    parts = boot_phases.of(BOOT)
    assert [(part.name, len(part.seqs), part.critical_ms) for part in parts] == [
        ("firmware", 3, 30),
        ("boot loader", 1, 10),
        ("kernel", 3, 30),
        ("initrd", 1, 0),
        ("user space", 3, 0),
        ("after ready", 1, None),
    ]
    assert [unit.name for part in parts for unit in part.units] == [
        *("systemd-cryptsetup@root.service", "aside.service", "needed.service"),
        None,  # slow.service is the only one that runs, but it does not use the TPM
    ]
    assert boot_phases.checks(replace(BOOT, clock=Clock(ZERO, 2.25)), parts) == {
        "clock_error_ms": 2250,
        "commands_near_a_boundary": 4,
        "extends_before_the_kernel": 3,
        "event_log_extends": 3,
        "extends_of_the_kernel": 1,
        "ima_log_entries": 1,
    }


def test_no_command_goes_to_a_unit_that_cannot_have_sent_it():
    sent = records([(121, "PCR_Extend"), (121.1, "PCR_Extend"), (121.2, "Unseal")])
    sent[:2] = [
        msgspec.structs.replace(one, pcr=pcr) for one, pcr in zip(sent, (10, 11), strict=False)
    ]
    names = ["systemd-pcrphase.service", "sealed.service"]
    log = replace(LOG, jobs=[Job(name, 10, 12) for name in names], tpm_users=set(names))
    parts = boot_phases.of(replace(BOOT, records=sent, log=log))
    assert [unit.name for part in parts for unit in part.units] == ["IMA", *names]


def test_what_cannot_be_told_apart_is_joined():
    short_log = replace(BOOT, log=replace(LOG, events=LOG.events[1:]))
    assert counts(short_log)["firmware and boot loader"] == 4
    joined = {"firmware and boot loader": 4, "kernel and user space": 7, "after ready": 1}
    assert counts(replace(BOOT, log=BootLog())) == joined
    assert counts(replace(BOOT, log=BootLog(), clock=None)) == joined
    assert counts(replace(BOOT, records=[])) == {"boot": 0, "after ready": 0}


times = st.floats(0, 40)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.floats(100, 135), st.sampled_from(["PCR_Extend", "SelfTest", "Load"]))),
    st.floats(90, 140),
    st.none() | times,
    st.none() | times,
    st.lists(st.builds(Job, st.sampled_from(["a.service", "b.service"]), times, times)),
)
def test_every_command_is_in_one_phase_whatever_the_guest_says(commands, zero, initrd, user, jobs):
    log = replace(LOG, initrd_s=initrd, user_space_s=user, jobs=jobs)
    parts = boot_phases.of(replace(BOOT, records=records(commands), clock=Clock(zero, 0), log=log))
    assert [seq for part in parts for seq in part.seqs] == list(range(1, len(commands) + 1))
    assert all(part.start <= part.end for part in parts)


@pytest.mark.parametrize("drift", [0, 1e-3, -1e-3])
def test_the_clocks_error_covers_a_drift(drift):
    def reading(time):
        seems = ZERO + drift * (time - ZERO)
        return Reading(time, seems - 0.001, seems + 0.003)

    clock = Clock.of(reading(170), reading(180))
    assert abs(clock.zero - ZERO) <= clock.error_s < 0.1


def test_the_journal_is_read_by_when_each_message_was_sent():
    def line(sent, **more):
        stamps = {"__MONOTONIC_TIMESTAMP": "9000000", "__REALTIME_TIMESTAMP": "109000000"}
        job = {"UNIT": "a\x1b.service", "JOB_ID": "7", "_SOURCE_REALTIME_TIMESTAMP": sent}
        return json.dumps(stamps | job | more).encode()

    lines = [line("102000000"), b"\xff{", b"[" * 10**5, line("105000000", JOB_RESULT="done")]
    assert boot_log.jobs_in(b"\n".join(lines)) == [Job("a.service", 2, 5)]


def test_a_unit_uses_the_tpm_by_its_name_or_by_what_it_runs():
    files = (
        "# /lib/a.service\nAfter=tpm2.target\n# /lib/b@.service\nExecStart=tpm2_unseal\n"
        "# /lib/c.service\n# /etc/c.service.d/x.conf\nLoadCredentialEncrypted=x\n"
    )
    users = {"b@1.service", "c.service", "systemd-pcrphase.service"}
    assert boot_log.tpm_users({"a.service", *users}, files) == users


@pytest.mark.vm
def test_a_real_boot(lab, tmp_path):
    result = timed_cell(lab, tmp_path, 'boot = { target = "multi-user.target", which = "first" }')
    names = ["firmware", "kernel", "initrd", "user space", "after ready"]
    assert_adds_up(result, tmp_path / "guest.trace.jsonl", names)
    assert_agrees_with_the_logs(result)
    assert "TPM2_SelfTest" in [row.command for row in result.phase("kernel").tpm.commands]
