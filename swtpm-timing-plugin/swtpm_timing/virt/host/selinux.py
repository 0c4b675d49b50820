"""Our policy module and the labels of our files. On a host without SELinux this does nothing."""

from pathlib import Path

from swtpm_timing.virt.host import system

MODULE = "swtpm_timing"

_SWITCH = Path("/sys/fs/selinux/enforce")


def is_enabled() -> bool:
    return _SWITCH.exists()


def is_loaded() -> bool:
    return MODULE in system.run(["semodule", "--list-modules"]).split()


def load(module: Path) -> None:
    if is_enabled():
        system.run(["semodule", "--install", str(module)])


def unload() -> None:
    if is_enabled() and is_loaded():
        system.run(["semodule", "--remove", MODULE])


def relabel(*paths: Path) -> None:
    """Give those of `paths` that exist, and all under them, the labels that the policy names."""
    if is_enabled():
        system.run(["restorecon", "-R", "-i", *map(str, paths)])
