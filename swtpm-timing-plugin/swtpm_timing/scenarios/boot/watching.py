"""Powers a guest on, and gathers what can be known of its boot."""

import shlex
import time
import warnings

from swtpm_timing import traces
from swtpm_timing.guests.guest import Guest
from swtpm_timing.scenarios.boot import boot_log, clock
from swtpm_timing.scenarios.boot.phases import Boot
from swtpm_timing.scenarios.boot.readiness import Ready


def watch(guest: Guest, ready: Ready) -> Boot:
    start = time.time()
    guest.start()
    ready_at = ready.await_on_console(guest)
    if ready_at and not guest.hardware.image.user:
        return Boot(_records(guest), start, ready_at, time.time())
    guest.log_in()
    guest.run("true")  # says why, if sudo refuses
    first = clock.read(guest)
    ready_s = 0.0 if ready_at else ready.await_in_guest(guest)
    log = boot_log.read(guest) if guest.trace else boot_log.BootLog()
    lined_up = clock.Clock.of(first, clock.read(guest))
    target = None
    if ready.kind == "target":  # The journal knows it by its own name, and not by an alias.
        target = guest.run(f"systemctl show --value -p Id -- {shlex.quote(ready.value)}").strip()
    end = time.time()
    ready_at = min(max(ready_at or lined_up.zero + ready_s, start), end)
    return Boot(_records(guest), start, ready_at, end, lined_up, log, target)


def _records(guest: Guest) -> list[traces.Record]:
    with warnings.catch_warnings(action="ignore"):  # A line may be half written.
        return list(traces.read(guest.trace)) if guest.trace else []
