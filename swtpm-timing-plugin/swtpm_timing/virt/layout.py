"""Where the hook, the wrapper and each VM's files are, as libvirtd sees them."""

import os
import pwd
import re
from pathlib import Path

from swtpm_timing._support.accounts import Account

DAEMONS = ("virtqemud", "libvirtd")  # a host runs its VMs under one of these

HOOK = Path("/etc/libvirt/hooks/qemu.d/swtpm-timing")
# Ahead of the stock swtpm on the PATH of the system's libvirtd, and of each user's.
WRAPPER = Path("/usr/local/bin/swtpm")
# Where each is written before it is renamed. libvirt would run any file in the hook's own folder.
DRAFTS = {HOOK: HOOK.parents[1] / ".swtpm-timing.new", WRAPPER: WRAPPER.with_name(".swtpm.new")}
LIBRARY = Path("/usr/local/lib/swtpm-timing/libswtpm-timing.so")
SELINUX_MODULE = LIBRARY.with_name("swtpm_timing.cil")
ENVIRONMENT = LIBRARY.with_name("python")  # a copy, if other users can write to the original
RUN = Path("/run/swtpm-timing")
TRACES = Path("/var/log/swtpm-timing")

# In session mode, under the user's home: libvirt passes no XDG variable to a hook.
SESSION_RUN = Path(".cache/swtpm-timing/run")
SESSION_TRACES = Path(".local/state/swtpm-timing")

SOCKET = Path("/run/libvirt/libvirt-sock")
STATUS_FOLDER = Path("/run/libvirt/qemu")
TPM_STATES = Path("/var/lib/libvirt/swtpm")
QEMU_CONF = Path("/etc/libvirt/qemu.conf")
CERTIFICATE_AUTHORITY = Path("/var/lib/swtpm-localca")

WRAPPER_UNUSED = "libvirtd started swtpm without the wrapper"
REINSTALL = "run `swtpm-timing libvirt install`"


class VmFiles:
    """One VM's files. The hook makes them, and the programs in `libvirt/` use the same names."""

    def __init__(self, folder: Path, trace: Path) -> None:
        self.folder = folder  # Exists while the VM runs with a profile.
        self.trace = trace

        # Written by the hook.
        self.settings = folder / "table"  # compiled; the wrapper preloads if it exists
        self.extensions = folder / "extensions"  # their manifest, if the VM has any
        self.setup_settings = folder / "table.setup"  # if swtpm_setup needs the plugin
        self.steps = folder / "steps"  # for a new TPM
        self.source = folder / "source"  # the path of the TPM's state, if the XML chooses it
        self.traced = folder / "traced"  # exists if the plugin is to write the trace
        self.crb = folder / "crb"  # exists if the TPM's interface is CRB

        # Written by the wrapper and the plugin. Each is empty until then.
        self.pid = folder / "pid"
        self.status = folder / "status"
        self.recent = folder / "recent"  # the latest commands, for `top`

        # Written by the save watcher.
        self.watcher = folder / "watcher"  # its process id
        self.saving = folder / "saving"  # a FIFO that holds a byte during a save or a migration

        # Written by `attach --live`.
        self.lock = folder / "lock"
        self.next_settings = folder / "table.next"

    @classmethod
    def system(cls, uuid: str, root: Path = Path("/")) -> "VmFiles":
        return cls(under(root, RUN) / uuid, under(root, TRACES) / f"{uuid}.jsonl")

    @classmethod
    def session(cls, uuid: str) -> "VmFiles":
        return cls(Path.home() / SESSION_RUN / uuid, Path.home() / SESSION_TRACES / f"{uuid}.jsonl")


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


def swtpm_user() -> Account | None:
    """Return the account for a program that the hook tries on swtpm's behalf; None for its own."""
    return Account.of(swtpm_account()) if os.geteuid() == 0 else None


def under(root: Path, path: Path) -> Path:
    """Return where an absolute path lies in the tree at `root`, such as a lab's."""
    return root / path.relative_to("/")


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, open to all whatever the umask."""
    for path in (*reversed(folder.parents), folder):
        if not path.exists():
            path.mkdir(exist_ok=True)
            path.chmod(0o755)
