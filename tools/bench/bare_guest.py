"""The base image with a shell in place of systemd. It boots in a fraction of the time.

The shell is on a pair of FIFOs that outlive QEMU, so it answers after a restore or a migration.
"""

import os
import re
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing._support.messages import quiet
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, domain, images, machines
from swtpm_timing.guests.guest import TIMEOUT_S, virsh
from swtpm_timing.virt.lab import Lab

# The shell's own first prompt, and the one that it is then given.
_BOOTED = r"\S+# $"
_PROMPT = r"<(\d+)>$"


class BareGuest:
    """A VM with a TPM 2.0. Whoever migrates it sets `lab`."""

    def __init__(self, lab: Lab, xml: Element, folder: Path) -> None:
        self.lab = lab
        self.name = xml.findtext("name", "")
        self.uuid = xml.findtext("uuid", "")
        self.folder = folder
        self._input = os.open(folder / "serial.in", os.O_RDWR)
        self._output = os.open(folder / "serial.out", os.O_RDWR)

    def virsh(self, verb: str, *arguments: str | Path) -> str:
        return virsh(self.lab.uri, verb, self.name, *arguments)

    def wait_for_boot(self) -> None:
        self._read_until(_BOOTED)
        self.run("stty -echo; PS2= PS1='<$?>'; set +m; export PATH TPM2TOOLS_TCTI=device:/dev/tpm0")

    def run(self, command: str) -> str:
        """Run one shell command, which may span lines, and return what it prints."""
        os.write(self._input, f"{command}\n".encode())
        prompt = self._read_until(_PROMPT)
        output = prompt.string[: prompt.start()].replace("\r", "").strip()
        if prompt[1] != "0":
            raise Error(f"`{command}` ended with status {prompt[1]}\n{output}")
        return output

    def close(self) -> None:
        os.close(self._input)
        os.close(self._output)

    def _read_until(self, pattern: str) -> re.Match[str]:
        text, deadline = "", time.monotonic() + TIMEOUT_S
        while not (found := re.search(pattern, text)):
            if not select.select([self._output], [], [], max(0, deadline - time.monotonic()))[0]:
                raise Error(f"{self.name} did not answer within {TIMEOUT_S:g} s:\n{text}")
            text += os.read(self._output, 1 << 16).decode(errors="replace")
        return found


@contextmanager
def running(
    lab: Lab, interface: str, timing: Element | None, secret: str | None = None
) -> Iterator[BareGuest]:
    """Define and boot one with `tpm-tis` or `tpm-crb`. The libvirt `secret` encrypts its TPM."""
    image = images.build()
    arguments = "loglevel=1 TERM=dumb init=/bin/bash -- --noediting --norc"
    hardware = domain.Hardware(f"bare-{interface}", image, "2.0", kernel_arguments=arguments)
    with machines.folder_for(lab, image) as folder:
        xml = machines.unbooted(hardware, accelerator.choose(quiet), folder)
        _adapt(xml, folder, interface, secret)
        if timing is not None:
            SubElement(xml, "metadata").append(timing)
        ElementTree.ElementTree(xml).write(folder / "domain.xml")
        virsh(lab.uri, "define", folder / "domain.xml")
        guest = BareGuest(lab, xml, folder)
        try:
            guest.virsh("start")
            guest.wait_for_boot()
            yield guest
        finally:
            guest.close()
            with suppress(Error):
                guest.virsh("destroy")
            virsh(lab.uri, "undefine", guest.name, "--managed-save", "--snapshots-metadata")


def _adapt(xml: Element, folder: Path, interface: str, secret: str | None) -> None:
    (serial,), (tpm,) = xml.iter("serial"), xml.iter("tpm")
    serial.clear()
    serial.set("type", "pipe")
    SubElement(serial, "source", path=str(folder / "serial"))
    for end in ("in", "out"):
        os.mkfifo(folder / f"serial.{end}")
    tpm.set("model", interface)
    if secret:
        SubElement(tpm[0], "encryption", secret=secret)
