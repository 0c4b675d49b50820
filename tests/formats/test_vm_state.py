"""What a VM of the first release carries, in its XML and its TPM, still works."""

import hashlib
import re
from xml.etree import ElementTree

import pytest

from fixtures.cli import cli
from fixtures.virsh import run, succeed, timing, virsh
from swtpm_timing._support import paths
from swtpm_timing.errors import InputError
from swtpm_timing.faults import Fault
from swtpm_timing.launch import extension_files
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs import oracle
from swtpm_timing.papers.designs.counters import TreeCounters
from swtpm_timing.papers.designs.post_quantum import Algorithm, Key, PostQuantumTpm, check_quote
from swtpm_timing.virt import hook, layout, metadata

NONCE = bytes(20)


def domain_of(samples, old="", new=""):
    return ElementTree.fromstring((samples / "domain.xml").read_text().replace(old, new))


def test_domain_xml_parses_validates_and_migrates_here(samples):
    domain = domain_of(samples)
    assert metadata.parse(domain) == Settings(
        "infineon-1.2-paper",
        Options(seed=7, scale=0.5, mode="account", variance="worst", persona=False),
        trace=True,
        start="blank",
        faults=(
            Fault("TPM_Sign", stall_ms=20, nth=2),
            Fault("TPM_Seal", answer="retry", probability=0.25),
        ),
        extensions=("oracle",),
    )
    element = ElementTree.tostring(domain.find("metadata/{*}timing"), "unicode")
    schema = paths.DATA / "libvirt/timing.rng"
    succeed(run("xmllint", "--noout", "--relaxng", schema, "-", input=element))
    hook.run("migrate", domain)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sha256:ae", "sha256:00", "the destination has other figures"),
        ("figures:1", "figures:2", "format 2 is newer"),
        ("swtpm-timing:1", "swtpm-timing:3", "upgrade swtpm-timing"),
    ],
)
def test_xml_of_other_figures_or_a_newer_release_is_refused(samples, old, new, message):
    with pytest.raises(InputError, match=message):
        hook.run("migrate", domain_of(samples, old, new))


def test_a_migration_needs_the_same_code_in_the_administrator_s_extensions(
    samples, tmp_path, monkeypatch
):
    monkeypatch.setattr(extension_files, "ADMINISTRATORS", tmp_path)
    (tmp_path / "oracle.py").write_text("# the source's")
    domain = domain_of(samples)
    compiled = metadata.compile_for(domain, metadata.parse(domain))
    note = ElementTree.fromstring(
        metadata.digest_note(compiled, extension_files.digest(["oracle"]))
    )
    domain.find("metadata/{*}running").attrib = note.attrib
    hook.run("migrate", domain)
    (tmp_path / "oracle.py").write_text("# the destination's")
    with pytest.raises(InputError, match="other code for the VM's extensions"):
        hook.run("migrate", domain)


def test_a_tpm_12_keeps_its_counters_and_its_oracle(samples):
    with designs.untimed("1.2", ["hash-tree", "oracle"], samples / "state-1.2") as tpm:
        tree = TreeCounters(tpm.connection, 2)
        assert hashlib.sha256(tree.verifier.modulus).hexdigest().startswith("23deac21832eabe0")
        tree.nodes[3] = (2).to_bytes(20)  # The TPM's root vouches for no other value.
        assert tree.verifier.increment(1, NONCE, tree.increment(1, NONCE)) == 3
        party = oracle.Party(tpm.connection)
        answer = party.query(party.load((samples / "oracle-key.bin").read_bytes()), b"a question")
        assert answer.hex() == "1032a10afcbe5f8f9d0509bda9e4d9747987db0f"


def test_a_tpm_2_keeps_its_hybrid_key(samples):
    publics = (samples / "hybrid-key.bin").read_bytes()
    key = Key(Algorithm.HYBRID, 1, [publics[:32], publics[32:]])
    with designs.untimed("2.0", ["post-quantum"], samples / "state-2.0") as tpm:
        check_quote(
            key, NONCE, {16: bytes(32)}, PostQuantumTpm(tpm.connection).quote(key, NONCE, [16])
        )


@pytest.mark.parametrize("version", ["1.2", "2.0"])
def test_newer_extension_state_is_refused_and_left_alone(samples, tmp_path, version):
    (path,) = (samples / f"state-{version}").iterdir()
    newer = path.read_bytes().replace(b"extension state 1", b"extension state 2")
    path.write_bytes(newer)
    swtpm = ["swtpm", "socket", "--tpmstate", f"dir={path.parent}", "--flags", "not-need-init"]
    swtpm += ["--server", f"type=unixio,path={tmp_path}/s", *["--tpm2"] * (version == "2.0")]
    said = cli("run", "--profile", "instant", "--", *swtpm, status=2)
    assert "extension state is newer than this release" in said.stderr
    assert path.read_bytes() == newer


@pytest.mark.vm
def test_a_live_change_that_an_older_plugin_would_ignore_is_refused(lab, define):
    vm = define(timing('profile="instant"'))
    succeed(virsh(lab, "start", vm, "--paused"))
    table = layout.VmFiles.system(vm, lab.root).settings
    older, status = table.read_text(), table.with_name("status")
    status.write_text(re.sub(r'"revision":\s*\d+', '"revision":0', status.read_text()))
    said = cli("attach", "-c", lab.uri, vm, "--live", "--scale", "2", status=1)
    assert "started under another release" in said.stderr
    assert table.read_text() == older
    assert "scale" not in succeed(virsh(lab, "dumpxml", vm))
