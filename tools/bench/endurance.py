"""A long wait, and a million commands."""

from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm import swtpm
from tools.bench.common import GET_RANDOM, flat_profile
from tools.bench.overhead import resident_mib
from tools.bench.result import Result

_WAIT_MS = 5000.0
_COMMANDS = 1_000_000


def run() -> list[Result]:
    share = _percent_of_a_core()
    stock_mib, grown_mib = _growth_mib(None), _growth_mib(profiles.find("infineon-slb9670"))
    return [
        Result("CPU while waiting", None, share, "% of a core", "< 1", share < 1),
        Result("growth in a million commands", stock_mib, grown_mib, "MiB", "0", grown_mib <= 0),
    ]


def _percent_of_a_core() -> float:
    with swtpm.started("2.0", flat_profile(_WAIT_MS)) as tpm:
        tpm.connection.transmit(GET_RANDOM)  # it also waits for TPM2_Startup
        before_ns = _cpu_ns(tpm)
        tpm.connection.transmit(GET_RANDOM)
        return 100 * (_cpu_ns(tpm) - before_ns) / 1e6 / tpm.connection.last_ms


def _cpu_ns(tpm: swtpm.Swtpm) -> int:
    return int(Path(f"/proc/{tpm.process.pid}/schedstat").read_text().split()[0])


def _growth_mib(profile: Profile | None) -> float:
    with swtpm.started("2.0", profile, Options(mode="account")) as tpm:
        sizes_mib = []
        for count in (_COMMANDS // 100, _COMMANDS):
            for _ in range(count):
                tpm.connection.transmit(GET_RANDOM)
            sizes_mib.append(resident_mib(tpm))
    return sizes_mib[1] - sizes_mib[0]
