"""Extensions under libvirt, and the three designs through a guest's /dev/tpm0."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fixtures.cli import cli, swtpm_timing
from fixtures.virsh import eventually, run, succeed, timing, virsh
from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.guests import device, machines
from swtpm_timing.guests.guest import Guest
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.papers.designs.counters import TreeCounters
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.tpm.wire import TpmError
from swtpm_timing.virt import layout, metadata, status

ACCOUNT = Options(mode="account")


def with_child(child):
    element = timing('profile="instant"')
    element.append(ElementTree.fromstring(child))
    return element


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("<extension/>", "name="),
        ('<extension name="oracle" file="x"/>', "name="),
        ('<extension name="/tmp/mine.py"/>', "not the name of an extension"),
        ('<extension name="mine.py"/>', "not the name of an extension"),
        ('<extension name="orakle"/>', "did you mean oracle"),
    ],
)
def test_the_xml_takes_only_known_names(child, message):
    domain = ElementTree.fromstring(
        "<domain><metadata/><devices><tpm><backend type='emulator'/></tpm></devices></domain>"
    )
    domain[0].append(with_child(child))
    with pytest.raises(InputError, match=message):
        metadata.texts_for(domain, metadata.parse(domain), profiles.find("instant"))


def test_stock_swtpm_cannot_run_a_scenario_that_needs_an_extension():
    with pytest.raises(InputError, match="the profile instant"):
        runner.plan(definition.find("wallet"))


@pytest.mark.vm
def test_a_vm_does_not_start_without_its_extension(lab, define):
    vm = define(with_child('<extension name="post-quantum"/>'))
    assert "is for TPM 2.0" in virsh(lab, "start", vm).stderr
    succeed(run(*swtpm_timing("attach", "-c", lab.uri, vm, "--extension", "oracle")))
    assert 'extension name="oracle"' in succeed(virsh(lab, "dumpxml", vm))
    succeed(run(*swtpm_timing("detach", "-c", lab.uri, vm)))  # It never ran, so it has no state.


def with_stored_keys(lab, define, version, extension):
    """Return a VM whose TPM holds an extension's state, and the file of that state."""
    vm = define(with_child(f'<extension name="{extension}"/>'), version)
    (sample,) = (Path(__file__).parents[1] / f"formats/1/state-{version}").iterdir()
    (folder,) = (layout.under(lab.root, layout.TPM_STATES) / vm).iterdir()
    state = Path(shutil.copy(sample, folder))
    shutil.chown(state, layout.swtpm_account(lab.root).pw_uid)
    state.chmod(0o600)
    return vm, state


def start_once(lab, vm):
    succeed(virsh(lab, "start", vm))
    eventually(lambda: status.read_counters(layout.VmFiles.system(vm, lab.root).status).commands)
    succeed(virsh(lab, "destroy", vm))


@pytest.mark.vm
@pytest.mark.parametrize(("version", "extension"), [("1.2", "oracle"), ("2.0", "post-quantum")])
def test_attach_and_detach_lose_no_keys(lab, define, version, extension):
    vm, state = with_stored_keys(lab, define, version, extension)
    assert extension in cli("attach", "-c", lab.uri, vm, "--profile", "instant").stdout
    assert "--extension erase" in cli("detach", "-c", lab.uri, vm, status=1).stderr
    assert f'extension name="{extension}"' in succeed(virsh(lab, "dumpxml", vm))
    cli("attach", "-c", lab.uri, vm, "--extension", "erase")
    cli("detach", "-c", lab.uri, vm, status=1)
    start_once(lab, vm)
    assert b"extension state" not in state.read_bytes()
    cli("detach", "-c", lab.uri, vm)
    succeed(virsh(lab, "start", vm, "--paused"))


@pytest.mark.vm
def test_keys_survive_the_swtpm_setup_that_activates_pcr_banks(lab, define):
    vm, state = with_stored_keys(lab, define, "2.0", "post-quantum")
    xml = ElementTree.fromstring(succeed(virsh(lab, "dumpxml", vm)))
    banks = "<active_pcr_banks><sha256/></active_pcr_banks>"
    xml.find("devices/tpm/backend").append(ElementTree.fromstring(banks))
    succeed(virsh(lab, "define", "/dev/stdin", input=ElementTree.tostring(xml, "unicode")))
    start_once(lab, vm)
    assert b"post-quantum" in state.read_bytes()


@pytest.mark.vm
def test_state_survives_virsh_save(lab, saved_guest, tmp_path):
    element = metadata.element(Settings("instant", trace=True, extensions=("hash-tree",)))
    with machines.restored(lab, saved_guest, element) as guest:
        with device.opened(guest) as connection:
            tree = TreeCounters(connection, 2)
            stale = list(tree.nodes)
            tree.increment(0, bytes(20))
        guest.ssh.close()
        succeed(virsh(lab, "save", guest.hardware.name, tmp_path / "saved"))
        succeed(virsh(lab, "restore", tmp_path / "saved"))
        resumed = Guest(lab, guest.hardware, tmp_path)
        try:
            resumed.ssh.connect(guest.timeout_s)
            with device.opened(resumed) as tree.tpm.connection:
                assert tree.verifier.read(0, bytes(20), tree.read(0, bytes(20))).value == 1
                tree.nodes = stale
                with pytest.raises(TpmError):
                    tree.read(0, bytes(20))
        finally:
            resumed.ssh.close()


@pytest.fixture
def run_design(lab, run_scenario, monkeypatch):
    """Runs a scenario in sealed-storage's guest, which is prepared alike, so that none boots."""
    prepare = runner.prepare
    shared = definition.find("sealed-storage")
    monkeypatch.setattr(runner, "prepare", lambda lab, _, *more: prepare(lab, shared, *more))
    return run_scenario


def counts(phase):
    return {row.command: row.count for row in phase.tpm.commands}


@pytest.mark.vm
def test_the_oracle(run_design):
    result = run_design("oracle", "infineon-1.2-paper", options=ACCOUNT)
    assert counts(result.phase("query")) == {"TPM_HMAC": 1}
    assert result.phase("destination").tpm.charged_ms == pytest.approx(812, abs=5)


@pytest.mark.vm
def test_the_wallets(run_design):
    result = run_design("wallet", "atmel-1.2", None, {"counters": 2, "purchases": 3}, ACCOUNT)
    assert counts(result.phase("log-purchases"))["TPM_ReleaseTransportSigned"] == 6
    assert counts(result.phase("tree-purchases")) == {"TPM_ExecuteHashTree": 6}


@pytest.mark.vm
def test_post_quantum_attestation(run_design):
    result = run_design("post-quantum", "mldsa-fast", options=ACCOUNT)
    assert counts(result.phase("attest"))["TPM2_PQ_Quote"] == 3
    assert result.metrics == {"signature_bytes": 2484}


@pytest.mark.vm
def test_the_oracle_on_a_stock_tpm_2(run_design):
    result = run_design("oracle", "instant", "2.0")
    assert counts(result.phase("source"))["TPM2_Duplicate"] == 1
    assert counts(result.phase("destination")) == {"TPM2_Import": 1, "TPM2_Load": 1}
