import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fixtures.cli import swtpm_timing
from fixtures.lab import restart_libvirtd
from fixtures.virsh import defined, eventually, run, succeed, timing, virsh
from swtpm_timing.errors import Error, InputError
from swtpm_timing.virt import layout, status
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.lab import Lab, mounts, temporary_lab


@pytest.fixture
def folder():
    """Short enough for a socket, wherever pytest keeps its own, and awkward in a URI."""
    with tempfile.TemporaryDirectory(prefix="a &b", dir="/tmp") as name:
        yield Path(name)


def processes_of(lab):
    """Return the /proc entries, as the host sees them, of everything in a running lab."""
    namespace = (lab.root / "proc/1/ns/pid").readlink()
    links = Path("/proc").glob("[0-9]*/ns/pid")
    return [link.parents[1] for link in links if os.path.realpath(link).endswith(str(namespace))]


def host_files():
    folders = (*mounts.PRIVATE_FOLDERS, *mounts.PRIVATE_FILES)
    return run("find", *folders, "-maxdepth", "1", "-printf", "%p %u %m\n").stdout


@pytest.mark.vm
def test_a_second_lab_keeps_to_itself_and_leaves_nothing(lab):
    before = host_files()
    with temporary_lab() as second, defined(second, timing('profile="infineon-1.2"')) as vm:
        assert vm not in succeed(virsh(lab, "list", "--all", "--uuid"))
        # Without state, libvirt has swtpm_setup make the TPM and its certificates.
        shutil.rmtree(second.root / "var/lib/libvirt/swtpm" / vm)
        succeed(virsh(second, "start", vm, "--paused"))
        assert (layout.under(second.root, layout.CERTIFICATE_AUTHORITY) / "signkey.pem").exists()

        restart_libvirtd(second)
        with connect(second.uri) as connection:
            counters = status.of(connection.lookupByUUIDString(vm)).counters
        assert (counters.profile, counters.commands) == ("infineon-1.2", 0)

        processes = processes_of(second)
        assert len(processes) >= 5
        Lab(second.directory).down()
        assert not any(process.exists() for process in processes)
    assert not second.directory.exists()
    assert host_files() == before
    assert lab.running


@pytest.mark.vm
def test_a_temporary_lab_dies_with_its_owner():
    script = (
        "from swtpm_timing.virt.lab import temporary_lab\n"
        "with temporary_lab() as lab: print(lab.directory, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        lab = Lab(Path(owner.stdout.readline().strip()))
        assert lab.running
        owner.kill()
    eventually(lambda: not lab.running)
    shutil.rmtree(lab.directory)


@pytest.mark.vm
def test_up_uri_down(folder):
    def command(name):
        return run(*swtpm_timing("lab", name, "--directory", folder))

    assert "no lab runs" in command("uri").stderr
    try:
        with ThreadPoolExecutor() as both:
            uri, again = map(succeed, both.map(command, ["up", "up"]))
        assert uri == again == succeed(command("uri"))
        succeed(run("virsh", "-c", uri.strip(), "list"))
    finally:
        succeed(command("down"))
    succeed(command("down"))
    assert command("uri").returncode == 1


@pytest.mark.vm
def test_an_interrupted_start_leaves_nothing_running(folder, monkeypatch):
    def interrupt(_lab):
        raise KeyboardInterrupt

    monkeypatch.setattr(Lab, "_wait_for_libvirtd", interrupt)
    lab = Lab(folder)
    with pytest.raises(KeyboardInterrupt):
        lab.up()
    assert lab.log.exists()
    assert not lab.running


@pytest.mark.vm
def test_unsuitable_folders_are_refused(folder):
    with pytest.raises(InputError, match="too long"):
        Lab(folder / ("x" * 80)).up()
    (folder / "thesis.tex").touch()
    with pytest.raises(InputError, match="holds other files"):
        Lab(folder).up()


def test_an_ordinary_user_is_told_to_use_sudo(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Error, match=r"needs root.*sudo"):
        Lab(tmp_path).up()
