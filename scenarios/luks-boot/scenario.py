"""A measured boot as systemd does it: the TPM unlocks the root file system in the initrd."""

from swtpm_timing.errors import Refused
from swtpm_timing.scenarios.run import Run

# Without Secure Boot, a boot entry may replace the image's command line. That goes into PCR 12.
CHANGE_COMMAND_LINE = """
mkdir -p /efi
mountpoint -q /efi || mount /dev/vda1 /efi
mkdir -p /efi/loader/entries
echo 'default changed.conf' >/efi/loader/loader.conf
printf 'efi /EFI/Linux/debian.efi\\noptions %s changed\\n' "$(cat /proc/cmdline)" \\
    >/efi/loader/entries/changed.conf
"""
LOCKED = r"TPM2 (?:operation|policy)[^\r\n]*|Failed to start[^\r\n]*cryptsetup"
UNLOCKED = "guest ready"


def main(run: Run) -> None:
    guest = run.guest
    run.boot()
    slots = guest.run("systemd-cryptenroll /dev/vda2").split()[3::2]
    run.check(slots == ["tpm2"], f"the volume must open with the TPM alone, but has {slots}")
    if run.parameters["tamper"]:
        guest.run(CHANGE_COMMAND_LINE)
        with run.attack("changed-command-line", refused_with="the root stayed locked"):
            guest.reset()
            if guest.wait_for_console(f"{LOCKED}|{UNLOCKED}") != UNLOCKED:
                raise Refused("the root stayed locked")
