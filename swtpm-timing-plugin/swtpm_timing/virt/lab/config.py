"""The files that make a lab's libvirtd independent of the host's, and of whether there is one."""

import shutil
import uuid
from pathlib import Path

from swtpm_timing.errors import Error
from swtpm_timing.virt import layout
from swtpm_timing.virt.host import installation
from swtpm_timing.virt.lab import mounts

_LIBVIRTD_CONF = """\
auth_unix_ro = "none"
auth_unix_rw = "none"
unix_sock_ro_perms = "0700"
unix_sock_rw_perms = "0700"
host_uuid = "{host_uuid}"
"""

# QEMU stays root, so that it can open disks under a private home without changing their owner.
# swtpm runs as it does on a host.
_QEMU_CONF = """\
user = "+0"
group = "+0"
dynamic_ownership = 0
remember_owner = 0
security_driver = "none"
cgroup_controllers = []
namespaces = []
"""

# The others (network, nwfilter, interface, nodedev) act on the host's firewall and devices.
_DRIVERS = ("qemu", "secret", "storage")
DRIVER_FOLDER = Path("/etc/libvirt/drivers")

# Debian's libvirtd looks this account up before it reads qemu.conf, and the package that creates it
# also starts a daemon. Nothing runs as it.
_ACCOUNTS = {
    Path("/etc/passwd"): "libvirt-qemu:x:64055:64055::/nonexistent:/usr/sbin/nologin\n",
    Path("/etc/group"): "libvirt-qemu:x:64055:\n",
}


def write(root: Path) -> None:
    """Make `root` ready for a start. Defined VMs, their TPMs' state and logs are kept."""
    for stale in (root / "run", layout.under(root, DRIVER_FOLDER)):
        if stale.exists():
            shutil.rmtree(stale)
    (root / "proc").unlink(missing_ok=True)
    for folder in (*mounts.PRIVATE_FOLDERS, DRIVER_FOLDER):
        layout.make_folder(layout.under(root, folder))

    host_uuid = uuid.uuid4()
    (root / "etc/libvirt/libvirtd.conf").write_text(_LIBVIRTD_CONF.format(host_uuid=host_uuid))
    layout.under(root, layout.QEMU_CONF).write_text(_QEMU_CONF)
    for path, account in _ACCOUNTS.items():
        layout.under(root, path).write_bytes(path.read_bytes() + account.encode())
        layout.under(root, path).chmod(0o644)
    for driver in _drivers():
        (layout.under(root, DRIVER_FOLDER) / driver.name).symlink_to(driver)
    # swtpm_setup keeps its certificate authority here, and runs as swtpm's account.
    shutil.chown(
        layout.under(root, layout.CERTIFICATE_AUTHORITY), layout.swtpm_account(root).pw_uid
    )
    installation.place(root, mounts.python())


def _drivers() -> list[Path]:
    for pattern in ("lib/*/libvirt", "lib*/libvirt"):
        for qemu in Path("/usr").glob(f"{pattern}/connection-driver/libvirt_driver_qemu.so"):
            return [qemu.with_name(f"libvirt_driver_{name}.so") for name in _DRIVERS]
    raise Error("libvirt's QEMU driver is missing: install libvirt-daemon-driver-qemu")
