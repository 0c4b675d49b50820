"""The hook's work for a VM that asks for a profile. A failure here stops the VM from starting.

At `prepare` it leaves the compiled settings for the wrapper to find. At `start`, when swtpm runs
and QEMU does not yet, it checks that the plugin has reported in. At `migrate`, on the destination,
it checks that the VM would get the profile that it has.

This runs twice in each start, and importing the whole package would take longer than the rest of
that start. So each step imports only what it needs, when it needs it.
"""

import contextlib
import os
import select
import sys
import time
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing._support import paths
from swtpm_timing.errors import Error
from swtpm_timing.virt import hook_cache, layout, namespaces
from swtpm_timing.virt.layout import VmFiles

_USUAL_S = 0.5
_TIMEOUT_S = 10


_RETRY_S = 1


def run(operation: str, domain: Element) -> None:
    if not namespaces.our_elements(domain):
        return
    uuid = domain.findtext("uuid", "")
    files = VmFiles.system(uuid) if os.geteuid() == 0 else VmFiles.session(uuid)
    if operation == "prepare":
        texts, is_traced = hook_cache.compiled(domain, files.folder.parent)
        if not layout.WRAPPER.exists():
            raise Error(f"the wrapper {layout.WRAPPER} is missing: {layout.REINSTALL}")
        prepare(domain, files, texts, is_traced)
    elif operation == "start":
        start(domain, files)
    else:
        check_arrival(domain)


def prepare(domain: Element, files: VmFiles, texts: dict[str, str], is_traced: bool) -> None:
    is_root = os.geteuid() == 0
    owner = layout.swtpm_account().pw_uid if is_root else os.geteuid()

    # The folders stay ours, so swtpm's account can write to these files but not replace them.
    layout.make_folder(files.folder)
    _create(files.pid, owner=owner)
    _create(files.status, owner=owner)
    _create(files.recent, owner=owner, mode=0o600)
    os.mkfifo(files.saving, 0o600)
    os.chown(files.saving, owner, -1)
    if is_traced:
        layout.make_folder(files.trace.parent)
        _set_aside(files.trace)
        _create(files.trace, owner=owner, mode=0o600)
        _create(files.traced)
    if domain.find("devices/tpm[@model='tpm-crb']") is not None:
        _create(files.crb)
    if (source := domain.find("devices/tpm/backend/source[@path]")) is not None:
        _create(files.source, f"{source.get('path')}\n")
    for name, text in texts.items():
        _create(getattr(files, name), text)
    if not is_root:
        from swtpm_timing.virt import selinux

        selinux.relabel(files.folder.parent, files.trace.parent)  # Root's get theirs from policy.


def _create(path: Path, content: str = "", *, owner: int = -1, mode: int = 0o644) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content.encode())
        os.fchmod(file.fileno(), mode)
        os.fchown(file.fileno(), owner, -1)


def _set_aside(trace: Path) -> None:
    """Keep the last run's trace, unless it is the bare header of a start that failed."""
    if not trace.exists():
        return
    with trace.open("rb") as lines:
        has_commands = bool(lines.readline()) and lines.read(6) not in (b"", b'{"end"')
    if has_commands:
        trace.replace(trace.with_suffix(".previous.jsonl"))
    else:
        trace.unlink()


def start(domain: Element, files: VmFiles) -> None:
    if not (swtpm := files.pid.read_text().strip()):
        raise Error(
            f"{layout.WRAPPER_UNUSED} {layout.WRAPPER}, so the TPM would not be timed: "
            f"restart libvirtd, with {layout.WRAPPER.parent} ahead of the stock swtpm on its PATH"
        )
    if not reports_in(files, _USUAL_S):
        _try_loading_the_plugin()
        if not reports_in(files, _TIMEOUT_S):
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


def reports_in(files: VmFiles, within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while not files.status.stat().st_size:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _try_loading_the_plugin() -> None:
    """The dynamic loader's complaint is lost in the VM's swtpm, so provoke it again."""
    from swtpm_timing._support import system
    from swtpm_timing.launch import preloading

    try:
        preloading.probe(system.swtpm(), library=layout.LIBRARY, user=layout.swtpm_user())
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

        note_digest(domain, files, swtpm, status_folder)
    finally:
        os._exit(0)


def check_arrival(domain: Element) -> None:
    from swtpm_timing.launch import extension_files
    from swtpm_timing.virt import metadata

    if settings := metadata.parse(domain):
        compiled = metadata.compile_for(domain, settings)
        metadata.require_same_digests(domain, compiled, extension_files.digest(settings.extensions))


def note_digest(domain: Element, files: VmFiles, swtpm_pid: int, status_folder: Path) -> None:
    """Put the note in the VM's running XML, as soon as libvirt has finished starting the VM."""
    from swtpm_timing.launch import extension_files
    from swtpm_timing.virt import attachment, connection, metadata

    settings = metadata.parse(domain)
    extensions = extension_files.digest(settings.extensions if settings else ())
    os.environ["LIBVIRT_AUTOSTART"] = "0"
    uri = "qemu:///system"
    if os.geteuid() != 0:
        uri = "qemu:///session"
        os.environ["XDG_RUNTIME_DIR"] = str(status_folder).removesuffix("/libvirt/qemu/run")
    swtpm = os.pidfd_open(swtpm_pid)
    while True:
        # libvirt gives up on the call after 30 s, which an incoming migration may outlast.
        with (
            contextlib.suppress(Error),
            connection.connect(uri) as daemon,
            attachment.locked(files),
        ):
            vm = daemon.lookupByUUIDString(domain.findtext("uuid"))
            note = metadata.digest_note(files.settings.read_text("utf-8"), extensions)
            connection.set_metadata(
                vm, metadata.NOTE_NAMESPACE, metadata.NOTE_PREFIX, note, live=True
            )
            return
        if select.select([swtpm], [], [], _RETRY_S)[0]:
            return


if __name__ == "__main__":
    try:
        run(sys.argv[1], ElementTree.parse(sys.stdin.buffer).getroot())
    except (Error, OSError) as error:
        print(f"swtpm-timing: {error}", file=sys.stderr)
        sys.exit(2)
