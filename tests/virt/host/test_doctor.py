"""What `doctor` sees of a running VM. test_live.py has its checks of the installation."""

import json

import psutil
import pytest

from fixtures.virsh import eventually, run, succeed, swtpm_timing, timing, virsh

pytestmark = pytest.mark.vm


def test_doctor_notices_a_dead_companion(lab, define):
    uuid = define(timing('profile="instant"'), name="accompanied")
    succeed(virsh(lab, "start", uuid, "--paused"))

    def problem():
        findings = json.loads(run(*swtpm_timing("doctor", "-c", lab.uri, "--json")).stdout)
        (found,) = (one for one in findings if one["subject"] == "VM accompanied")
        return found["problem"]

    def companions():
        lines = (
            (one, " ".join(one.info["cmdline"] or [])) for one in psutil.process_iter(["cmdline"])
        )
        return [one for one, line in lines if uuid in line and "companion.py" in line]

    assert problem() is None
    (companion,) = companions()
    companion.kill()
    eventually(lambda: not companions())
    assert "companion process has ended" in problem()
