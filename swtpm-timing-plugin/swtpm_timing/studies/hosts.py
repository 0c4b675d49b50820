"""Spreads a study's cells over the hosts of an Ansible inventory.

Each host takes the next cell when it is free, and sends back the cell's folder. A host that sends
none is lost: it gets no more, and its cell goes back to the head of the queue.
"""

import json
import os
import secrets
import shutil
import sys
import tarfile
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ansible_runner
import msgspec

from swtpm_timing._support import processes
from swtpm_timing._support.messages import Progress, tail
from swtpm_timing.errors import Error, InputError
from swtpm_timing.studies import store
from swtpm_timing.studies.definition import Study
from swtpm_timing.studies.execution import Schedule
from swtpm_timing.studies.results import Cell, Outcome
from swtpm_timing.studies.store import Store

_PLAYBOOKS = Path(__file__).with_name("playbooks")
_LEAVE_S = 60
# Without these, ssh would wait for ever for a host that went silent during a cell.
_KEEP_ALIVE = "-o ServerAliveInterval=15 -o ServerAliveCountMax=4"


@dataclass(frozen=True)
class Inventory:
    path: Path
    hosts: list[str]


def read(path: Path) -> Inventory:
    listed = processes.run(
        ["ansible-inventory", "--list", "--inventory", path.absolute()],
        env=os.environ | _environment() | {"ANSIBLE_INVENTORY_UNPARSED_FAILED": "1"},
    )
    if listed.returncode:
        raise InputError(f"{path}: Ansible cannot read this inventory:\n{tail(listed.stderr)}")
    groups = json.loads(listed.stdout)
    hosts = {host for name in groups.keys() - {"_meta"} for host in groups[name].get("hosts", [])}
    if not hosts:
        raise InputError(f"{path}: the inventory names no host")
    return Inventory(path.absolute(), sorted(hosts))


def run(study: Study, results: Store, inventory: Inventory, progress: Progress) -> None:
    schedule = Schedule(study, results, progress)
    if not schedule.waiting:
        return
    stop = threading.Event()
    with _bundled(study) as bundle, ThreadPoolExecutor(len(inventory.hosts)) as pool:
        hosts = [_Host(name, inventory.path, bundle, stop) for name in inventory.hosts]
        try:
            _dispatch(schedule, hosts, pool, results, progress)
        finally:
            stop.set()
            list(pool.map(_Host.leave, hosts))
    if schedule.waiting:
        raise Error(
            f"every host is lost; run this again for the {len(schedule.waiting)} cells left"
        )


def _dispatch(
    schedule: Schedule,
    hosts: list["_Host"],
    pool: ThreadPoolExecutor,
    results: Store,
    progress: Progress,
) -> None:
    idle = list(hosts)
    running: dict[Future[None], tuple[_Host, Cell]] = {}
    while running or (idle and schedule.waiting):
        while idle and schedule.waiting:
            host, cell = idle.pop(0), schedule.waiting.pop(0)
            running[pool.submit(host.run, cell, results)] = host, cell
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            host, cell = running.pop(future)
            try:
                future.result()
            except Error as error:
                progress(f"Lost the host {host.name}; its cell goes to another:\n{error}")
                schedule.waiting.insert(0, cell)
            else:
                idle.append(host)
                schedule.report_on(cell, f", at {host.name}")


@dataclass(frozen=True)
class _Bundle:
    archive: Path
    study_file: str  # inside it, under files/


@contextmanager
def _bundled(study: Study) -> Iterator[_Bundle]:
    """Pack the files that the study reads, in the places that they have to one another."""
    files = {study.path, *study.files}
    with tempfile.TemporaryDirectory(prefix="swtpm-timing-study-") as scratch:
        archive = Path(scratch, "study.tar")
        with tarfile.open(archive, "w", dereference=True) as tar:
            for path in sorted(files):
                tar.add(path, f"files{path}")
        yield _Bundle(archive, str(study.path.relative_to("/")))


class _Host:
    def __init__(self, name: str, inventory: Path, bundle: _Bundle, stop: threading.Event) -> None:
        self.name = name
        self._inventory, self._stop = inventory, stop
        self._entered = False
        self._turn = threading.Lock()
        self._variables = {
            "study_host": name,
            "study_folder": f"/var/tmp/swtpm-timing-{secrets.token_hex(8)}",
            "study_bundle": str(bundle.archive),
            "study_file": bundle.study_file,
        }

    def run(self, cell: Cell, results: Store) -> None:
        """Run a cell, which may fail. An `Error` means that the host did."""
        with self._turn, tempfile.TemporaryDirectory(prefix="swtpm-timing-cell-") as scratch:
            if not self._entered:
                self._entered = True
                self._play("enter", cancel=self._stop)
            archive = Path(scratch, "cell.zip")
            self._play("cell", cancel=self._stop, study_cell=cell.id, study_archive=str(archive))
            with results.filling(cell) as folder:
                self._unpack(archive, cell, folder)

    def leave(self) -> None:
        with self._turn, suppress(Error):
            if self._entered:
                self._play("leave", cancel=None)

    def _unpack(self, archive: Path, cell: Cell, folder: Path) -> None:
        try:
            with zipfile.ZipFile(archive) as received:
                for member in received.infolist():
                    # Opened by its last name alone, so that nothing lands outside the folder.
                    target = folder / Path(member.filename).name
                    with received.open(member) as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
        except (zipfile.BadZipFile, FileNotFoundError, IsADirectoryError) as error:
            raise Error(f"    it sent no usable result: {error}") from None
        if not (folder / store.ERROR).exists():
            outcome = store.read(folder / store.OUTCOME, Outcome)
            if outcome.cell != cell:
                raise Error("    it sent the result of another cell")
            store.write(folder / store.OUTCOME, msgspec.structs.replace(outcome, host=self.name))

    def _play(self, playbook: str, cancel: threading.Event | None, **variables: str) -> None:
        with tempfile.TemporaryDirectory(prefix="swtpm-timing-ansible-") as private:
            # Tagged as unsafe, a file's name is never taken for a template.
            values = Path(private, "variables.yml")
            values.write_text(
                "".join(
                    f"{name}: !unsafe {json.dumps(value, ensure_ascii=False)}\n"
                    for name, value in (self._variables | variables).items()
                ),
                "utf-8",
            )
            runner = ansible_runner.run(
                private_data_dir=private,
                project_dir=str(Path.cwd()),  # for ansible.cfg, and the inventory's relative paths
                playbook=str(_PLAYBOOKS / f"{playbook}.yml"),
                inventory=str(self._inventory),
                cmdline=f"--extra-vars @{values}",
                envvars=_environment(),
                settings={"pexpect_timeout": 1},
                quiet=True,
                timeout=None if cancel else _LEAVE_S,
                cancel_callback=lambda: bool(cancel and cancel.is_set()),
            )
            if runner.rc or not (runner.stats or {}).get("ok"):
                with runner.stdout as output:
                    raise Error(tail(_cause(list(runner.events)) or output.read(), 10))


def _cause(events: list[dict[str, Any]]) -> str:
    for event in events:
        if event["event"] in ("runner_on_failed", "runner_on_unreachable"):
            result = event["event_data"]["res"]
            return str(result.get("stderr") or result.get("msg") or "")
    return ""


def _environment() -> dict[str, str]:
    return {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LC_ALL": "C.UTF-8",
        "ANSIBLE_NOCOLOR": "1",
        "ANSIBLE_SSH_EXTRA_ARGS": f"{os.environ.get('ANSIBLE_SSH_EXTRA_ARGS', '')} {_KEEP_ALIVE}",
    }
