"""Where the hook, the wrapper and each VM's files are, as libvirtd sees them."""

import pwd
import re
from dataclasses import dataclass
from pathlib import Path

HOOK = Path("/etc/libvirt/hooks/qemu.d/swtpm-timing")
# Ahead of the stock swtpm on the PATH of the system's libvirtd, and of each user's.
WRAPPER = Path("/usr/local/bin/swtpm")
WRAPPER_UNUSED = "libvirtd started swtpm without the wrapper"
LIBRARY = Path("/usr/local/lib/swtpm-timing/libswtpm-timing.so")
SELINUX_MODULE = LIBRARY.with_name("swtpm_timing.cil")
RUN = Path("/run/swtpm-timing")
TRACES = Path("/var/log/swtpm-timing")

# In session mode, under the user's home: libvirt passes no XDG variable to a hook.
SESSION_RUN = Path(".cache/swtpm-timing/run")
SESSION_TRACES = Path(".local/state/swtpm-timing")

SOCKET = Path("/run/libvirt/libvirt-sock")
QEMU_CONF = Path("/etc/libvirt/qemu.conf")
CERTIFICATE_AUTHORITY = Path("/var/lib/swtpm-localca")


@dataclass(frozen=True)
class VmFiles:
    """One VM's files. The hook makes them, and the wrapper knows them by the same names."""

    folder: Path  # Exists while the VM runs with a profile.
    trace: Path

    @classmethod
    def system(cls, uuid: str, root: Path = Path("/")) -> "VmFiles":
        return cls(under(root, RUN) / uuid, under(root, TRACES) / f"{uuid}.jsonl")

    @classmethod
    def session(cls, uuid: str) -> "VmFiles":
        return cls(Path.home() / SESSION_RUN / uuid, Path.home() / SESSION_TRACES / f"{uuid}.jsonl")

    @property
    def table(self) -> Path:
        """What the plugin reads. The wrapper preloads the plugin if this exists."""
        return self.folder / "table"

    @property
    def extensions(self) -> Path:
        """The manifest of the VM's extensions, if it has any."""
        return self.folder / "extensions"

    @property
    def source(self) -> Path:
        """The path of the TPM's state, on one line, if the XML chooses it."""
        return self.folder / "source"

    @property
    def traced(self) -> Path:
        """Exists if the plugin is to write the trace."""
        return self.folder / "traced"

    @property
    def pid(self) -> Path:
        """Empty until the wrapper has run."""
        return self.folder / "pid"

    @property
    def status(self) -> Path:
        """Empty until the plugin has taken hold."""
        return self.folder / "status"

    @property
    def saving(self) -> Path:
        """A FIFO that holds a byte while libvirt saves or migrates the VM."""
        return self.folder / "saving"

    @property
    def crb(self) -> Path:
        """Exists if the TPM's interface is CRB, which loses a reply that comes during a save."""
        return self.folder / "crb"

    @property
    def recent(self) -> Path:
        """The latest commands, for `top`."""
        return self.folder / "recent"


def swtpm_account(root: Path = Path("/")) -> pwd.struct_passwd:
    """Return the account under which the system's libvirtd runs swtpm."""
    conf = under(root, QEMU_CONF)
    text = conf.read_text(errors="replace") if conf.exists() else ""
    if named := re.search(r"""^\s*swtpm_user\s*=\s*["']\+?([^"']+)""", text, re.MULTILINE):
        return pwd.getpwuid(int(named[1])) if named[1].isdigit() else pwd.getpwnam(named[1])
    # The default is compiled into libvirt. A distribution gives that account this folder.
    if CERTIFICATE_AUTHORITY.exists() and (owner := CERTIFICATE_AUTHORITY.stat().st_uid):
        return pwd.getpwuid(owner)
    return pwd.getpwnam("tss")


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
