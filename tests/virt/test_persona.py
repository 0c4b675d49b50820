"""A VM under a persona: its firmware, its Linux, and the events of its life."""

import re
import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
import yaml

from fixtures.cli import cli
from fixtures.virsh import eventually, run, succeed, timing, virsh
from swtpm_timing import traces
from swtpm_timing.guests import accelerator, domain, machines
from swtpm_timing.scenarios import definition
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.virt import layout, metadata
from swtpm_timing.virt.lab import temporary_lab
from swtpm_timing.virt.layout import VmFiles

pytestmark = pytest.mark.vm

CHIP = "infineon-slb9670-7.85"
ATTRIBUTES = f'profile="{CHIP}" mode="account" trace="yes"'
BANKS = ("sha1", "sha256", "sha384", "sha512")


@contextmanager
def booted(lab, scenario):
    """A guest of a scenario's image, on a TPM in which all four banks are active."""
    found = definition.find(scenario)
    image, loader = found.image(print), found.guests["guest"].boot_loader
    hardware = domain.Hardware(f"persona-{scenario}", image, "2.0", boot_loader=loader)
    chosen = accelerator.choose(print)
    with machines.folder_for(lab, image) as folder:
        xml = machines.unbooted(hardware, chosen, folder, timing(ATTRIBUTES))
        backend = xml.find("devices/tpm/backend")
        backend[:] = [ElementTree.Element("active_pcr_banks")]
        backend[0].extend(map(ElementTree.Element, BANKS))
        with machines.running(lab, hardware, xml, folder, 300) as guest:
            guest.power_on()
            yield guest


@pytest.mark.parametrize("scenario", ["sealed-storage", "trusted-boot"], ids=["seabios", "ovmf"])
def test_linux_shows_the_chips_banks_alone_and_its_event_log_replays(lab, tmp_path, scenario):
    with booted(lab, scenario) as guest:
        pcrs = guest.run("cd /sys/class/tpm/tpm0 && grep -r . pcr-*")
        log = guest.read("/sys/kernel/security/tpm0/binary_bios_measurements")
        identity = guest.run("tpm2 getcap properties-fixed -T device:/dev/tpmrm0")
    values = {
        (bank, int(n)): int(v, 16) for bank, n, v in re.findall(r"pcr-(\w+)/(\d+):(\w+)", pcrs)
    }
    assert {bank for bank, _ in values} == {"sha1", "sha256"}
    assert 'value: "SLB9"' in identity
    (path := tmp_path / "log").write_bytes(log)
    replayed = yaml.safe_load(
        "pcrs:" + succeed(run("tpm2_eventlog", path)).rpartition("\npcrs:")[2]
    )["pcrs"]
    assert list(replayed) == ["sha1", "sha256"]
    for bank, extended in replayed.items():
        assert extended.keys() >= set(range(8))
        assert extended == {number: values[bank, number] for number in extended}


def hashes_extended_after_a_reset(lab, vm):
    trace = traces.read(VmFiles.system(vm, lab.root).trace)
    before = len(list(trace))
    succeed(virsh(lab, "reset", vm))
    extends = eventually(
        lambda: [r for r in list(trace)[before:] if r.command == "TPM2_PCR_Extend"]
    )
    assert not any(record.rc for record in extends)
    return extends[-1].needs.algorithms


def test_it_never_changes_live_and_travels_with_a_save_and_a_migration(lab, define):
    vm = define(timing(ATTRIBUTES), tpm="2.0")
    succeed(virsh(lab, "start", vm))
    attach = ["attach", "-c", lab.uri, vm, "--live"]
    for flags in (["--no-persona"], ["--profile", "nuvoton-npct75x"], ["--profile", "instant"]):
        assert "persona" in cli(*attach, *flags, status=2).stderr
    cli(*attach, "--profile", "infineon-slb9670", "--scale", "0")
    succeed(virsh(lab, "managedsave", vm))
    cli("detach", "-c", lab.uri, vm)
    succeed(virsh(lab, "start", vm))
    assert hashes_extended_after_a_reset(lab, vm) == BANKS[:2]

    eventually(lambda: metadata.NOTE_NAMESPACE in succeed(virsh(lab, "dumpxml", vm)))
    with temporary_lab() as other:
        addresses = ("--migrateuri", "tcp://127.0.0.1", "--listen-address", "127.0.0.1")
        migrate = ("migrate", vm, other.uri, "--live", "--unsafe", *addresses)
        without = succeed(virsh(lab, "dumpxml", vm, "--migratable")).replace(
            ' trace="yes"', ' persona="no"'
        )
        assert (
            "another persona" in virsh(lab, *migrate, "--xml", "/dev/stdin", input=without).stderr
        )
        succeed(virsh(lab, *migrate))
        assert hashes_extended_after_a_reset(other, vm) == BANKS[:2]


def test_it_cannot_begin_live(lab, define):
    vm = define(timing(f'profile="{CHIP}" mode="account" trace="yes" persona="no"'), tpm="2.0")
    succeed(virsh(lab, "start", vm))
    refused = cli("attach", "-c", lab.uri, vm, "--live", "--persona", status=2)
    assert "persona cannot change" in refused.stderr
    assert hashes_extended_after_a_reset(lab, vm) == BANKS


def test_a_version_1_element_starts_as_it_did_also_from_a_save(lab, define):
    vm = define(timing(ATTRIBUTES, "urn:swtpm-timing:1"), tpm="2.0")
    succeed(virsh(lab, "start", vm))
    assert hashes_extended_after_a_reset(lab, vm) == BANKS
    cli("attach", "-c", lab.uri, vm, "--live", "--profile", "nuvoton-npct75x")
    succeed(virsh(lab, "managedsave", vm))
    assert "urn:swtpm-timing:1" in succeed(virsh(lab, "managedsave-dumpxml", vm))
    succeed(virsh(lab, "start", vm))
    assert hashes_extended_after_a_reset(lab, vm) == BANKS


def test_attach_leaves_the_persona_of_a_version_1_element_off_until_told(lab, define):
    vm = define(timing(ATTRIBUTES, "urn:swtpm-timing:1"), tpm="2.0")

    def attach(*flags):
        cli("attach", "-c", lab.uri, vm, *flags)
        (element,) = ElementTree.fromstring(succeed(virsh(lab, "dumpxml", vm))).find("metadata")
        assert element.tag == "{urn:swtpm-timing:2}timing"
        return element.get("persona")

    assert attach("--profile", "nuvoton-npct75x") == "no"
    assert attach("--scale", "2") == attach("--profile", CHIP) == "no"
    assert attach("--persona") == "yes"
    assert attach("--profile", "instant") is None


def test_a_vms_first_start_sets_its_tpm_up_as_the_chip_comes(lab, define):
    vm = define(timing('profile="infineon-slb9665" mode="account"'), tpm="2.0")
    state = layout.under(lab.root, layout.TPM_STATES) / vm / "tpm2"
    shutil.rmtree(state)  # `define` made it, to spare the other tests swtpm_setup
    succeed(virsh(lab, "start", vm, "--paused"))
    succeed(virsh(lab, "destroy", vm))
    with swtpm.started("2.0", state=state) as stock:
        tpm = Tpm2(stock.connection)
        assert tpm.handles(0x1000000) == [0x1C00002, 0x1C0000A]
        assert list(tpm.properties(0x20F, 3).values()) == [32, 7200, 86400]
