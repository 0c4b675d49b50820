"""`libvirt install` and session mode. The host is a lab, seen from inside."""

import os
import shutil
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import msgspec
import pytest

from fixtures.cli import swtpm_timing
from fixtures.lab import restart_libvirtd
from fixtures.virsh import defined, eventually, run, succeed, timing, virsh
from swtpm_timing._support import paths, system
from swtpm_timing._support.system import SYSTEM_PATH
from swtpm_timing.virt import layout, metadata
from swtpm_timing.virt.host import installation
from swtpm_timing.virt.lab import temporary_lab

pytestmark = pytest.mark.vm

# Stands in for systemd: process 1 of a lab restarts its libvirtd on SIGHUP.
SYSTEMCTL = """#!/bin/sh
case $* in
"is-active --quiet libvirtd.service") ;;
"restart libvirtd.service")
    old=$(cat /run/libvirt/libvirtd.pid)
    kill -HUP 1
    while [ -e "/proc/$old" ] || ! virsh -c qemu:///system uri; do sleep 0.1; done ;;
*) exit 3 ;;
esac
"""

PRELUDE = """
import libvirt, os, signal
from pathlib import Path
from swtpm_timing.__main__ import main
from swtpm_timing._support import paths
from swtpm_timing.virt import layout
"""


@pytest.fixture
def host():
    """A lab without its installation, whose libvirtd has already found the stock swtpm."""
    with temporary_lab() as lab:
        mounts = (layout.WRAPPER, layout.LIBRARY.parent, layout.RUN, layout.TRACES)
        succeed(run(*lab.inside("umount", *mounts)))
        succeed(run(*lab.inside("rm", "-d", *mounts)))
        installation.apply(lab.root, installation.removed(lab.root))
        # An installation changes the time of this file for a moment, and other labs would notice.
        copy = shutil.copy(system.swtpm(), lab.root / "run/libvirt")
        succeed(run(*lab.inside("mount", "--bind", copy, system.swtpm())))
        restart_libvirtd(lab)
        starts_untimed(lab)
        yield lab


def starts_untimed(host):
    with defined(host) as bystander:
        succeed(virsh(host, "start", bystander, "--paused"))


def listing(host):
    places = ("/etc/libvirt/hooks", "/usr/local/bin", "/usr/local/lib", "/run", "/var/log")
    more = ("/var/lib/swtpm-localca", "/var/lib/libvirt/swtpm", "/var/log/libvirt/qemu")
    names = run(*host.inside("find", *places, *more, "-maxdepth", "1")).stdout.split()
    return sorted(names), run(*host.inside("stat", "--format=%y", system.swtpm())).stdout


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "systemctl").write_text(SYSTEMCTL)
    (tmp_path / "systemctl").chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


@pytest.fixture
def libvirt(host, environment):
    """Runs `swtpm-timing libvirt ...` on the host, after some Python that meddles with it."""

    def command(*arguments, meddling=""):
        program = f"{PRELUDE}\n{meddling}\nmain()"
        line = host.inside(sys.executable, "-c", program, "libvirt", *arguments)
        return run(*line, env=environment, umask=0o077)

    return command


def refusal(done):
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def test_install_beside_a_running_vm_and_uninstall(host, libvirt):
    before, daemon = listing(host), (host.root / "run/libvirt/libvirtd.pid").read_text()
    with defined(host) as bystander:
        succeed(virsh(host, "start", bystander, "--paused"))
        assert "Installed" in succeed(libvirt("install"))
        assert succeed(virsh(host, "domstate", bystander)).strip() == "paused"
    assert (host.root / "run/libvirt/libvirtd.pid").read_text() == daemon
    assert "Already installed" in succeed(libvirt("install"))

    with defined(host, timing('profile="infineon-1.2"'), name="timed") as vm:
        succeed(virsh(host, "start", vm, "--paused"))
        shown = succeed(run(*host.inside(*swtpm_timing("status", "-c", "qemu:///system", vm))))
        assert shown.count("infineon-1.2") == 2
        assert "without it: timed" in refusal(libvirt("uninstall"))

    assert "Uninstalled" in succeed(libvirt("uninstall"))
    starts_untimed(host)
    assert listing(host) == before


def test_with_a_read_only_swtpm_libvirtd_is_restarted_if_no_vm_runs(host, libvirt):
    succeed(run(*host.inside("mount", "-o", "remount,bind,ro", system.swtpm())))
    succeed(run(*host.inside("mkdir", "-p", "/run/systemd/system")))
    before = listing(host)
    with defined(host) as bystander:
        succeed(virsh(host, "start", bystander, "--paused"))
        assert "run this again when no VM runs" in refusal(libvirt("install"))
    assert listing(host) == before
    assert "Installed" in succeed(libvirt("install"))


