"""The installed files, in a tree of the test's own."""

import shutil
import sys
from pathlib import Path

import pytest

from fixtures.cli import swtpm_timing
from fixtures.virsh import run, succeed
from swtpm_timing import profiles
from swtpm_timing._support import paths
from swtpm_timing._support.system import SYSTEM_PATH, system_tool
from swtpm_timing.errors import Error
from swtpm_timing.tpm.swtpm import started
from swtpm_timing.virt import layout
from swtpm_timing.virt.host import apparmor, environment, installation

LIBVIRTD_PROFILE = """\
#include <tunables/global>
profile libvirtd /usr/sbin/libvirtd {
  /** rwmkl,
  /usr/bin/* PUx,
  /etc/libvirt/hooks/** rmix,
  #include <local/usr.sbin.libvirtd>
}
profile libvirt-vm {
  #include <abstractions/libvirt-qemu>
}
"""


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.fixture
def confined(tmp_path):
    """A tree with the outline of libvirt's AppArmor rules, and one rule of the administrator's."""
    rules = layout.under(tmp_path, apparmor.FOLDER)
    shutil.copytree(Path("/etc/apparmor.d/tunables"), rules / "tunables")
    shutil.copytree(Path("/etc/apparmor.d/abi"), rules / "abi")
    shutil.copytree(Path("/etc/apparmor.d/abstractions"), rules / "abstractions")
    shutil.copy(Path(__file__).parents[1] / "confined/usr.bin.swtpm", rules)
    (rules / "local").mkdir()
    (rules / "usr.sbin.libvirtd").write_text(LIBVIRTD_PROFILE)
    (rules / "usr.sbin.virtqemud").write_text(LIBVIRTD_PROFILE.replace("libvirtd", "virtqemud"))
    (rules / "local/usr.sbin.libvirtd").write_text("/opt/own PUx, # no line end")
    (rules / "abstractions/libvirt-qemu").write_text(
        "/{usr/,}bin/swtpm rmpix,\n#include <local/abstractions/libvirt-qemu>\n"
    )
    return tmp_path


def test_placing_twice_and_removing_restores_the_tree(confined):
    before = contents(confined)
    installation.place(confined)
    placed = contents(confined)
    installation.place(confined)
    assert contents(confined) == placed
    assert installation.apply(confined, installation.removed(confined))
    assert contents(confined) == before
    assert not installation.apply(confined, installation.removed(confined))


@pytest.mark.parametrize("daemon", ["libvirtd", "virtqemud"])
def test_apparmor_accepts_the_rules(confined, daemon):
    installation.place(confined)
    rules = layout.under(confined, apparmor.FOLDER)
    parser = system_tool("apparmor_parser")
    check = [parser, "--skip-kernel-load", "--skip-cache", "--base", rules]
    succeed(run(*check, rules / f"usr.sbin.{daemon}"))
    expanded = succeed(run(*check, "--preprocess", rules / f"usr.sbin.{daemon}"))
    assert f'"{layout.WRAPPER}" PUx,' in expanded
    assert f'"{layout.LIBRARY}" mr,' in expanded


@pytest.mark.parametrize("profile", ["usr.bin.swtpm", "swtpm-timing"])
def test_apparmor_accepts_the_rules_for_swtpm_and_our_own_profiles(confined, profile):
    installation.place(confined)
    rules = layout.under(confined, apparmor.FOLDER)
    check = [system_tool("apparmor_parser"), "--skip-kernel-load", "--skip-cache", "--base", rules]
    succeed(run(*check, rules / profile))
    assert "swtpm-timing-extensions" in succeed(run(*check, "--preprocess", rules / profile))


def test_the_rules_move_to_where_a_newer_libvirt_reads_them(confined):
    rules = layout.under(confined, apparmor.FOLDER)
    installation.place(confined)
    (rules / "abstractions/libvirt-qemu").write_text(
        "include if exists <abstractions/libvirt-qemu.d>\n"
    )
    drop_in = apparmor.FOLDER / "abstractions/libvirt-qemu.d/swtpm-timing"
    assert apparmor.files_without_rules(confined) == [drop_in]
    installation.place(confined)
    assert str(layout.WRAPPER) in layout.under(confined, drop_in).read_text()
    assert not (rules / "local/abstractions").exists()
    installation.apply(confined, installation.removed(confined))
    assert not layout.under(confined, drop_in.parent).exists()


