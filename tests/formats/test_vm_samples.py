"""The VMs of release 0.1.0, and version 2 of the element, keep their meaning."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fixtures.virsh import run, succeed
from swtpm_timing._support import paths
from swtpm_timing.launch import compiler
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs.post_quantum import Algorithm, Key, PostQuantumTpm, check_quote
from swtpm_timing.virt import layout, metadata, status
from swtpm_timing.virt.host import installation

FORMATS = Path(__file__).parent
VM = FORMATS / "0.1.0/vm"


@pytest.mark.parametrize(
    ("sample", "has_persona"),
    [
        ("0.1.0/vm/domain.xml", True),
        ("0.1.0/vm/domain-without-persona.xml", False),
        ("2/domain.xml", True),
        ("2/domain-without-persona.xml", False),
    ],
)
def test_an_element_keeps_its_settings(sample, has_persona):
    domain = ElementTree.parse(FORMATS / sample).getroot()
    settings = metadata.parse(domain)
    assert (settings.profile, settings.extensions) == ("infineon-slb9670", ("post-quantum",))
    assert (settings.options.seed, settings.options.bus_ms, settings.options.trace_mib) == (7, 2, 5)
    assert list(map(str, settings.faults)) == ["TPM2_Sign,stall_ms=20,nth=2"]
    header = compiler.header_of(metadata.compile_for(domain, settings))
    assert ("persona" in header) == has_persona
    element = ElementTree.tostring(domain.find("metadata/{*}timing"), "unicode")
    schema = paths.DATA / "libvirt/timing.rng"
    succeed(run("xmllint", "--noout", "--relaxng", schema, "-", input=element))


def test_the_counters_of_a_running_plugin_are_read():
    found = status.read_counters(VM / "status.json")
    assert (found.options["seed"], found.bus_ms, found.revision) == (7, 2, 1)
    assert found.persona.startswith("sha256:")
    assert found.commands and found.runner_pid


def test_an_installation_is_removed_whole(tmp_path):
    for name in json.loads((VM / "installation.json").read_text())["created"]:
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(VM / "installation.json", layout.under(tmp_path, layout.LIBRARY.parent))
    installation.apply(tmp_path, installation.removed(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_an_extension_keeps_its_key():
    publics = (VM / "hybrid-key.bin").read_bytes()
    key, nonce = Key(Algorithm.HYBRID, 1, [publics[:32], publics[32:]]), bytes(20)
    with designs.untimed("2.0", ["post-quantum"], VM / "state") as tpm:
        quote = PostQuantumTpm(tpm.connection).quote(key, nonce, [16])
    check_quote(key, nonce, {16: bytes(32)}, quote)
