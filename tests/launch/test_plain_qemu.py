"""QEMU without libvirt, under `exec`."""

import json
from pathlib import Path

import pytest

from fixtures.cli import cli
from swtpm_timing import traces
from swtpm_timing.guests import images

pytestmark = pytest.mark.vm

BOOT = """
    swtpm socket --tpm2 --tpmstate dir=. --ctrl type=unixio,path=tpm --daemon --terminate
    chmod 777 tpm; install -m 644 "$0" kernel
    setpriv --reuid=65534 --regid=65534 --clear-groups \
        qemu-system-x86_64 -accel tcg -m 256 -nodefaults -display none -no-reboot \
        -chardev socket,id=c,path=tpm -tpmdev emulator,id=t,chardev=c -device tpm-tis,tpmdev=t \
        -kernel kernel -append 'panic=-1 cryptomgr.notests'
"""


def test_firmware_is_told_from_linux_and_the_bus_is_taken_off(open_folder, monkeypatch):
    monkeypatch.chdir(open_folder)
    flags = ("--profile", "infineon-slb9670", "--trace", "trace", "--json", "summary")
    shown = cli("exec", *flags, "--", "sh", "-ec", BOOT, images.build().folder / "vmlinuz").stderr
    firmware, linux = json.loads(Path("summary").read_text())["phases"]
    assert (firmware["name"], linux["name"]) == (
        "firmware and boot loader",
        "kernel and user space",
    )
    assert min(firmware["tpm"]["count"], linux["tpm"]["count"]) > 5
    assert "Ask once" not in shown
    assert min(one.delivered_ms - one.charged_ms for one in traces.read("trace")) < 0
