"""`record`, `trace import` and `profiles import`. A timed swtpm stands in for the real TPM."""

import io
import json
import random
import struct
import tracemalloc
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

from fixtures.cli import cli
from fixtures.programs import CHIP, on
from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import recording
from tools.bench.recording import SEAL, SIGN, mean_ms, priced_ms, recorded, slow_swaps

pytestmark = pytest.mark.usefixtures("in_own_folder")

SECRET = b"a-secret-word"  # SEAL seals it


def capture(script):
    on(CHIP, f"export TPM2TOOLS_TCTI=pcap:$TPM2TOOLS_TCTI TCTI_PCAP_FILE=capture\n{script}")
    return Path("capture")


def assert_reprices(trace, script):
    for chip in ("nuvoton-npct75x", "stmicro-st33"):
        assert priced_ms(trace, chip) == pytest.approx(mean_ms(chip, script), rel=0.1), chip


@pytest.mark.parametrize("is_go", [False, True])
def test_a_recorded_program_has_the_real_times_and_can_be_repriced(go_program, is_go):
    script = str(go_program) if is_go else SEAL
    trace, own, shown = recorded("intel-ptt", script, Path())
    assert traces.summarize(traces.read(trace)).charged_ms >= 0.9 * own.charged_ms
    assert {one.basis for one in traces.read(trace)} == {"measured"}
    assert "intel-ptt" in traces.read(trace).header["profile"]
    assert "profile ms" in shown
    assert SECRET not in trace.read_bytes()
    assert trace.stat().st_mode & 0o077 == 0
    assert_reprices(trace, script)
    cli("trace", "check", trace, "--profile", CHIP)


def test_one_recording_corrects_a_profile():
    trace, _, _ = recorded(slow_swaps(Path()), SEAL, Path())
    cli("profiles", "import", trace, "-o", "mine.toml")
    assert profiles.load("mine.toml").parent.model == profiles.load(CHIP).model
    assert mean_ms("./mine.toml", SIGN) >= 0.9 * mean_ms("./slow-swaps.toml", SIGN)


def test_a_capture_of_several_processes_becomes_a_trace_without_its_secrets():
    assert SECRET in capture(SEAL).read_bytes()
    cli("trace", "import", "capture", "-o", "imported")
    assert SECRET not in Path("imported").read_bytes()
    assert "TPM2_Unseal" in [one.command for one in traces.read("imported")]
    assert_reprices(Path("imported"), SEAL)


def test_a_capture_that_is_cut_off_gives_what_it_has_and_no_gate_passes_on_it():
    Path("cut").write_bytes(capture(SIGN).read_bytes()[:-30])
    assert "cut off" in cli("trace", "import", "cut", "-o", "imported").stderr
    assert json.loads(cli("trace", "summary", "imported", "--json").stdout)["count"] > 10
    cli("study", "compare", "imported", "imported", status=1)


def test_a_damaged_capture_is_read_or_refused():
    whole, chance = capture(SEAL).read_bytes(), random.Random(1)
    for _ in range(40):
        damaged = bytearray(whole)
        for _ in range(chance.choice((1, 10, 200))):
            damaged[chance.randrange(len(whole))] = chance.choice((0, 1, 0x80, 0xFF))
        Path("damaged").write_bytes(damaged)
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            with Path("imported").open("w") as file:
                recording.import_capture(Path("damaged"), file)
            assert traces.summarize(traces.read("imported")).count


def test_an_oversized_block_is_refused():
    whole = capture("tpm2_getrandom -o random 4").read_bytes()
    Path("huge").write_bytes(whole + struct.pack("<II", 6, 1 << 30) + bytes(100))
    assert "64 KiB" in cli("trace", "import", "huge", "-o", "out", status=2).stderr
    assert not Path("out").exists()


def test_memory_does_not_grow_with_a_capture():
    class Nowhere(io.StringIO):
        write = staticmethod(len)

    whole, peaks = capture("tpm2_getrandom -o random 4").read_bytes(), []
    for copies in (1, 10, 1000):
        Path("long").write_bytes(whole * copies)
        tracemalloc.start()
        with warnings.catch_warnings(action="ignore"):
            recording.import_capture(Path("long"), Nowhere())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + (1 << 20)


def test_a_profile_is_not_made_of_a_profiles_own_times():
    on(CHIP, "tpm2_getrandom -o random 4")
    assert "a profile's own" in cli("profiles", "import", "trace", "-o", "x.toml", status=2).stderr


@pytest.mark.vm  # for root
def test_what_is_made_under_sudo_belongs_to_the_user(monkeypatch):
    monkeypatch.setenv("SUDO_UID", "1234")
    trace, _, _ = recorded("intel-ptt", SIGN, Path())
    cli("profiles", "import", trace, "-o", "mine.toml")
    on(CHIP, "tpm2_pcrreset 16", "--json", "summary", "--trace-dir", "new/traces")
    cli("trace", "export", "trace", "-o", "table")
    made = [trace, *map(Path, ("mine.toml", "summary", "trace", "table", "new"))]
    assert {path.stat().st_uid for path in [*made, *Path("new").rglob("*")]} == {1234}
