"""Finds what AppArmor or SELinux has just denied us, and says how to allow it."""

import contextlib
import os
import re
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import printable
from swtpm_timing.errors import Error
from swtpm_timing.virt import layout

_AUDIT_LOG = Path("/var/log/audit/audit.log")
_AUDIT_LOG_BYTES = 1 << 20
_MAX_SHOWN = 3

_DENIAL = re.compile(r'audit\((\d+\.\d+):\d+\).*?(apparmor="DENIED".*|avc: +denied.*permissive=0)')
_OURS = re.compile(rf"swtpm.timing|save-watcher|{layout.WRAPPER}")
_LOCAL_FILES = {
    "swtpm": "usr.bin.swtpm",
    "swtpm-timing-extensions": "swtpm-timing",
    **{daemon: f"usr.sbin.{daemon}" for daemon in layout.DAEMONS},
}


def since(unix_time: float) -> list[str]:
    """Return the first denials since then that concern us, or else swtpm, each with its fix."""
    return explained(_log(), unix_time)


def explained(log: str, unix_time: float) -> list[str]:
    denials = [text for when, text in _DENIAL.findall(log) if float(when) >= int(unix_time)]
    ours = list(filter(_OURS.search, denials))
    # Stock swtpm is denied OpenSSL's configuration under libvirt's profiles, and works without it.
    others = [text for text in denials if "swtpm" in text and "openssl.cnf" not in text]
    return list(dict.fromkeys(printable(_explain(text)) for text in ours or others))[:_MAX_SHOWN]


def _log() -> str:
    """The kernel gives denials to auditd if that runs, and otherwise keeps them in its own log."""
    parts = []
    with contextlib.suppress(OSError), _AUDIT_LOG.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _AUDIT_LOG_BYTES, 0))
        parts.append(log.read().decode(errors="replace"))
    with contextlib.suppress(Error):
        parts.append(processes.output(["dmesg"]))
    return "\n".join(parts)


def _explain(denial: str) -> str:
    fields = {key: value.strip('"') for key, value in re.findall(r'(\w+)=("[^"]*"|\S+)', denial)}
    return _apparmor(fields) if "apparmor" in fields else _selinux(denial, fields)


def _apparmor(fields: dict[str, str]) -> str:
    profile, access = fields.get("profile", ""), fields.get("denied_mask", "")
    subject = fields.get("name") or fields.get("capname") or fields.get("family", "")
    local = _LOCAL_FILES.get(Path(profile).name, "abstractions/libvirt-qemu")
    return (
        f"AppArmor's profile {profile} denied {fields.get('operation')} ({access}) of {subject}:"
        f" allow that, or remove a rule that denies it, in /etc/apparmor.d/local/{local},"
        f" then {layout.REINSTALL}"
    )


def _selinux(denial: str, fields: dict[str, str]) -> str:
    permissions = denial.partition("{")[2].partition("}")[0].strip()
    source, target = (f"{fields.get(key)}::".split(":")[2] for key in ("scontext", "tcontext"))
    subject = fields.get("path") or fields.get("name") or fields.get("tclass")
    return (
        f"SELinux denied {source} {permissions} of {subject} ({target}): {layout.REINSTALL}, which"
        " restores our module and labels; if that is what failed, load a module with"
        f" (allow {source} {target} ({fields.get('tclass')} ({permissions})))"
    )
