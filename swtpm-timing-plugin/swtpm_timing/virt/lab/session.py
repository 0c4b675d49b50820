"""A temporary lab for an ordinary user: a session libvirtd, with no namespace and no installation.

Its files have the same places in its tree as in root's lab. libvirt looks for hooks only in /etc,
so this process does the hook's work, for the VMs that it starts itself.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing import profiles
from swtpm_timing._support import lifetime, paths, system
from swtpm_timing.errors import Error
from swtpm_timing.virt import connection, hook, layout, metadata, namespaces
from swtpm_timing.virt.lab import DRIVER_FOLDER, Lab, drivers

_STOCK = Path("/usr/bin/swtpm")
_LOAD_S = 10
# Where libvirt and swtpm_setup keep these for a user, under XDG_CONFIG_HOME.
_IN_CONFIGURATION = {
    layout.TPM_STATES: "libvirt/qemu/swtpm",
    layout.CERTIFICATE_AUTHORITY: "var/lib/swtpm-localca",
}


class SessionLab(Lab):
    def __init__(self, directory: str | Path) -> None:
        super().__init__(directory)
        self._ending = ExitStack()

    @property
    def uri(self) -> str:
        return super().uri.replace(":///system", ":///session", 1)

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def down(self) -> None:
        self._ending.close()

    def share(self, files: Path, image: Path, name: str) -> None:
        (files / name).symlink_to(image)

    @contextmanager
    def timing(self, domain: Element) -> Iterator[None]:
        """The VM gets its element only once it runs, so that a hook of the host's ignores it."""
        files = layout.VmFiles.system(domain.findtext("uuid", ""), self.root)
        shutil.rmtree(files.folder, ignore_errors=True)
        if not (settings := metadata.parse(domain)):
            yield
            return
        texts = metadata.texts_for(domain, settings, profiles.find(settings.profile, self.root))
        hook.prepare(domain, files, texts, settings.trace)
        domain.remove(next(domain.iterfind("metadata")))
        yield
        if not hook.reports_in(files, _LOAD_S):
            raise Error("the plugin did not load into the guest's swtpm")
        with connection.connect(self.uri) as daemon:
            vm = daemon.lookupByUUIDString(domain.findtext("uuid"))
            element = metadata.without_namespace(settings)
            connection.set_metadata(vm, namespaces.NAMESPACE, namespaces.PREFIX, element, live=True)

    def _start(self, tethered: bool) -> None:
        def place(path: Path) -> Path:
            layout.make_folder(layout.under(self.root, path.parent))
            return layout.under(self.root, path)

        place(layout.QEMU_CONF).write_text('stdio_handler = "file"\nsecurity_driver = "none"\n')
        place(layout.LIBRARY).symlink_to(paths.PRELOAD_LIBRARY)
        place(layout.WRAPPER).symlink_to(paths.WRAPPER)
        place(Path("/proc")).symlink_to("/proc")
        system.place_swtpm(system.swtpm(), place(_STOCK))
        for driver in drivers():
            place(DRIVER_FOLDER / driver.name).symlink_to(driver)
        for usual, own in _IN_CONFIGURATION.items():
            place(usual).symlink_to(place(Path("/etc", own)))
        variables = {
            "HOME": self.root,
            "LIBVIRT_DRIVER_DIR": place(DRIVER_FOLDER),
            "PATH": f"{place(layout.WRAPPER).parent}{os.pathsep}{system.SYSTEM_PATH}",
            "SWTPM_TIMING_ROOT": self.root,
            "XDG_CONFIG_HOME": self.root / "etc",
            "XDG_RUNTIME_DIR": place(layout.RUN).parent,
        }
        self._ending.callback(lambda: self._process and self._process.wait())
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [system.system_tool("libvirtd")],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={name: str(value) for name, value in variables.items()},
                preexec_fn=self._ending.enter_context(lifetime.descendants_killed()),  # noqa: PLW1509
                start_new_session=True,
            )
