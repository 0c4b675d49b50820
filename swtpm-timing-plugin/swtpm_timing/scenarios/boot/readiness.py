"""When a boot is over."""

import re
import shlex
import time
from dataclasses import dataclass

from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest
from swtpm_timing.guests.ssh import CommandFailed

KINDS = ("target", "command", "console")

_AWAIT_TARGET = """
[ "$(systemctl show --value -p LoadState -- "$1")" = loaded ] || {
    echo "the guest has no unit $1" >&2
    exit 1
}
until systemctl is-active --quiet -- "$1"; do
    case $(systemctl is-system-running) in running | degraded | maintenance)
        systemctl is-active --quiet -- "$1" && break
        echo "the boot is over, and did not start $1" >&2
        exit 1
    esac
    sleep 2
done
systemctl show --value -p ActiveEnterTimestampMonotonic -- "$1"
"""
_AWAIT_COMMAND = """
until sh -c "$1" >/dev/null 2>&1; do sleep 0.2; done
read -r up _ </proc/uptime
echo "${up%.*}${up#*.}0000"
"""


@dataclass(frozen=True)
class Ready:
    """A systemd `target` is active, a `command` succeeds, or the `console` shows a text."""

    kind: str = "target"
    value: str = "default.target"

    def await_on_console(self, guest: Guest) -> float | None:
        """Return the host's time at which the guest was ready, unless it is to be asked."""
        if self.kind != "console":
            return None
        guest.wait_for_console(re.escape(self.value))
        return time.time()

    def await_in_guest(self, guest: Guest) -> float:
        """Return the guest's time at which it was ready."""
        script = _AWAIT_TARGET if self.kind == "target" else _AWAIT_COMMAND
        try:
            return int(guest.run(f"set -- {shlex.quote(self.value)}{script}")[:20]) / 1e6
        except CommandFailed as error:
            raise Error(f"the guest did not get ready:\n{tail(error.stderr)}") from None
        except (Error, ValueError):
            raise Error(f"the guest did not get ready by the {self.kind} {self.value}") from None

    def boot(self, guest: Guest) -> None:
        """Boot a guest without measuring anything."""
        guest.start()
        is_ready = self.await_on_console(guest)
        if guest.hardware.image.user:
            guest.wait_for_boot()
        if not is_ready and self.kind == "target":  # `prepare` may be what a command waits for
            self.await_in_guest(guest)
