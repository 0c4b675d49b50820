"""Commands in a guest. They share one connection: a handshake costs an emulated CPU a second."""

import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.guests import steps
from swtpm_timing.guests.images import Image

_LOST = 255  # ssh's own exit status


class CommandFailed(Error):
    """A command in a guest ran, and ended with a status other than 0."""

    def __init__(self, command: str, status: int, stderr: str) -> None:
        super().__init__(f"`{command}` ended with status {status}\n{tail(stderr)}".strip())
        self.status = status
        self.stderr = stderr


class Ssh:
    """A connection to root's shell in one guest, through a port on 127.0.0.1."""

    def __init__(self, image: Image, port: int, folder: Path) -> None:
        self.port = port
        self.user = image.user or "root"
        self._socket = folder / "ssh"
        self._master: subprocess.Popen[bytes] | None = None
        # ssh interprets spaces and % in a path, and the cache's path may have them.
        (folder / "keys").symlink_to(image.folder)
        settings = {
            "BatchMode": "yes",
            "Ciphers": "chacha20-poly1305@openssh.com",
            "ControlPath": self._socket,
            "HostKeyAlias": "guest",
            "IdentityAgent": "none",
            "IdentityFile": folder / "keys/id_ed25519",
            "LogLevel": "ERROR",
            "UserKnownHostsFile": folder / "keys/known_hosts",
        }
        if image.is_foreign:
            # Its host key is not known. The port is on 127.0.0.1, and our own QEMU holds it.
            settings |= {"StrictHostKeyChecking": "no", "UserKnownHostsFile": "/dev/null"}
        # For another client, such as Ansible, to share the connection.
        self.options = ["-F/dev/null", *(f"-o{key}={value}" for key, value in settings.items())]
        self.become = ""  # "sudo" or "doas", unless root logs in

    @property
    def _ssh(self) -> list[str]:
        login = ["-p", str(self.port), f"{self.user}@127.0.0.1"]
        return [*steps.KILLED_WITH_PARENT, "ssh", *self.options, *login]

    def connect(self, timeout_s: float) -> None:
        """Log in as the image's user or, if it has neither sudo nor doas, as root."""
        self._log_in(timeout_s)
        if self.user != "root" and not self.become:
            found = self.run("command -v sudo || command -v doas || true", b"", timeout_s)
            self.become = found.decode(errors="replace").strip()[-4:]
            if not self.become:
                self.user = "root"
                self._log_in(timeout_s)

    def _log_in(self, timeout_s: float) -> None:
        self.close()
        self._master = subprocess.Popen(
            [*self._ssh, "-MN"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        deadline = time.monotonic() + timeout_s
        while not self._socket.exists():
            if self._master.poll() is not None:
                reason = self._master.communicate()[1].decode(errors="replace")
                self._master = None
                raise Error(f"ssh could not log in:\n{tail(reason)}")
            if time.monotonic() > deadline:
                raise Error(f"ssh could not log in within {timeout_s:g} s")
            time.sleep(0.02)

    def close(self) -> None:
        if self._master:
            self._master.kill()
            self._master.communicate()
            self._master = None
        self._socket.unlink(missing_ok=True)

    @contextmanager
    def spawn(self, command: str) -> Iterator["subprocess.Popen[bytes]"]:
        """Start a shell command with pipes to and from it; disconnect from it at the end."""
        pipe = subprocess.PIPE
        arguments = [*self._ssh, "--", self._as_root(command)]
        with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            try:
                yield process
            finally:
                process.kill()

    def interact(self, command: str) -> int:
        """Run a shell command on this process's own streams, with a terminal if it has one."""
        terminal = ["-t"] if sys.stdin.isatty() else []
        return subprocess.call(
            [*self._ssh[:-1], *terminal, self._ssh[-1], "--", self._as_root(command)]
        )

    def run(self, command: str, stdin: bytes, timeout_s: float) -> bytes:
        with self.spawn(command) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout_s)
            except subprocess.TimeoutExpired:
                raise Error(f"`{command}` did not end within {timeout_s:g} s") from None
        complaint = stderr.decode(errors="replace")
        if process.returncode == _LOST and not (self._master and self._master.poll() is None):
            raise Error(f"the guest was lost during `{command}`\n{tail(complaint)}".strip())
        if process.returncode:
            raise CommandFailed(command, process.returncode, complaint)
        return stdout

    def _as_root(self, command: str) -> str:
        become = [self.become, "-n", "sh", "-c", f"HOME=~root; cd; {command}"]
        return shlex.join(become) if self.become else command
