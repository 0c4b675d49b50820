"""What several benchmarks need."""

from dataclasses import replace

from swtpm_timing import profiles
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import CommandTime, Profile
from swtpm_timing.tpm.wire import frame, u16

GET_RANDOM = frame(0x8001, 0x17B, u16(32))


def get_random_takes(time_ms: float) -> Profile:
    """Return a profile under which no other command takes any time."""
    instant = profiles.find("instant")
    work = Work("TPM2_GetRandom", len(GET_RANDOM), 44, {})
    time = CommandTime(work, replace(instant.costs["command"], time_ms=time_ms))
    return replace(instant, commands={time.key: time})


def flat_profile(time_ms: float) -> Profile:
    """Return a profile under which every command takes this long."""
    instant = profiles.find("instant")
    command = replace(instant.costs["command"], time_ms=time_ms)
    return replace(instant, costs={**instant.costs, "command": command})