def test_someone_elses_swtpm_is_neither_replaced_nor_removed(tmp_path):
    theirs = layout.under(tmp_path, layout.WRAPPER)
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(b"\x7fELF")
    before = contents(tmp_path)
    with pytest.raises(Error, match="is not swtpm-timing's"):
        installation.place(tmp_path)
    installation.apply(tmp_path, installation.removed(tmp_path))
    assert contents(tmp_path) == before


def test_the_wrapper_is_otherwise_the_stock_swtpm(tmp_path):
    installation.place(tmp_path)
    stock = shutil.which("swtpm", path=SYSTEM_PATH)
    for arguments in (["socket", "--print-capabilities"], ["a b", ""]):
        ours, theirs = (
            run(one, *arguments) for one in (layout.under(tmp_path, layout.WRAPPER), stock)
        )
        assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)


def test_timed_swtpms_outside_libvirt_work_with_the_wrapper_on_the_path(tmp_path, monkeypatch):
    installation.place(tmp_path)
    monkeypatch.setenv("PATH", str(layout.under(tmp_path, layout.WRAPPER.parent)), prepend=":")
    command = swtpm_timing("run", "--profile", "instant", "--", "swtpm", "socket", "--help")
    assert "--tpmstate" in succeed(run(*command))
    with started("2.0", profiles.find("instant")) as swtpm:
        assert paths.PRELOAD_LIBRARY.name in Path(f"/proc/{swtpm.process.pid}/maps").read_text()


def test_the_hook_never_fails_a_running_vm(tmp_path):
    installation.place(tmp_path)
    xml = '<domain><metadata><t:nonsense xmlns:t="urn:swtpm-timing:9"/></metadata></domain>'
    hook = layout.under(tmp_path, layout.HOOK)
    assert run(hook, "vm", "prepare", input=xml).returncode == 2
    for operation in ("reconnect", "started", "stopped", "release", "restore"):
        assert succeed(run(hook, "vm", operation, input=xml)) == ""


@pytest.mark.parametrize("has_swtpm_policy", [False, True])
def test_the_selinux_module_compiles(tmp_path, has_swtpm_policy):
    installation.place(tmp_path)
    theirs = "(type swtpm_t) (type swtpm_exec_t) (roletype object_r swtpm_exec_t)"
    (tmp_path / "swtpm.cil").write_text(theirs if has_swtpm_policy else "(type other_t)")
    base = Path(__file__).with_name("selinux-base.cil")
    module = layout.under(tmp_path, layout.SELINUX_MODULE)
    succeed(run("secilc", base, "swtpm.cil", module, cwd=tmp_path))
    labels = (tmp_path / "file_contexts").read_text()
    assert f"{layout.RUN}(/.*)?\tsystem_u:object_r:swtpm_timing_data_t:s0" in labels
    assert (f"{layout.WRAPPER}\t--\tsystem_u:object_r:swtpm_exec_t" in labels) == has_swtpm_policy


def test_a_hook_that_is_kept_without_its_python_refuses_only_timed_vms(tmp_path):
    installation.place(tmp_path, python=tmp_path / "gone/python")
    assert installation.apply(tmp_path, installation.removed(tmp_path, keep_hook=True))
    hook = layout.under(tmp_path, layout.HOOK)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [hook]
    timed = '<domain><metadata><t:timing xmlns:t="urn:swtpm-timing:1"/></metadata></domain>'
    for operation in ("prepare", "start", "migrate"):
        succeed(run(hook, "vm", operation, input="<domain/>"))
        refused = run(hook, "vm", operation, input=timed)
        assert refused.returncode
        assert "the package is broken or gone" in refused.stderr
    succeed(run(hook, "vm", "release", input=timed))


def test_the_rules_name_the_copy_that_the_hook_runs(confined):
    before = contents(confined)
    installation.place(confined, environment.COPIED_PYTHON)
    assert environment.python_of(layout.under(confined, layout.HOOK)) == environment.COPIED_PYTHON
    for rules in (apparmor.OUR_PROFILES, layout.SELINUX_MODULE):
        text = layout.under(confined, rules).read_text()
        assert str(layout.ENVIRONMENT) in text
        assert sys.prefix not in text
    installation.apply(confined, installation.removed(confined))
    assert contents(confined) == before
