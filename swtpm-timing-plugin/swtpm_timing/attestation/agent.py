"""The host's end of the agent that uses a guest's TPM."""

import io
import os
import select
import shlex
import subprocess
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swtpm_timing._support.messages import tail
from swtpm_timing.attestation import structures
from swtpm_timing.attestation.structures import (
    CertifiedKey,
    Challenge,
    Identity,
    IdentityRequest,
    Quote,
)
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests.guest import Guest

PROGRAM = "/run/swtpm-timing-agent.pyz"  # in the guest
APPLICATION_PCR = 23  # the one that a PC's TPM lets applications reset

_SOURCE = Path(__file__).with_name("guest_agent")


class AgentFailed(Error):
    """The agent could not do what was asked. Mostly the reason is the TPM's return code."""


class Agent:
    """A running agent, with at most one AIK and one decryption key. Use it from one thread."""

    def __init__(
        self, process: "subprocess.Popen[bytes]", tpm_version: str, timeout_s: float
    ) -> None:
        """Wait until an agent that was started with three pipes is ready."""
        assert process.stdin and process.stdout and process.stderr
        self.tpm_version = tpm_version
        self._process, self._timeout_s = process, timeout_s
        self._requests, self._replies, self._log = process.stdin, process.stdout, process.stderr
        self._ek_certificate = b""
        self._reply("start", 0)

    def ek_certificate(self) -> bytes:
        """Return the RSA EK's certificate in DER. The TPM is asked the first time only."""
        if not self._ek_certificate:
            [self._ek_certificate] = self._ask("ek-certificate", 1)
        return self._ek_certificate

    def create_identity(self) -> tuple[IdentityRequest, bytes]:
        """Make an AIK and load it. Return the request for a privacy CA, and the AIK's blob."""
        public, blob = self._ask("create-identity", 2)
        self._ask("load-identity", 0, blob)
        return IdentityRequest(self.tpm_version, self.ek_certificate(), public), blob

    def load_identity(self, identity: Identity) -> None:
        """Load an AIK that this TPM made earlier, such as before a reboot."""
        self._ask("load-identity", 0, identity.blob)

    def activate(self, challenge: Challenge) -> bytes:
        return self._ask("activate", 1, challenge.for_ek, challenge.credential)[0]

    def reset(self, pcr: int = APPLICATION_PCR) -> None:
        self._ask("reset", 0, _pcrs([pcr]))

    def measure(self, path: str, pcr: int = APPLICATION_PCR, *, watch: bool = False) -> bytes:
        """Extend a PCR with the digest of a file in the guest, and return the digest.

        With `watch`, until the PCR is reset, the file is measured again before a quote if it has
        changed. One that is gone counts as a digest of zeros.
        """
        verb = "measure-and-watch" if watch else "measure"
        return self._ask(verb, 1, _pcrs([pcr]), os.fsencode(path))[0]

    def quote(self, nonce: bytes, pcrs: Iterable[int] = (APPLICATION_PCR,)) -> Quote:
        """Have the AIK sign PCRs, and the digest of a nonce of any length."""
        self._send("quote", nonce, _pcrs(pcrs))
        return Quote.parse(self._line("quote"))

    def create_key(self) -> bytes:
        """Make a decryption key that cannot leave the TPM, load it, and return its public part."""
        return self._ask("create-key", 1)[0]

    def certify_key(self, public: bytes, nonce: bytes) -> CertifiedKey:
        """Have the AIK vouch for the key that `create_key` returned last."""
        return CertifiedKey(public, *self._ask("certify-key", 2, nonce))

    def decrypt(self, ciphertext: bytes) -> bytes:
        return self._ask("decrypt", 1, ciphertext)[0]

    def decrypt_to(self, ciphertext: bytes, path: str) -> None:
        """Decrypt into a file in the guest that only root can read. The host sees none of it."""
        self._ask("decrypt-to", 0, ciphertext, os.fsencode(path))

    def close(self) -> None:
        """Let the agent unload its keys and end, so that no later phase is charged for that."""
        with suppress(BrokenPipeError):
            self._requests.close()
        try:
            self._process.wait(self._timeout_s)
        except subprocess.TimeoutExpired:
            raise Error(f"the agent did not end within {self._timeout_s:g} s") from None

    def _ask(self, verb: str, count: int, *arguments: bytes) -> list[bytes]:
        self._send(verb, *arguments)
        return self._reply(verb, count)

    def _send(self, verb: str, *arguments: bytes) -> None:
        with suppress(BrokenPipeError):  # `_line` tells why it ended
            line = " ".join([verb, *map(bytes.hex, arguments)]) + "\n"
            os.write(self._requests.fileno(), line.encode())

    def _reply(self, verb: str, count: int) -> list[bytes]:
        with structures.parsing(f"agent's reply to {verb}"):
            results = structures.results(self._line(verb))
            if len(results) != count:
                raise ValueError(f"it has {len(results)} results, not {count}")
        return results

    def _line(self, verb: str) -> bytes:
        deadline, line = time.monotonic() + self._timeout_s, b""
        while not line.endswith(b"\n") and len(line) <= structures.MAX_REPLY_BYTES:
            if not select.select([self._replies], [], [], max(0, deadline - time.monotonic()))[0]:
                raise Error(f"the agent did not answer {verb} within {self._timeout_s:g} s")
            if not (more := os.read(self._replies.fileno(), structures.MAX_REPLY_BYTES)):
                raise Error(f"the agent ended during {verb}\n{self._console_tail()}".strip())
            line += more
        if line.startswith(b"failed "):
            reason = tail(line.removeprefix(b"failed ").decode(errors="replace"), 1)
            raise AgentFailed(f"the agent's {verb} failed: {reason.strip()}")
        return line

    def _console_tail(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        if not select.select([self._log], [], [], 0)[0]:
            return ""
        log = os.read(self._log.fileno(), structures.MAX_REPLY_BYTES)
        return tail(log.decode(errors="replace"))


@contextmanager
def start(guest: Guest, socket: str | None = None) -> Iterator[Agent]:
    """Run the agent in a guest. On a Unix `socket` there, it also gives quotes to any process."""
    version = guest.hardware.tpm_version
    guest.write(PROGRAM, program())
    command = ["exec", "python3", "-IS", PROGRAM, version, *([socket] if socket else [])]
    with guest.spawn(shlex.join(command)) as process:
        agent = Agent(process, version, guest.timeout_s)
        yield agent
        agent.close()


def program() -> bytes:
    """Return the agent as one file for Python to run. Its bytes depend on its source alone."""
    files = {f"{_SOURCE.name}/{path.name}": path.read_text() for path in _SOURCE.glob("*.py")}
    files["__main__.py"] = f"from {_SOURCE.name}.server import main\nmain()\n"
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, source in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), source)
    return content.getvalue()


def _pcrs(pcrs: Iterable[int]) -> bytes:
    indexes = list(pcrs)
    if not indexes or not all(0 <= index < 24 for index in indexes):
        raise InputError(f"name at least one PCR, and only those from 0 to 23, not {indexes}")
    return bytes(indexes)
