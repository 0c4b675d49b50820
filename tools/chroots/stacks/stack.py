"""A swtpm, its libtpms and a build of the plugin: the host's, or a chroot's."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from swtpm_timing._support import system
from swtpm_timing.launch import preloading
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm import swtpm
from tools.chroots.tree import Chroot

OPTIONS = Options(seed=1, mode="account", persona=False)  # The workload uses every algorithm.


@dataclass(frozen=True)
class Stack:
    """`plugin` is where the host sees the library."""

    name: str
    plugin: Path
    chroot: Chroot | None = None
    tpm2_arguments: tuple[str, ...] = ()

    @contextmanager
    def started(self, tpm_version: str, profile: Profile) -> Iterator[swtpm.Swtpm]:
        """Run its swtpm where the host's clients reach it: they are the same for every stack."""
        with tempfile.TemporaryDirectory(prefix="swtpm-timing-", dir="/dev/shm") as name:
            folder = Path(name)
            ours = preloading.variables(
                profile,
                Settings(options=OPTIONS),
                swtpm.version_flag(tpm_version),
                folder,
                folder / "trace.jsonl",
            )
            program = [
                *("env", f"LD_PRELOAD={shutil.copy(self.plugin, folder)}"),
                *map("=".join, ours.items()),
                "swtpm" if self.chroot else system.swtpm(),
            ]
            if self.chroot:
                program = replace(self.chroot, shared={folder: folder}).command(*program)
            arguments = self.tpm2_arguments if tpm_version == "2.0" else ()
            with swtpm.serving(program, tpm_version, folder, arguments=arguments) as running:
                yield running
