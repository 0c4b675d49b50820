"""The hook uses a cached entry only while it is right, and only from a folder of its own."""

import os
from xml.etree import ElementTree

import pytest

from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.profiles import store
from swtpm_timing.virt import hook_cache

DOMAIN = """<domain type="qemu">
  <metadata><t:timing xmlns:t="urn:swtpm-timing:2" profile="mine" seed="{seed}"/></metadata>
  <devices><tpm><backend type="emulator" version="2.0"/></tpm></devices>
</domain>"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the header that a VM would get, and whether its profile was read for that."""
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/mine.toml").write_text('format = 1\nextends = "intel-ptt"')
    monkeypatch.setattr(store, "ADMINISTRATORS", tmp_path / "etc")
    monkeypatch.setattr(hook_cache, "_SETTLED_NS", 0)
    reads, find = [], profiles.find
    monkeypatch.setattr(profiles, "find", lambda name: reads.append(name) or find(name))

    def header(seed=1):
        reads.clear()
        domain = ElementTree.fromstring(DOMAIN.format(seed=seed))
        texts, _ = hook_cache.compiled(domain, tmp_path / "run")
        return compiler.header_of(texts["settings"]), bool(reads)

    return header


def test_another_element_or_an_edited_profile_is_compiled_again(start, tmp_path):
    first, _ = start()
    assert start() == (first, False)
    assert start(seed=2)[0]["options"]["seed"] == 2
    (tmp_path / "etc/mine.toml").write_text('format = 1\nextends = "amd-ftpm"')
    assert start()[0]["digest"] != first["digest"]


def test_a_damaged_entry_or_an_open_folder_is_ignored(start, tmp_path):
    first, _ = start()
    (entry,) = (tmp_path / "run/.compiled").iterdir()
    os.truncate(entry, 100)
    assert start() == (first, True)
    entry.parent.chmod(0o777)
    assert start() == (first, True)