BROKEN_WRAPPER = """
paths.WRAPPER = Path("/run/libvirt/broken")
paths.WRAPPER.write_text("#!/bin/sh\\n# Installed by swtpm-timing\\nexit 1\\n")
"""
KILLED_WHILE_A_TEST_VM_RUNS = """
from swtpm_timing.virt import status
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
status.of = lambda domain: os.kill(os.getpid(), signal.{})
"""
FULL_DISK = """
from swtpm_timing._support import outfile
real, pid = outfile.write, os.getpid()
def write(path, *rest):
    if path == layout.DRAFTS[layout.HOOK] and os.getpid() == pid:
        raise OSError(28, "No space left on device")
    real(path, *rest)
outfile.write = write
"""


def test_an_install_that_fails_or_is_killed_leaves_nothing(host, libvirt):
    before = listing(host)
    for meddling, cause in [
        (BROKEN_WRAPPER, "test VM did not start"),
        (FULL_DISK, "No space left on device"),
        ("libvirt.virConnect.getLibVersion = lambda self: 8_000_000", "this is libvirt 8.0"),
        (KILLED_WHILE_A_TEST_VM_RUNS.format("SIGINT"), ""),
        (KILLED_WHILE_A_TEST_VM_RUNS.format("SIGKILL"), ""),
    ]:
        done = libvirt("install", meddling=meddling)
        assert done.returncode, meddling
        assert cause in done.stderr
        assert "Traceback" not in done.stderr
        assert listing(host) == before, meddling
        starts_untimed(host)


def test_a_refresh_that_fails_puts_the_older_release_back(host, libvirt):
    succeed(libvirt("install"))
    before = listing(host)
    assert "The host is as it was" in refusal(libvirt("refresh", meddling=BROKEN_WRAPPER))
    assert listing(host) == before
    assert "Already up to date" in succeed(libvirt("refresh"))
    with defined(host, timing('profile="instant"')) as vm:
        succeed(virsh(host, "start", vm, "--paused"))


