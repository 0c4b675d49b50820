"""When swtpm runs and QEMU does not yet: checks that the plugin is loaded, and starts the rest."""

import os
import time
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing._support import paths
from swtpm_timing.errors import Error
from swtpm_timing.virt import layout
from swtpm_timing.virt.layout import VmFiles

_USUAL_S = 0.5
_TIMEOUT_S = 10


def start(domain: Element, files: VmFiles) -> None:
    if not (swtpm := files.pid.read_text().strip()):
        raise Error(
            f"{layout.WRAPPER_UNUSED} {layout.WRAPPER}, so the TPM would not be timed: "
            f"restart libvirtd, with {layout.WRAPPER.parent} ahead of the stock swtpm on its PATH"
        )
    if not _reports_in(files, _USUAL_S):
        _try_loading_the_plugin()
        if not _reports_in(files, _TIMEOUT_S):
            raise Error(
                f"the plugin {layout.LIBRARY} did not load into this VM's swtpm:"
                " `swtpm-timing doctor` shows whether AppArmor or SELinux denied it"
            )
    status_file = _status_folder(int(swtpm)) / f"{domain.findtext('name')}.xml"
    command = (paths.SAVE_WATCHER, files.folder, swtpm, status_file)
    if os.waitpid(os.posix_spawn(paths.SAVE_WATCHER, command, {}), 0)[1]:
        raise Error("the VM's save watcher did not start")
    if os.fork() == 0:
        _note_digest_later(domain, files, int(swtpm), status_file.parent)


def _reports_in(files: VmFiles, within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while not files.status.stat().st_size:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _try_loading_the_plugin() -> None:
    """The dynamic loader's complaint is lost in the VM's swtpm, so provoke it again."""
    from swtpm_timing._support import stock
    from swtpm_timing.plugin import preloading

    try:
        preloading.probe(stock.swtpm(), library=layout.LIBRARY, user=layout.swtpm_user())
    except preloading.NotLoadedError as error:
        raise Error(f"{error} ({layout.REINSTALL})") from None


def _status_folder(swtpm: int) -> Path:
    """A hook is not told where a session's is, but swtpm's socket is in a folder inside it."""
    if os.geteuid() == 0:
        return layout.STATUS_FOLDER
    arguments = os.fsdecode(Path(f"/proc/{swtpm}/cmdline").read_bytes()).split("\0")
    return Path(arguments[arguments.index("--ctrl") + 1].partition("path=")[2]).parents[1]


def _note_digest_later(domain: Element, files: VmFiles, swtpm: int, status_folder: Path) -> None:
    """Leave the hook, since libvirt answers no call about a VM while it waits for its hook."""
    try:
        os.setsid()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        from swtpm_timing.virt.hook.migration import note_digest

        note_digest(domain, files, swtpm, status_folder)
    finally:
        os._exit(0)
