"""`record`, `trace import` and `profiles import`, with a timed swtpm in place of a real TPM."""

import json
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from swtpm_timing import profiles, testing, traces
from swtpm_timing.errors import Error
from swtpm_timing.guests import machines
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.profiles import toml_writer
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.virt.lab import temporary_lab
from tools.bench import long_traces
from tools.bench.long_traces import CHIP
from tools.bench.result import Result

COMMAND = str(Path(sys.executable).with_name("swtpm-timing"))
SEAL = """
    tpm2_createprimary -Q -G ecc -c parent; tpm2_createpolicy -Q --policy-pcr -l sha256:7 -L policy
    echo a-secret-word | tpm2_create -Q -C parent -L policy -i - -u public -r private
    tpm2_load -Q -C parent -u public -r private -c sealed
    tpm2_unseal -c sealed -p pcr:sha256:7 -o opened
"""
SIGN = """
    tpm2_createprimary -Q -G ecc -c parent; tpm2_create -Q -C parent -G ecc -u public -r private
    tpm2_load -Q -C parent -u public -r private -c key
    for _ in 1 2 3; do tpm2_sign -c key -o signed public; done; tpm2_pcrread -Q sha256:0
"""
_NEEDED = ("swtpm_timing*", "click", "msgspec", "tabulate", "cryptography", "_cffi*", "typing_ext*")
_ROUND_TRIPS = """python3 -c '
import os, statistics, time
tpm, times = os.open("/dev/tpmrm0", os.O_RDWR), []
for _ in range(3000):
    start = time.perf_counter()
    os.write(tpm, bytes.fromhex("80010000000c0000017b0004")); os.read(tpm, 99)
    times.append(time.perf_counter() - start)
print(statistics.median(times) * 1000, file=open("ms", "w"))'
"""


def run() -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trace, own, _ = recorded(CHIP, SEAL, folder)
        results = _agreement("recorded", trace, own.charged_ms)
        pcap = "export TPM2TOOLS_TCTI=pcap:$TPM2TOOLS_TCTI TCTI_PCAP_FILE=capture"
        own_ms = _summary(CHIP, f"{pcap}{SEAL}", "delay", folder)["charged_ms"]
        _say("trace", "import", "capture", "-o", "imported", cwd=folder)
        results += _agreement("captured", folder / "imported", own_ms)

        results += _agreement("guest's recorded", *_in_guest(folder))

        trace, _, _ = recorded(slow := slow_swaps(folder), SEAL, folder)
        _say("profiles", "import", trace, "-o", folder / "mine.toml")
        times = mean_ms(slow, SIGN), mean_ms(str(folder / "mine.toml"), SIGN)
        results.append(_near("another workload, after one correction", *times, 10))

        _summary("instant", _ROUND_TRIPS, "delay", folder)
        plain_ms = float((folder / "ms").read_text())
        recorded("instant", _ROUND_TRIPS, folder)
        ms = float((folder / "ms").read_text())
        results.append(
            Result("a command under record", plain_ms, ms, "ms", "<= +0.2", ms <= plain_ms + 0.2)
        )

        (folder / "capture").unlink()  # The TCTI appends.
        _summary("instant", f"{pcap}; tpm2_getrandom -o random 4", "delay", folder)
        whole = (folder / "capture").read_bytes()
        (folder / "long").write_bytes(whole * 50_000)  # It has two commands.
        few, many = (
            long_traces.timed("trace", "import", folder / one, "-o", folder / f"{one}.jsonl")[1]
            for one in ("capture", "long")
        )
    return [
        *results,
        Result("importing 100,000 commands", few, many, "MiB", "<= +5", many <= few + 5),
    ]


