"""Stock clevis and systemd bind LUKS2 volumes to PCR 7 of a TPM 2.0, and unlock them."""

import hashlib
import json
import random
import shlex
from dataclasses import dataclass

from swtpm_timing.scenarios.run import Run

PCR = 7  # the Secure Boot state, and systemd-cryptenroll's default
CONTENT = random.Random(0).randbytes(4096)

# clevis and systemd give their own key slots this PBKDF, which suits a random key. A passphrase's
# Argon2 would add seconds of the guest's CPU to the baseline alone.
FORMAT = (
    "cryptsetup luksFormat --batch-mode --type luks2 --key-file key"
    " --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --luks2-keyslots-size 1M --offset 4096"
)


@dataclass(frozen=True)
class Tool:
    """Shell commands that act on the file $volume. `unlock` maps it as /dev/mapper/$volume."""

    name: str
    enrol: str
    unlock: str
    wrong_pcr: str  # the tool's message for a PCR that differs


def clevis(primary: str) -> Tool:
    pin = json.dumps({"key": primary, "pcr_bank": "sha256", "pcr_ids": str(PCR)})
    return Tool(
        name=f"clevis-{primary}",
        enrol=f"clevis luks bind -y -k key -d $volume tpm2 {shlex.quote(pin)}",
        unlock="clevis luks unlock -d $volume -n $volume",
        wrong_pcr="a policy check failed",
    )


# systemd 252 offers no choice of primary key: it takes ECC from any TPM that has it.
SYSTEMD = Tool(
    name="systemd-ecc",
    enrol=f'PASSWORD="$(cat key)" systemd-cryptenroll --tpm2-device=auto --tpm2-pcrs={PCR} $volume',
    unlock=(
        "/lib/systemd/systemd-cryptsetup attach $volume $PWD/$volume - tpm2-device=auto,headless"
    ),
    wrong_pcr="Current policy digest does not match stored policy digest",
)
TOOLS = (clevis("rsa"), clevis("ecc"), SYSTEMD)


class Volumes:
    """Copies of one formatted volume. Each tool has its own, as clevis tries every slot in turn."""

    def __init__(self, run: Run, owner: str) -> None:
        self._run = run
        self._names = [f"{owner}-{number}" for number in range(run.parameters["volumes"])]
        self.each("cp formatted $volume")

    def each(self, command: str) -> str:
        loop = f"set -e; for volume in {' '.join(self._names)}; do {command}; done"
        return self._run.guest.run(loop)

    def check_and_close(self) -> None:
        read = f"head -c {len(CONTENT)} /dev/mapper/$volume | sha256sum; cryptsetup close $volume"
        expected = f"{hashlib.sha256(CONTENT).hexdigest()}  -\n" * len(self._names)
        self._run.check(self.each(read) == expected, "a volume does not hold what was written")


def main(run: Run) -> None:
    _format(run)
    plain = Volumes(run, "key-file")
    with run.baseline("key-file"):
        plain.each("cryptsetup open --key-file key $volume $volume")
    plain.check_and_close()

    volumes = {tool: Volumes(run, tool.name) for tool in TOOLS}
    for tool in TOOLS:
        with run.phase(f"enrol-{tool.name}"):
            volumes[tool].each(tool.enrol)
    run.guest.run("rm key")  # from here on, only the TPM opens a volume

    for tool in TOOLS:
        with run.phase(f"unlock-{tool.name}"):
            volumes[tool].each(tool.unlock)
        volumes[tool].check_and_close()

    other_boot = hashlib.sha256(b"Secure Boot is off").hexdigest()
    run.guest.run(f"tpm2 pcrextend -T device:/dev/tpmrm0 {PCR}:sha256={other_boot}")
    for tool in TOOLS:
        with run.attack(f"changed-pcr-{tool.name}", refused_with=tool.wrong_pcr):
            volumes[tool].each(tool.unlock)
    run.check(run.guest.run("ls /dev/mapper") == "control\n", "a refused volume is open")


def _format(run: Run) -> None:
    """Make the files `key` and `formatted`, a volume of 2 MiB that starts with CONTENT."""
    run.guest.run(
        "set -e; umask 077; head -c 33 /dev/urandom | base64 -w0 >key; truncate -s 4M formatted\n"
        f"{FORMAT} formatted; cryptsetup open --key-file key formatted formatted\n"
        "cat >/dev/mapper/formatted; cryptsetup close formatted",
        CONTENT,
    )
