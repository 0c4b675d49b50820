"""swtpm 0.10's profiles choose a TPM's algorithms. Ours choose its speed, and one VM has both."""

import json
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fixtures.cli import cli
from fixtures.virsh import eventually, succeed, virsh
from swtpm_timing import profiles, traces
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm, tpm2
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.tpm.wire import TpmError

CHIP = "infineon-slb9670"
ACTIVE_PROFILE = "0x20"

VM = """\
<domain type="qemu">
  <name>both</name><memory unit="MiB">16</memory><os><type>hvm</type></os>
  <features><acpi/></features>
  <devices><tpm><backend type="emulator" version="2.0">{}</backend></tpm></devices>
</domain>"""


def test_swtpms_profile_decides_what_works_and_ours_what_it_costs():
    arguments = ["--profile", "name=custom,remove-disabled=fips-host"]
    with swtpm.started(
        "2.0", profiles.find(CHIP), Options(mode="account"), arguments=arguments
    ) as on:
        tpm = Tpm2(on.connection)
        with pytest.raises(TpmError):
            tpm.create_primary(tpm2.storage("RSA-1024"))
        tpm.create_primary(tpm2.storage("RSA-2048"))
        refused, made = on.records()[-2:]
        info = ["swtpm_ioctl", "--unix", on.control_socket, "--info", ACTIVE_PROFILE]
        assert json.loads(subprocess.check_output(info))["ActiveProfile"]["Name"] == "custom"
    assert (refused.ops, made.ops["rsa_derive_2048"]) == ({}, 1)
    assert made.charged_ms > 10 * refused.charged_ms > 0


def test_run_leaves_swtpms_flag_to_swtpm():
    done = cli("run", "--profile", CHIP, "swtpm", "socket", "--tpm2", "--profile", "x=y", status=1)
    assert "profile options" in done.stderr


@pytest.fixture
def timed_vm(lab):
    """Starts a VM with something in its backend, as a user would, and returns its trace."""

    def start(backend):
        succeed(virsh(lab, "define", "/dev/stdin", input=VM.format(backend)))
        cli("attach", "-c", lab.uri, "both", "--profile", CHIP, "--trace")
        succeed(virsh(lab, "start", "both"))
        (status,) = json.loads(cli("status", "-c", lab.uri, "both", "--json").stdout)
        assert (status["live"], status["counters"]["profile"]) == (True, CHIP)
        first, *_ = eventually(lambda: list(traces.read(lab.root / status["trace"])))
        assert first.delivered_ms >= first.charged_ms - status["counters"]["bus_ms"] > 0

    yield start
    virsh(lab, "destroy", "both")
    virsh(lab, "undefine", "both", "--tpm")


@pytest.mark.vm
def test_one_vm_has_both(lab, timed_vm):
    timed_vm("<profile source='builtin:custom' removeDisabled='fips-host'/>")
    cli("detach", "-c", lab.uri, "both")
    for which in ((), ("--inactive",)):
        xml = ElementTree.fromstring(succeed(virsh(lab, "dumpxml", "both", *which)))
        assert xml.find("devices/tpm/backend/profile").get("name") == "custom"


@pytest.mark.vm
@pytest.mark.parametrize("kind", ["dir", "file"])
def test_the_state_may_lie_elsewhere(timed_vm, kind):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)
        timed_vm(f"<source type='{kind}' path='{folder}/my [state]'/>")
