"""Each way into the product, tried by a new user of Debian 12.

The commands that install it are read from docs/install.md.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.chroots import booting, tree

_HOME = tree.CHECKOUT.parent
_VM_EXTENSION = "sudo swtpm-timing scenario run post-quantum --profile mldsa-low-memory"
_VM_EXTENSION_REFUSED = f"""
{_VM_EXTENSION} 2>refusal && exit 1
grep 'install swtpm-timing where every account can read it' refusal
"""
# Recommended packages would hide one that is needed and not named.
_APT = 'APT::Get::Assume-Yes "true"; APT::Install-Recommends "false"; quiet "2";\n'
_COMMIT = "git init -q; git add .; git -c user.name=user -c user.email=user commit -qm Source"


@dataclass(frozen=True)
class Trial:
    """What the checks of one run share: `built` holds the packages, `images` the guests."""

    built: Path
    images: Path
    keep: Path | None

    @contextmanager
    def machine(self, name: str) -> Iterator[tree.Chroot]:
        with tree.clean("bookworm", self.keep and self.keep / name) as chroot:
            chroot.path("/etc/apt/apt.conf.d/00unattended").write_text(_APT)
            self.images.mkdir(mode=0o700, parents=True, exist_ok=True)
            chroot.shared[self.images] = Path("/root/.cache/swtpm-timing")
            yield chroot

    def bring(self, pattern: str, commands: str, to: tree.Chroot) -> None:
        """Put a package into a checkout's build folder. Unless given, it is built elsewhere."""
        if not any(self.built.glob(pattern)):
            with self.machine("builder") as builder:
                _in_checkout(builder, commands)
                (made,) = builder.path(tree.CHECKOUT / "build").glob(pattern)
                shutil.copy(made, self.built)
        (package,) = self.built.glob(pattern)
        to.run(f"mkdir {tree.CHECKOUT}/build")
        for folder in (tree.CHECKOUT / "build", _HOME):
            shutil.copy(package, to.path(folder))


def deb(trial: Trial) -> None:
    build, install = _documented("A Debian package")
    with trial.machine("deb") as chroot:
        trial.bring("swtpm-timing_*.deb", build, chroot)
        _install(chroot, install)
        chroot.run(_script("shells"))
        _under_libvirt(chroot, "own-vm", "removal")


def split(trial: Trial) -> None:
    """The Debian package under virtqemud, libvirt's split daemon for QEMU."""
    build, install = _documented("A Debian package")
    with trial.machine("split") as chroot:
        trial.bring("swtpm-timing_*.deb", build, chroot)
        _in_checkout(chroot, f"{install}\nsudo apt install qemu-system-x86")
        _under_libvirt(chroot, "own-vm", "split", before_boot=_script("build-virtqemud"))


def wheel(trial: Trial) -> None:
    """Installs where no other account can read. Only a VM's extensions may mind."""
    build, install = _documented("A wheel")
    with trial.machine("wheel") as chroot:
        trial.bring("swtpm_timing-*.whl", build, chroot)
        _install(chroot, f"chmod 700 ~; umask 077\n{install}", then=_VM_EXTENSION_REFUSED)
        _under_libvirt(chroot, "own-vm")


def git(trial: Trial) -> None:
    (commands,) = _documented("pip, from git")
    packages, _, install = commands.partition("\n")
    with trial.machine("git") as chroot:
        _install(chroot, "\n".join([packages, _COMMIT, install]))


def meson(trial: Trial) -> None:
    with trial.machine("meson") as chroot:
        _install(chroot, *_documented("meson"))
        chroot.run(_script("shells"))


def demo(trial: Trial) -> None:
    with trial.machine("demo") as chroot:
        _in_checkout(chroot, "./run demo")


def quick(trial: Trial) -> None:
    with trial.machine("test") as chroot:
        _in_checkout(chroot, "./run test --quick")


def test(trial: Trial) -> None:
    with trial.machine("test") as chroot:
        _in_checkout(chroot, "./run test")


CHECKS: dict[str, Callable[[Trial], None]] = {
    check.__name__: check for check in (deb, split, wheel, git, meson, demo, quick, test)
}


def _install(chroot: tree.Chroot, commands: str, then: str = _VM_EXTENSION) -> None:
    _in_checkout(chroot, commands)
    shutil.rmtree(chroot.path(tree.CHECKOUT))
    chroot.run(f"{_script('installed')}\n{then}")


def _under_libvirt(chroot: tree.Chroot, *scripts: str, before_boot: str = "") -> None:
    chroot.run(f"sudo apt install libvirt-daemon-system systemd\n{before_boot}")
    with booting.booted(chroot) as run:
        for name in scripts:
            run(_script(name))


def _in_checkout(chroot: tree.Chroot, commands: str) -> None:
    chroot.run(f"cd {tree.CHECKOUT}\n{commands}")


def _script(name: str) -> str:
    return (Path(__file__).with_name("scripts") / name).read_text()


def _documented(heading: str) -> list[str]:
    page = (tree.SOURCE / "docs/install.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
