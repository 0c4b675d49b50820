"""Our AppArmor rules: where each belongs on this host, and loading them into the kernel."""

import contextlib
import re
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.system import system_tool
from swtpm_timing.virt import layout
from swtpm_timing.virt.host import environment

FOLDER = Path("/etc/apparmor.d")
OUR_PROFILES = FOLDER / "swtpm-timing"

# The files that we add rules to, each with the templates of those rules. Where swtpm has a profile
# of its own, as on Ubuntu, a VM's swtpm enters it. Elsewhere it stays under the VM's profile.
_ABSTRACTION = "abstractions/libvirt-qemu"
_RULES = {
    **{f"usr.sbin.{daemon}": ["daemon"] for daemon in layout.DAEMONS},
    _ABSTRACTION: ["vm", "plugin"],
    "usr.bin.swtpm": ["plugin", "swtpm"],
}
_DROP_IN = FOLDER / f"{_ABSTRACTION}.d" / "swtpm-timing"

SHARED_FILES = (*(FOLDER / "local" / name for name in _RULES), _DROP_IN)
"""Each may hold a marked block of our rules among those of others."""

_BEGIN, _END = b"\n# BEGIN swtpm-timing\n", b"# END swtpm-timing\n"
_KERNEL = Path("/sys/kernel/security/apparmor")


def blocks(root: Path, python: Path) -> dict[Path, bytes]:
    """Return our rules for the profiles that this host has, by the file that is to hold them."""
    found = {}
    for name, parts in _RULES.items():
        if (theirs := layout.under(root, FOLDER / name)).exists():
            has_drop_ins = f"<{_ABSTRACTION}.d>".encode() in theirs.read_bytes()
            rules = b"".join(_render(part, python) for part in parts)
            found[_DROP_IN if has_drop_ins else FOLDER / "local" / name] = _BEGIN + rules + _END
    return found


def our_profiles(python: Path) -> bytes:
    return _render("profiles", python)


def without_our_rules(content: bytes) -> bytes:
    return re.sub(_BEGIN + b".*?" + _END, b"", content, flags=re.DOTALL)


def files_without_rules(root: Path) -> list[Path]:
    """Return the places where this host's profiles look for our rules, and find none."""
    files = {path: layout.under(root, path) for path in blocks(root, Path())}
    return [
        path for path, file in files.items() if not file.exists() or _BEGIN not in file.read_bytes()
    ]


def reload() -> None:
    """Make the kernel's profiles match the files. A VM's own is compiled when it starts."""
    if not (_KERNEL / "profiles").exists() or not FOLDER.exists():
        return
    loaded = {line.rpartition(" ")[0] for line in (_KERNEL / "profiles").read_text().splitlines()}
    files = [OUR_PROFILES] if OUR_PROFILES.exists() else []
    if not files:
        for name in filter(lambda name: name.startswith("swtpm-timing-"), loaded):
            (_KERNEL / ".remove").write_text(name)
    for name in _RULES.keys() - {_ABSTRACTION}:
        program = "/" + name.replace(".", "/")
        if (FOLDER / name).exists() and loaded & {program, Path(program).name}:
            files.append(FOLDER / name)
    if files:
        processes.output([system_tool("apparmor_parser"), "--replace", "--skip-read-cache", *files])


def forget_vm(uuid: str) -> None:
    """Remove the profile that libvirt leaves behind for a VM that failed to start."""
    profile = FOLDER / "libvirt" / f"libvirt-{uuid}"
    if profile.exists():
        with contextlib.suppress(OSError):  # It was never loaded.
            (_KERNEL / ".remove").write_text(profile.name)
    for file in (profile, profile.with_suffix(".files")):
        file.unlink(missing_ok=True)


def _render(template: str, python: Path) -> bytes:
    return environment.render(
        f"apparmor/{template}.in", lambda path: re.sub(r'([][{}*?^"\\])', r"\\\1", path), python
    )
