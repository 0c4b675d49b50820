"""`libvirt install` and session mode. The host is a lab, seen from inside."""

import os
import shutil
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

from fixtures.virsh import defined, run, succeed, swtpm_timing, timing, virsh
from swtpm_timing import paths
from swtpm_timing.virt import installation, layout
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


@pytest.fixture(scope="module")
def host():
    """A lab without its installation, whose libvirtd has already found the stock swtpm."""
    with temporary_lab() as lab:
        mounts = (layout.WRAPPER, layout.LIBRARY.parent, layout.RUN, layout.TRACES)
        succeed(run(*lab.inside("umount", *mounts)))
        succeed(run(*lab.inside("rm", "-d", *mounts)))
        installation.remove(lab.root)
        lab.restart_libvirtd()
        yield lab


def listing(host):
    places = ("/etc/libvirt/hooks", "/usr/local/bin", "/usr/local/lib", "/run", "/var/log")
    more = ("/var/lib/swtpm-localca", "/var/lib/libvirt/swtpm", "/var/log/libvirt/qemu")
    return sorted(run(*host.inside("find", *places, *more, "-maxdepth", "1")).stdout.split())


def test_install_and_uninstall(host, tmp_path):
    (tmp_path / "systemctl").write_text(SYSTEMCTL)
    (tmp_path / "systemctl").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def libvirt(*arguments):
        command = host.inside(*swtpm_timing("libvirt", *arguments))
        return run(*command, env=environment, umask=0o077)

    def refusal(*arguments):
        done = libvirt(*arguments)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    succeed(run(*host.inside("mkdir", "/run/systemd")))
    with defined(host) as bystander:
        succeed(virsh(host, "start", bystander, "--paused"))
    before = listing(host)

    assert "ignores the hook: restart libvirtd" in refusal("install")
    # A reload makes libvirtd look for hooks again, but not for swtpm.
    succeed(run(*host.inside("sh", "-c", 'kill -HUP "$(cat /run/libvirt/libvirtd.pid)"')))
    succeed(run(*host.inside("mkdir", "/run/systemd/system")))
    with defined(host) as bystander:
        succeed(virsh(host, "start", bystander, "--paused"))
        assert "ignores the wrapper: run `systemctl restart libvirtd.service`" in refusal("install")
    assert "Installed" in succeed(libvirt("install"))

    with defined(host, timing('profile="infineon-1.2"'), name="timed") as vm:
        succeed(virsh(host, "start", vm, "--paused"))
        shown = succeed(run(*host.inside(*swtpm_timing("status", "-c", "qemu:///system", vm))))
        assert shown.count("infineon-1.2") == 2
        assert "without it: timed" in refusal("uninstall")

    assert "Uninstalled" in succeed(libvirt("uninstall"))
    with defined(host) as bystander:
        succeed(virsh(host, "start", bystander, "--paused"))
    assert listing(host) == before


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
        shutil.copytree(paths.PACKAGE, Path(packages) / "swtpm_timing")
        (home / "vm.xml").write_text(SESSION_VM)
        succeed(run("chown", "-hR", "nobody", home))
        place = "from swtpm_timing.virt.installation import *; place(Path('/'))"
        succeed(run(*host.inside(home / "venv/bin/python", "-c", place)))

        def as_user(*command):
            user = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
            environment = {
                "HOME": folder,
                "PATH": f"{layout.WRAPPER.parent}:{layout.SYSTEM_PATH}",
                "LIBVIRT_DEFAULT_URI": "qemu:///session",
            }
            return succeed(run(*host.inside(*user, *command), env=environment))

        as_user("virsh", "create", "--paused", home / "vm.xml")
        (status,) = (home / layout.SESSION_RUN).glob("*/status")
        assert '"instant"' in status.read_text()
        as_user("virsh", "destroy", "own")
        assert not status.exists()
        assert len(list((home / layout.SESSION_TRACES).glob("*.jsonl"))) == 1
