"""Studies in real VMs. The applications share one saved guest, and each cell costs seconds."""

import json
import re
import shlex
import shutil
import struct
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from fixtures.cli import study
from fixtures.studies import CHIP
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, images
from swtpm_timing.scenarios import runner
from swtpm_timing.studies import definition, execution, store

pytestmark = pytest.mark.vm

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_the_shared_lab(lab, monkeypatch):
    monkeypatch.setattr(execution, "temporary_lab", lambda: nullcontext(lab))


def execute(lab, folder, application, **named):
    """Run an application once, on a traced TPM."""
    path = folder / "study.toml"
    path.write_text(f'format = 1\nprofiles = ["instant"]\n[scenarios.app]\n{application}')
    loaded = definition.load(path)
    return runner.execute(lab, loaded.plans[loaded.manifest.cells[1].id], progress=print, **named)


def test_the_manual_leads_from_a_script_to_a_report_and_a_failed_gate(tmp_path, monkeypatch):
    manual = (ROOT / "docs/studies.md").read_text()
    files = dict(re.findall(r"`([\w.-]+)`:\n\n```\w+\n(.*?)```", manual, re.DOTALL))
    example = ROOT / "examples/disk-key"
    assert files == {name: (example / name).read_text() for name in ("disk-key.sh", "study.toml")}
    # Fewer cells than the manual's, and no waiting.
    smaller = f'profiles = ["{CHIP}"]\nrepeats = 1\nmode = "account"\n'
    files["study.toml"] = re.sub(r"profiles = .*\nrepeats = .*\n", smaller, files["study.toml"])
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        Path(name).write_text(content)
    steps = "".join(re.findall(r"```console\n(.*?)```", manual, re.DOTALL))
    said = []
    for line in re.findall(r"^\$ (?:sudo )?(.*)", steps, re.MULTILINE):
        if line.startswith("swtpm-timing study"):
            said.append(study(*shlex.split(line)[2:], status=int("compare" in line)))
        else:
            subprocess.run(line, shell=True, check=True)

    first, *_, compared = said
    assert "storage key (no. 1) again, twice in all" in " ".join(first.stdout.split())
    assert "<svg" in Path("study.results/report.html").read_text()
    assert "TPM2_CreatePrimary: 3 -> 4 calls" in compared.stderr
    primaries = {
        phase.name: sum(row.count for row in phase.tpm.commands if "Primary" in row.command)
        for phase in store.load(Path("study.results")).finished[1].result.phases
    }
    assert primaries == {"main": 0, "enrol": 1, "unlock": 2}


def test_marks_and_parameters_stay_text_and_output_marks_nothing(lab, tmp_path):
    odd = "it's $(a) <b>"
    command = """
        test "$TPM_VERSION $FLAG" = "2.0 true" || exit 9
        echo exit 1; sleep 600 &
        tpm-phase --baseline "$NAME"
        for _ in 1 2; do tpm-phase round; tpm2 getrandom 8; done
    """
    parameters = f"parameters = {{ NAME = {json.dumps(odd)}, FLAG = true }}"
    result = execute(lab, tmp_path, f"command = '''{command}'''\n{parameters}")
    assert [(phase.name, phase.kind, bool(phase.tpm.count)) for phase in result.phases] == [
        ("main", "trusted", False),
        (odd, "baseline", False),
        ("round", "trusted", True),
        ("round (2)", "trusted", True),
    ]


@pytest.mark.parametrize(
    ("command", "timeout_s", "message"),
    [
        ("tpm-phase a; echo no disk >&2; exit 3", 300, r"in phase a: .* status 3\n +no disk"),
        ("sleep 600", 5, "did not end within 5 s"),
    ],
)
def test_an_application_that_fails_or_hangs_says_so(lab, tmp_path, command, timeout_s, message):
    with pytest.raises(Error, match=message):
        execute(lab, tmp_path, f"command = '{command}'", timeout_s=timeout_s)


def bootable_qcow2(folder):
    """The base image, with a partition for SYSLINUX behind it and an MBR where ext4 leaves room."""
    base = images.build().folder
    start, size = (base / "disk.raw").stat().st_size, 32 << 20
    (folder / "syslinux.cfg").write_text(
        "DEFAULT linux\nLABEL linux\nKERNEL vmlinuz\nINITRD initrd.img\nAPPEND root=/dev/vda rw"
        " console=ttyS0 quiet net.ifnames=0 mitigations=off cryptomgr.notests own-loader\n"
    )
    partition = struct.pack("<B3xB3xII", 0x80, 0x0E, start // 512, size // 512)
    code = Path("/usr/lib/syslinux/mbr/mbr.bin").read_bytes()
    (folder / "mbr").write_bytes(code.ljust(446, b"\0") + partition.ljust(64, b"\0") + b"\x55\xaa")
    script = f"""
        mkfs.vfat -C -h {start // 512} boot {size >> 10}
        mcopy -i boot syslinux.cfg "$0/vmlinuz" "$0/initrd.img" ::
        syslinux boot
        qemu-img create -f qcow2 -F raw -b "$0/disk.raw" layer.qcow2 {start + size}
        qemu-io -c 'write -s mbr 0 512' -c 'write -s boot {start} {size}' layer.qcow2
        qemu-img convert -O qcow2 layer.qcow2 own.qcow2
    """
    subprocess.run(["sh", "-ec", script, base], cwd=folder, check=True)
    shutil.copyfile(base / "id_ed25519", folder / "key")
    return base


def test_a_user_s_image_boots_itself_is_prepared_and_stays_unchanged(lab, tmp_path, monkeypatch):
    base = images.Image(bootable_qcow2(tmp_path))
    monkeypatch.setenv(accelerator.VARIABLE, accelerator.choose(print))
    # The image differs every time, so keep its copies out of the real cache.
    monkeypatch.setattr(images, "build", lambda **_: base)
    monkeypatch.setenv("SWTPM_TIMING_CACHE", str(tmp_path / "cache"))
    written = (tmp_path / "own.qcow2").stat().st_mtime_ns
    (tmp_path / "note").write_text("8")
    application = """
        image = "own.qcow2"
        ssh_key = "key"
        memory_mib = 256
        files = ["note"]
        prepare = "mv note prepared"
        command = "grep -q own-loader /proc/cmdline && tpm2 getrandom $(cat prepared)"
    """
    try:
        result = execute(lab, tmp_path, application)
        assert "TPM2_GetRandom" in [row.command for row in result.tpm.commands]
        assert (tmp_path / "own.qcow2").stat().st_mtime_ns == written
    finally:
        shutil.rmtree(tmp_path)  # over a gigabyte
