"""Runs a study's cells on the hosts of an Ansible inventory. Each sends back its cell's folder."""

import json
import os
import secrets
import shutil
import sys
import tarfile
import tempfile
import threading
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from swtpm_timing._support import processes
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error, InputError
from swtpm_timing.studies import store
from swtpm_timing.studies.definition import Study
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


@contextmanager
def of(inventory: Inventory, study: Study, results: Store) -> Iterator[list["Host"]]:
    """Yield a worker for each host. Afterwards, remove the study's files from them."""
    with tempfile.TemporaryDirectory(prefix="swtpm-timing-study-") as scratch:
        bundle = Path(scratch, "study.tar")
        with tarfile.open(bundle, "w", dereference=True) as tar:
            for path in sorted({study.path, *study.files}):
                tar.add(path, f"files{path}")
        shared = {"study_bundle": str(bundle), "study_file": str(study.path.relative_to("/"))}
        stop = threading.Event()
        hosts = [Host(name, inventory.path, results, shared, stop) for name in inventory.hosts]
        try:
            yield hosts
        finally:
            stop.set()
            with ThreadPoolExecutor(len(hosts)) as pool:
                list(pool.map(Host.leave, hosts))


class HostError(Error):
    """A host cannot be reached, or sent no result."""


class Host:
    """An `execution.Worker`."""

    def __init__(
        self,
        name: str,
        inventory: Path,
        results: Store,
        shared: dict[str, str],
        stop: threading.Event,
    ) -> None:
        self.name = name
        self._inventory, self._results, self._stop = inventory, results, stop
        self._entered = False
        self._turn = threading.Lock()
        folder = f"/var/tmp/swtpm-timing-{secrets.token_hex(8)}"
        self._variables = shared | {"study_host": name, "study_folder": folder}

    def run(self, cell: Cell) -> None:
        with self._ask("cell", [cell]) as archive, self._results.filling(cell) as folder:
            self._unpack(archive, cell, folder)

    def fingerprints(self, cells: Sequence[Cell]) -> list[str | None]:
        try:
            with self._ask("fingerprints", cells) as answer:
                return list(answer.read_text("ascii", "replace").split())
        except HostError:  # It is reported as lost once it gets a cell.
            return []

    @contextmanager
    def _ask(self, command: str, cells: Sequence[Cell]) -> Iterator[Path]:
        """Run a hidden command of `swtpm-timing study` there, and yield the file that it wrote."""
        with self._turn, tempfile.TemporaryDirectory(prefix="swtpm-timing-cell-") as scratch:
            if not self._entered:
                self._entered = True
                self._play("enter", cancel=self._stop)
            answer, ids = Path(scratch, "answer"), ",".join(cell.id for cell in cells)
            self._play(
                "ask", self._stop, study_command=command, study_cells=ids, study_answer=str(answer)
            )
            yield answer

    def leave(self) -> None:
        with self._turn, suppress(Error):
            if self._entered:
                self._play("leave", cancel=None)

    def _unpack(self, archive: Path, cell: Cell, folder: Path) -> None:
        try:
            with zipfile.ZipFile(archive) as received:
                for member in received.infolist():
                    # Opened by its base name, so that nothing lands outside the folder.
                    target = folder / Path(member.filename).name
                    with received.open(member) as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
        except (zipfile.BadZipFile, FileNotFoundError, IsADirectoryError) as error:
            raise HostError(f"    it sent no usable result: {error}") from None
        if not (folder / store.ERROR).exists():
            try:
                outcome = store.read(folder / store.OUTCOME, Outcome)
            except InputError as error:
                raise HostError(f"    {error}") from None
            if outcome.cell != cell:
                raise HostError("    it sent the result of another cell")
            store.write(folder / store.OUTCOME, msgspec.structs.replace(outcome, host=self.name))

    def _play(self, playbook: str, cancel: threading.Event | None, **variables: str) -> None:
        import ansible_runner  # slow to load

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
                    raise HostError(tail(_cause(list(runner.events)) or output.read(), 10))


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
