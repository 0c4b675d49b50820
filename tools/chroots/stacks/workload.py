"""One wide run of commands on a stack, as named steps with the trace lines of each."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing.errors import Error
from swtpm_timing.measuring.workloads import CATALOGUE, set_up
from swtpm_timing.measuring.workloads.tpm12_steps import CATALOGUE_12
from swtpm_timing.tpm.connection import SocketConnection
from swtpm_timing.tpm.swtpm import Swtpm
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.tpm.tpm12 import Tpm12, Usage
from swtpm_timing.tpm.wire import TpmError
from swtpm_timing.traces import Record
from tools.chroots.stacks.stack import Stack

Steps = dict[str, list[Record]]


@dataclass(frozen=True)
class Part:
    """The commands of one new TPM. `take` yields each step's name when it has taken the step."""

    tpm_version: str
    profile: str
    take: Callable[[Swtpm], Iterator[str]]

    def run(self, stack: Stack) -> Steps:
        with stack.started(self.tpm_version, profiles.find(self.profile)) as running:
            trace = running.folder / "trace.jsonl"
            ends = {name: trace.read_bytes().count(b"\n") - 1 for name in self.take(running)}
            records = running.records()
        spans = pairwise([0, *ends.values()])
        return {name: records[start:end] for name, (start, end) in zip(ends, spans, strict=True)}


_TOOLS = Path(__file__).with_name("tools.txt")
_TPM_ORD_SELF_TEST_FULL = 0x50
_FIRST_OBJECT, _FIRST_LOADED_SESSION = 0x80000000, 0x02000000


def _catalogue(running: Swtpm) -> Iterator[str]:
    prepare = set_up(running.connection, "2.0")
    for test in CATALOGUE:
        # What one libtpms cannot do, the other must refuse alike.
        with suppress(TpmError), prepare(test) as step:
            step()
        yield str(test)


def _catalogue_12(running: Swtpm) -> Iterator[str]:
    tpm = Tpm12(running.connection)
    prepare = set_up(running.connection, "1.2")
    yield "an owner and keys"
    for test in CATALOGUE_12:
        with prepare(test) as step:
            step()
        yield str(test)
    for bits in (512, 1024):
        tpm.sign(tpm.load_key(tpm.create_wrap_key(Usage.SIGNING, bits)), bytes(20))
        yield f"a key of {bits} bits"
    tpm.call(_TPM_ORD_SELF_TEST_FULL)
    yield "TPM_SelfTestFull"


def _tools(running: Swtpm) -> Iterator[str]:
    running.connection.close()
    (running.folder / "message").write_bytes(bytes(range(32)))
    (running.folder / "long").write_bytes(bytes(5000))
    for number, line in enumerate(_TOOLS.read_text().splitlines(), 1):
        for key in ("rsa", "ecc") if line.startswith("each ") else ("",):
            if line and not line.startswith("#"):
                command = f"tpm2_{line.removeprefix('each ').replace('KEY', key)}"
                _run_tool(running, command)
                _flush(running)
                yield f"{_TOOLS.name}:{number} {command}"


def _flush(running: Swtpm) -> None:
    """Do what a resource manager does when its client ends."""
    with closing(SocketConnection(running.data_socket)) as connection:
        tpm = Tpm2(connection)
        for handle in tpm.handles(_FIRST_OBJECT) + tpm.handles(_FIRST_LOADED_SESSION):
            tpm.flush(handle)


def _run_tool(running: Swtpm, command: str) -> None:
    """NAME:FILE stands for the file's bytes in hexadecimal."""
    command = re.sub(r"NAME:(\S+)", lambda m: (running.folder / m[1]).read_bytes().hex(), command)
    done = subprocess.run(
        command.split(),
        cwd=running.folder,
        env=os.environ | {"TPM2TOOLS_TCTI": f"swtpm:path={running.data_socket}"},
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise Error(f"{command} failed: {done.stderr.decode(errors='replace')}")


PARTS = (
    Part("1.2", "infineon-1.2", _catalogue_12),
    Part("2.0", "infineon-slb9670", _catalogue),
    Part("2.0", "infineon-slb9670", _tools),
)