def test_an_install_from_a_users_environment_runs_nothing_of_the_users(host, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    package = shutil.copytree(paths.PACKAGE, packages / "swtpm_timing")
    succeed(run("chown", "-hR", "nobody", tmp_path / "venv"))

    def inside(code, *arguments):
        program = (tmp_path / "venv/bin/python", "-c", f"{PRELUDE}\n{code}", *arguments)
        return run(*host.inside(*program), umask=0o077)

    before = listing(host)
    assert "as it was" in refusal(inside(f"{BROKEN_WRAPPER}\nmain()", "libvirt", "install"))
    assert listing(host) == before

    succeed(inside("from swtpm_timing.virt.host.installation import *; place(Path('/'))"))
    doctor = ("main()", "doctor", "-c", "qemu:///system")
    assert "other users can write to" in " ".join(inside(*doctor).stdout.split())
    assert "Installed" in succeed(inside("main()", "libvirt", "install"))
    assert "Already up to date" in succeed(inside("main()", "libvirt", "refresh"))
    succeed(inside(*doctor))

    (package / "extension/runner.py").write_text("raise SystemExit('changed by the user')")
    assert "a copy of another release" in " ".join(inside(*doctor).stdout.split())
    (tmp_path / "venv").rename(tmp_path / "away")
    element = timing('profile="infineon-slb9670"')
    element.append(element.makeelement("extension", {"name": "post-quantum"}))
    with defined(host, element, "2.0") as vm:
        succeed(virsh(host, "start", vm, "--paused"))
        eventually(lambda: metadata.NOTE_NAMESPACE in succeed(virsh(host, "dumpxml", vm)))
    (tmp_path / "away").rename(tmp_path / "venv")
    succeed(inside("main()", "libvirt", "uninstall"))
    assert listing(host) == before


SELINUX_TOOL = """#!/bin/sh
echo "${0##*/} $*" >>"${0%/*}/calls"
[ "$1" != --list-modules ] || echo swtpm_timing
"""


def test_install_labels_where_selinux_is_present(host, environment, tmp_path):
    """This kernel has no SELinux, so its switch and its tools are stand-ins."""
    for tool in ("semodule", "restorecon"):
        (tmp_path / tool).write_text(SELINUX_TOOL)
        (tmp_path / tool).chmod(0o755)
    script = (
        "mount -t tmpfs tmpfs /sys/fs; mkdir /sys/fs/selinux; touch /sys/fs/selinux/enforce;"
        '"$@" install; "$@" uninstall'
    )
    command = ("unshare", "--mount", "sh", "-ec", script, "sh", *swtpm_timing("libvirt"))
    succeed(run(*host.inside("mkdir", "-p", "/run/systemd/system")))
    succeed(run(*host.inside(*command), env=environment))
    calls = (tmp_path / "calls").read_text().splitlines()
    load, relabel, *drafts, unload, _ = calls
    assert load == f"semodule --install {layout.SELINUX_MODULE}"
    assert {"restorecon", str(layout.LIBRARY.parent)} <= set(relabel.split())
    assert {call.split()[-1] for call in drafts} == set(map(str, layout.DRAFTS.values()))
    assert unload == "semodule --remove swtpm_timing"


def wheel_of_the_installed_package(folder, wrapper=None):
    folder.mkdir(exist_ok=True)
    package = distribution("swtpm-timing")
    wheel = folder / f"swtpm_timing-{package.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for file in package.files:
            if wrapper and file.name == paths.WRAPPER.name:
                archive.writestr(str(file), wrapper)
            elif file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json":
                archive.write(file.locate(), file)
    return wheel


def test_the_role_sets_up_a_host_once_and_clears_it(host, environment, tmp_path):
    # This link is the lab's way to the real /etc.
    succeed(run(*host.inside("rm", "/etc/swtpm-timing")))
    succeed(run(*host.inside("mkdir", "-p", "/run/systemd/system")))
    # The role's environment borrows this one's pip and libraries, and apt is left out.
    folder = tmp_path / "opt"
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "venv/bin/pip").write_text('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
    (folder / "venv/bin/pip").chmod(0o755)
    (tmp_path / "own.toml").write_text('format = 1\nextends = "instant"\n')
    variables = {
        "ansible_connection": "local",
        "ansible_python_interpreter": sys.executable,
        "ansible_remote_tmp": str(tmp_path / "remote"),
        "swtpm_timing_host_archive": str(wheel_of_the_installed_package(tmp_path)),
        "swtpm_timing_host_folder": str(folder),
        "swtpm_timing_host_packages": [],
        "swtpm_timing_host_pip_arguments": "--no-deps --no-index --no-compile --ignore-installed",
        "swtpm_timing_host_profiles": [str(tmp_path / "own.toml")],
    }

    def play(more):
        code = "from swtpm_timing.guests.playbooks import *; print(play([FOLDER / 'host.yml'], {}))"
        return run(
            *host.inside(sys.executable, "-c", code.format(variables | more)), env=environment
        )

    def changes(state):
        return int(succeed(play({"swtpm_timing_host_state": state})))

    def fails_with_a_broken_package():
        broken = wheel_of_the_installed_package(tmp_path / "broken", wrapper=b"not a program")
        done = play({"swtpm_timing_host_archive": str(broken)})
        assert "test VM did not start" in done.stderr

    before = listing(host)
    assert changes("present")
    installed = listing(host), sorted(folder.iterdir())
    fails_with_a_broken_package()
    assert (listing(host), sorted(folder.iterdir())) == installed
    assert changes("present") == 0
    assert str(folder) in layout.under(host.root, layout.HOOK).read_text()
    with defined(host, timing('profile="own"')) as vm:
        succeed(virsh(host, "start", vm, "--paused"))
    assert changes("absent")
    assert (listing(host), folder.exists()) == (before, False)


SESSION_VM = """\
<domain type="qemu">
  <name>own</name><memory unit="MiB">16</memory><os><type>hvm</type></os>
  <metadata><t:timing xmlns:t="urn:swtpm-timing:1" profile="instant" trace="yes"/></metadata>
  <devices><tpm><backend type="emulator" version="2.0"/></tpm></devices>
</domain>"""


def test_session_mode(host):
    # The checkout may be closed to other users, so the hook gets a copy of the package.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        home = Path(folder)
        venv.create(home / "venv", symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": home / "venv"})
        for package in (paths.PACKAGE, Path(msgspec.__file__).parent):
            shutil.copytree(package, Path(packages) / package.name)
        for module in Path(sysconfig.get_path("platlib")).glob("libvirt*.[ps][yo]"):
            shutil.copy(module, packages)
        (home / "vm.xml").write_text(SESSION_VM)
        succeed(run("chown", "-hR", "nobody", home))
        place = "from swtpm_timing.virt.host.installation import *; place(Path('/'))"
        succeed(run(*host.inside(home / "venv/bin/python", "-c", place)))

        def as_user(*command):
            user = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
            environment = {
                "HOME": folder,
                "PATH": f"{layout.WRAPPER.parent}:{SYSTEM_PATH}",
                "LIBVIRT_DEFAULT_URI": "qemu:///session",
            }
            return succeed(run(*host.inside(*user, *command), env=environment))

        as_user("virsh", "define", home / "vm.xml")
        as_user("virsh", "start", "--paused", "own")
        eventually(lambda: metadata.NOTE_NAMESPACE in as_user("virsh", "dumpxml", "own"))
        as_user("virsh", "managedsave", "own")
        as_user("virsh", "start", "--paused", "own")
        (status,) = (home / layout.SESSION_RUN).glob("*/status")
        assert '"instant"' in status.read_text()
        as_user("virsh", "destroy", "own")
        assert not status.exists()
        assert len(list((home / layout.SESSION_TRACES).glob("*.jsonl"))) == 1
