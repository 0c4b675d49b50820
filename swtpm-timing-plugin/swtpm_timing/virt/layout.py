"""Where the hook, the wrapper and each VM's files are, as libvirtd sees them."""

from pathlib import Path

HOOK = Path("/etc/libvirt/hooks/qemu.d/swtpm-timing")
# First on libvirtd's PATH, and not on an ordinary user's.
WRAPPER = Path("/usr/local/sbin/swtpm")
LIBRARY = Path("/usr/local/lib/swtpm-timing/libswtpm-timing.so")
RUN = Path("/run/swtpm-timing")
TRACES = Path("/var/log/swtpm-timing")
SOCKET = Path("/run/libvirt/libvirt-sock")


def under(root: Path, path: Path) -> Path:
    """Return where an absolute path lies in the tree at `root`, such as a lab's."""
    return root / path.relative_to("/")


def make_folder(folder: Path) -> list[Path]:
    """Create a folder and its parents, open to all whatever the umask. Return those created."""
    missing = [path for path in (*reversed(folder.parents), folder) if not path.exists()]
    for path in missing:
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    return missing
