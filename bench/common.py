"""What several benchmarks need."""

from dataclasses import replace

from swtpm_timing import profiles
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm.wire import frame, u16

GET_RANDOM = frame(0x8001, 0x17B, u16(32))


def flat_profile(time_ms: float) -> Profile:
    """Return a profile under which every command takes this long."""
    instant = profiles.find("instant")
    command = replace(instant.costs["command"], time_ms=time_ms)
    return replace(instant, costs={**instant.costs, "command": command})
