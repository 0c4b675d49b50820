"""TPM_Seal and TPM_Unseal as three VMs that run at once see them.

Each guest times write() and read() on /dev/tpm0, so the virtual bus and Linux's driver count.
"""

import os
from statistics import median

from swtpm_timing.cli.output import warn
from swtpm_timing.virt.lab import temporary_lab
from tools.bench import three_vms
from tools.bench.result import Result

PIECES = 15
WITHIN_MS = 3


def run() -> list[Result]:
    if os.geteuid():
        warn("left out the VMs, which need root: sudo ./run bench guests")
        return []
    results = []
    with temporary_lab() as lab, three_vms.running(lab) as guests:
        inside = three_vms.seal_and_unseal(guests, PIECES)
        for name, profile in three_vms.PROFILES.items():
            for command in three_vms.ORDINALS if profile else ():
                charged = [one.charged_ms for one in three_vms.traced(guests[name], command)]
                pairs = zip(inside[name][command], charged, strict=True)
                off_ms = median(inside_ms - charged_ms for inside_ms, charged_ms in pairs)
                results.append(
                    Result(
                        name=f"{command} inside a guest, {profile}, median",
                        stock=median(inside["stock"][command]),
                        timed=median(inside[name][command]),
                        unit="ms",
                        target=f"{median(charged):.1f} +/- {WITHIN_MS}",
                        met=abs(off_ms) <= WITHIN_MS,
                    )
                )
    return results