def _in_guest(folder: Path) -> tuple[Path, float]:
    """Record on Linux's own driver. Return the trace, and what the guest's TPM charged."""
    site = sysconfig.get_path("purelib")
    names = [one.name for pattern in _NEEDED for one in Path(site).glob(pattern)]
    package = subprocess.check_output(["tar", "-C", site, "-c", *names])
    chip, settings = profiles.find(CHIP), Settings(options=Options(variance="mean"))
    record = f"python3 -m swtpm_timing record --trace trace -- sh -ec {shlex.quote(SEAL)}"
    with temporary_lab() as lab:
        made_as = machines.made_as(chip, settings)
        state = runner.prepare(lab, definition.find("sealed-storage"), "2.0", made_as=made_as)
        with (
            machines.timing_in(lab, chip, settings) as timing,
            machines.restored(lab, state["guest"], timing) as guest,
        ):
            guest.run(f"tar -x && {record}", package)
            (trace := folder / "of-guest.jsonl").write_bytes(guest.read("trace"))
            assert guest.trace
            own = dropwhile(lambda one: one.command != "TPM2_GetRandom", traces.read(guest.trace))
            return trace, traces.summarize(own).charged_ms


def slow_swaps(folder: Path) -> str:
    """Write the profile of a chip that no shipped one resembles, and return its path."""
    chip = profiles.find(CHIP)
    slow = {
        key: replace(one, cost=replace(one.cost, time_ms=3 * one.cost.time_ms, quantiles_ms={}))
        for key, one in chip.commands.items()
        if key[0] in ("TPM2_ContextLoad", "TPM2_ContextSave")
    }
    changed = replace(chip, name="slow-swaps", parent=chip, commands={**chip.commands, **slow})
    (path := folder.absolute() / "slow-swaps.toml").write_text(toml_writer.dumps(changed))
    return str(path)


def recorded(chip: str, script: str, folder: Path) -> tuple[Path, traces.Summary, str]:
    """Record a script on a stand-in. Return the trace, the stand-in's own, and what was printed."""
    trace = folder.absolute() / "recorded.jsonl"
    with testing.tpm(
        testing.Request.of(chip, {"mode": "delay", "variance": "mean"}, folder)
    ) as tpm:
        device = tpm.data_socket.with_name("dev") / "tpmrm0"
        shown = _say(
            "record", "--device", device, "--trace", trace, "--", "sh", "-ec", script, cwd=folder
        )
        # The first commands only name the chip.
        start = next(iter(traces.read(trace))).time
        return trace, traces.summarize(one for one in tpm.records() if one.time >= start), shown


def mean_ms(chip: str, script: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        chip = str(Path(chip).absolute()) if "/" in chip else chip
        return _summary(chip, script, "account", Path(folder))["expected_ms"]


def priced_ms(trace: Path, chip: str) -> float:
    other = trace.with_name("repriced.jsonl")
    _say("trace", "reprice", trace, "--profile", chip, "-o", other)
    return traces.summarize(traces.read(other)).expected_ms


def _agreement(kind: str, trace: Path, own_ms: float) -> list[Result]:
    results = [_near(f"a {kind} total", own_ms, traces.summarize(traces.read(trace)).charged_ms, 5)]
    for chip in ("nuvoton-npct75x", "stmicro-st33"):
        results.append(
            _near(f"repriced on {chip}", mean_ms(chip, SEAL), priced_ms(trace, chip), 10)
        )
    return results


def _near(name: str, true_ms: float, ms: float, percent: int) -> Result:
    return Result(name, true_ms, ms, "ms", f"± {percent}%", abs(ms / true_ms - 1) <= percent / 100)


def _summary(chip: str, script: str, mode: str, folder: Path) -> dict[str, float]:
    flags = ("--tpm", "--profile", chip, "--mode", mode, "--variance", "mean", "--json", "summary")
    _say("exec", *flags, "--", "sh", "-ec", script, cwd=folder)
    return dict(json.loads((folder / "summary").read_text()))


def _say(*arguments: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(
        [COMMAND, *arguments], cwd=cwd, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise Error(done.stderr)
    return done.stderr
