"""`virsh destroy` while the VM's firmware waits for a command of 60 s."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import libvirt

from swtpm_timing import traces
from swtpm_timing.cli.output import warn
from swtpm_timing.errors import Error
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.virt import metadata
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.host import probe
from swtpm_timing.virt.lab import Lab, temporary_lab
from swtpm_timing.virt.layout import VmFiles
from tools.bench.result import Result

COMMAND_MS = 60_000
_TARGET_S = 3


def run() -> list[Result]:
    if os.geteuid() != 0:
        warn("left out, because it needs root for a lab: use `sudo ./run bench destroy`")
        return []
    with temporary_lab() as lab:
        with _running(lab, None) as (domain, _):
            time.sleep(1)
            stock_s = _destroy(lab, domain)
        timed_s, _ = during_a_long_command(lab)
    name = "virsh destroy during a 60 s command"
    return [Result(name, stock_s, timed_s, "s", f"<= {_TARGET_S}", timed_s <= _TARGET_S)]


def during_a_long_command(lab: Lab) -> tuple[float, traces.Record]:
    """Return the seconds that `virsh destroy` took, and the command that it cut short."""
    _, first = _first_command(lab, Options(variance="mean"))
    return _first_command(lab, Options(variance="mean", scale=COMMAND_MS / first.charged_ms))


def _first_command(lab: Lab, options: Options) -> tuple[float, traces.Record]:
    # A command is traced only when it ends, so one cannot wait for it to begin. On a busy host the
    # firmware may not have sent it yet: then the trace stays empty, and the next try waits longer.
    for pause_s in (1, 4, 16):
        with _running(lab, metadata.element(Settings("infineon-1.2", options, True))) as (
            domain,
            trace,
        ):
            time.sleep(pause_s)
            seconds = _destroy(lab, domain)
        for record in traces.read(trace):
            return seconds, record
    raise Error("the VM's firmware sent its TPM no command")


@contextlib.contextmanager
def _running(
    lab: Lab, timing: ElementTree.Element | None
) -> Iterator[tuple[libvirt.virDomain, Path]]:
    with probe.definition("doomed", "1.2", timing, lab.root) as xml, connect(lab.uri) as daemon:
        text = ElementTree.tostring(xml, encoding="unicode")
        domain = daemon.createXML(text, libvirt.VIR_DOMAIN_START_AUTODESTROY)
        yield domain, VmFiles.system(domain.UUIDString(), lab.root).trace


def _destroy(lab: Lab, domain: libvirt.virDomain) -> float:
    began = time.monotonic()
    subprocess.run(
        ["virsh", "-c", lab.uri, "destroy", domain.name()], check=True, stdout=subprocess.DEVNULL
    )
    return time.monotonic() - began
