"""The C code under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import struct
import subprocess
from pathlib import Path

import pytest

from fixtures.tpms import exercise_tpm2, exercise_tpm12
from preload.test_persona import REFUSED
from swtpm_timing import profiles
from swtpm_timing._support import paths
from swtpm_timing.launch import compiler
from swtpm_timing.launch.settings import Settings
from swtpm_timing.pricing import OPS
from swtpm_timing.tpm import capabilities, swtpm
from swtpm_timing.tpm.connection import code_of
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.tpm.wire import frame, u16, u32

SOURCE = Path(__file__).parents[3]


def run(*command, **environment):
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr[-5000:]
    return result.stdout + result.stderr


def build(folder, compiler, *targets):
    options = ["-Dtests=true", "-Dwerror=true", "-Db_sanitize=address,undefined"]
    options += ["-Db_lundef=false", "-Dc_args=-fno-sanitize-recover=all"]
    options += ["-Dwheel=true"]  # no man page: Python, which writes it, cannot load such a library
    run("meson", "setup", *options, folder, SOURCE, CC=compiler)
    run("meson", "compile", "-C", folder, *targets)
    return folder


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return build(tmp_path_factory.mktemp("gcc"), "gcc")


@pytest.mark.parametrize("name", ["meter", "price"])
def test_unit_tests(sanitized, name):
    assert "PASSED" in run(sanitized / "tests/preload/unit" / f"test-{name}")


@pytest.mark.parametrize(("version", "exercise"), [("1.2", exercise_tpm12), ("2.0", exercise_tpm2)])
def test_the_whole_plugin_inside_swtpm(sanitized, monkeypatch, version, exercise):
    library = sanitized / "swtpm-timing-plugin/preload" / paths.PRELOAD_LIBRARY.name
    profile = profiles.find("instant")
    runtime = run("gcc", "-print-file-name=libasan.so").strip()
    monkeypatch.setattr(paths, "PRELOAD_LIBRARY", f"{runtime}:{library}")
    # The sanitizer makes system calls that swtpm's filter forbids.
    with swtpm.started(version, profile, arguments=["--seccomp", "action=none"]) as tpm:
        monkeypatch.undo()
        assert str(library) in Path(f"/proc/{tpm.process.pid}/maps").read_text()
        exercise(tpm)
        assert tpm.process.poll() is None, (tpm.folder / "log").read_text()
        assert len(tpm.records()) > 20


def test_a_persona_inside_swtpm(sanitized, monkeypatch):
    library = sanitized / "swtpm-timing-plugin/preload" / paths.PRELOAD_LIBRARY.name
    runtime = run("gcc", "-print-file-name=libasan.so").strip()
    monkeypatch.setattr(paths, "PRELOAD_LIBRARY", f"{runtime}:{library}")
    chip, unfiltered = profiles.find("infineon-slb9670"), ["--seccomp", "action=none"]
    with swtpm.started("2.0", chip, arguments=unfiltered, persona=True, scale=0.0) as tpm:
        for command, rc, _ in REFUSED.values():
            assert code_of(tpm.connection.transmit(command)) == rc
        assert capabilities.persona(Tpm2(tpm.connection), "").has("curves", "p384") is False


def extension_seeds():
    def message(kind, *parts):
        sizes = [len(part) for part in (*parts, b"", b"", b"")[:4]]
        return struct.pack("6I", kind, 0, *sizes) + b"".join(parts)

    blob = b"own" + b"kept" + b"lost" + u32(4) + u32(4) + b"swtpm-timing extension state 1\n\0"
    call = message(3, frame(0x8001, 0x15D, bytes(8)))
    done = message(4, frame(0x8001, 0), b"new", b"newer", bytes(4 * len(OPS)))
    for mode, code in ((4, 1), (5, 0x15D), (7, 0x144)):
        pieces = (blob, frame(0x8001, code, bytes(8)), call, done)
        yield bytes([mode]) + b"".join(u16(len(piece)) + piece for piece in pieces)


def persona_seeds():
    requests = [command for command, _, _ in REFUSED.values() if len(command) < 256]
    requests += [frame(0x8001, 0x17A, u32(kind) + u32(0) + u32(1)) for kind in (0, 2, 5, 6, 8)]
    requests += [frame(0x8001, code, u16(64)) for code in (0x13C, 0x142, 0x17B)]
    response = frame(0x8001, 0, bytes(5) + u32(2) + u16(0xB) + bytes(6) + u32(0x129) + bytes(4))
    return [bytes([8, len(request)]) + request + response for request in requests]


def test_a_short_seeded_run_of_the_fuzzer(tmp_path):
    """FUZZ_SECONDS=600 makes it a long one."""
    fuzzer = build(tmp_path / "clang", "clang", "fuzz") / "tests/preload/unit/fuzz"
    text = compiler.compile_settings(profiles.find("infineon-1.2"), Settings())
    seeds = [b"\2" + f"{line}\n".encode() for line in text.splitlines()[1::4]]
    seeds += [b"\2rule X a measured -1 0 1 1 5 2 0 0.5 1 2\n", b"\3" + text[:300].encode()]
    seeds.append(b"\2fault * 1000 retry 2 0.5\nfault * 0 none 0 1 1024 500\n")
    for code in (0xE7, 0x131, 0x153, 0x15D, 0x177, 0x17D):
        request = frame(0x8002, code, u32(0x40000001) + u32(0) + u16(0) + u16(16) + bytes(16))
        seeds.append(bytes([code > 0x100]) + request + frame(0x8002, 0, bytes(28)))
    seeds += [*extension_seeds(), *persona_seeds()]
    seeds += [b"\2list curves only 2 3 16\n", b"\2limit 300 768\nidentity 261 1\n"]
    (tmp_path / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (tmp_path / "corpus" / str(number)).write_bytes(seed)
    seconds = os.environ.get("FUZZ_SECONDS")
    limit = f"-max_total_time={seconds}" if seconds else "-runs=30000"
    flags = ["-seed=1", limit, "-max_len=1000", f"-artifact_prefix={tmp_path}/"]
    # clang 14's sanitizer cannot start where the kernel randomises 32 bits of each address.
    output = run("setarch", "--addr-no-randomize", fuzzer, *flags, tmp_path / "corpus")
    assert "\nDone " in output
    print(output.splitlines()[-1])
