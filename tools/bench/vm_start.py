"""`virsh start` of a diskless VM, and the memory of all its processes, timed and untimed."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from swtpm_timing.cli.output import warn
from swtpm_timing.guests.guest import virsh
from swtpm_timing.launch.settings import Settings
from swtpm_timing.virt import layout, metadata
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.host import probe
from swtpm_timing.virt.lab import Lab, temporary_lab
from tools.bench.result import Result

_PROFILE = "infineon-slb9670"
_ROUNDS = 15
_VMS = 4
_MAX_RATIO = 1.25
_MAX_MORE_MIB = 1
_SETTLE_S = 1


def run() -> list[Result]:
    if os.geteuid() != 0:
        warn("left out, because it needs root for a lab: use `sudo ./run bench vm_start`")
        return []
    with temporary_lab() as lab, contextlib.ExitStack() as stack:
        untimed = [_define(stack, lab, f"untimed-{n}", None) for n in range(_VMS)]
        timed = [_define(stack, lab, f"timed-{n}", Settings(_PROFILE)) for n in range(_VMS)]
        _start_ms(lab, untimed[0])  # libvirt probes QEMU once.
        rounds = []
        for _ in range(_ROUNDS):
            shutil.rmtree(layout.under(lab.root, layout.RUN) / ".compiled", ignore_errors=True)
            rounds.append([_start_ms(lab, vm) for vm in (untimed[0], timed[0], timed[0])])
        stock_ms, first_ms, later_ms = map(median, zip(*rounds, strict=True))
        stock_mib, timed_mib = (_mib_for_each(lab, vms) for vms in (untimed, timed))
    is_quick, is_small = later_ms <= _MAX_RATIO * stock_ms, timed_mib <= stock_mib + _MAX_MORE_MIB
    return [
        Result("virsh start", stock_ms, later_ms, "ms", f"<= {_MAX_RATIO} x stock", is_quick),
        Result("virsh start, first with these settings", stock_ms, first_ms, "ms", "none", True),
        Result(
            "private memory of a VM's processes",
            stock_mib,
            timed_mib,
            "MiB",
            f"<= stock + {_MAX_MORE_MIB}",
            is_small,
        ),
    ]


def _define(stack: contextlib.ExitStack, lab: Lab, name: str, settings: Settings | None) -> str:
    timing = metadata.element(settings) if settings else None
    xml = stack.enter_context(probe.definition(name, "2.0", timing, lab.root))
    with connect(lab.uri) as daemon:
        daemon.defineXML(ElementTree.tostring(xml, encoding="unicode"))
    return name


def _start_ms(lab: Lab, name: str) -> float:
    began = time.monotonic()
    virsh(lab.uri, "start", name)
    elapsed_ms = (time.monotonic() - began) * 1000
    time.sleep(_SETTLE_S / 4)
    virsh(lab.uri, "destroy", name)
    return elapsed_ms


def _mib_for_each(lab: Lab, names: list[str]) -> float:
    """Count every process that appears in the lab while these VMs are started."""
    before = set((lab.root / "proc").glob("[0-9]*"))
    for name in names:
        virsh(lab.uri, "start", name, "--paused")
    time.sleep(_SETTLE_S)
    kib = sum(map(_private_kib, set((lab.root / "proc").glob("[0-9]*")) - before))
    for name in names:
        virsh(lab.uri, "destroy", name)
    return kib / 1024 / len(names)


def _private_kib(process: Path) -> int:
    sizes = re.findall(r"^Private_\w+: +(\d+)", (process / "smaps_rollup").read_text(), re.M)
    return sum(map(int, sizes))
