"""baresip in a guest, driven through its control port."""

import json

from swtpm_timing.errors import Error, Refused
from swtpm_timing.guests.guest import Guest

from . import audio
from .channel import Channel

PROGRAM = "/opt/voip/baresip-core/usr/bin/baresip"
RUNNING_PROGRAM = "/run/voip-phone"  # a link to the executable of the process itself
SESSION_KEY_BYTES = 16 + 20  # for AES-128, then for HMAC-SHA-1

_CONTROL_PORT = 4444
_FOLDER = "/var/lib/voip"
_RECORDING = f"{_FOLDER}/dump-*-dec.wav"
_PACKETS = "/sys/class/net/eth1/statistics/rx_packets"
_SPARE_S = 60  # of speech, for a call on a busy host: baresip hangs up when it runs out


class Phone:
    def __init__(self, user: str, guest: Guest, domain: str, call_s: int) -> None:
        self.user = user
        self.guest = guest
        self.speech = audio.Speech.of(user, call_s + _SPARE_S)
        self._domain = domain
        self._channel: Channel | None = None
        guest.write(f"{_FOLDER}/speech.wav", self.speech.wav())

    def protect_with_a_random_key(self, protection: str, peer: str | None) -> None:
        """Set up IPsec towards an address, with a key that nobody there has."""
        protect = f"/opt/voip/protect {protection} {self.guest.address} {peer}"
        self.guest.run(f"head -c {SESSION_KEY_BYTES} /dev/urandom | {protect}")

    def launch(self, register: bool = True) -> None:
        """Start the program afresh, and give it its account."""
        self.kill()
        self.guest.run(
            f"{PROGRAM} -d -4 -f /opt/voip/baresip >&2 &&"
            f" ln -sf /proc/$(pidof baresip)/exe {RUNNING_PROGRAM}"
        )
        self._channel = Channel(self.guest, _CONTROL_PORT, f"{self.user}'s baresip")
        settings = f"regint={86400 if register else 0};answermode=auto;audio_codecs=PCMU"
        self._command("uanew", f"<sip:{self.user}@{self._domain}>;{settings}")

    def kill(self) -> None:
        """End the program before it can unregister, or try a refused registration again."""
        if self._channel:
            self.close()
            self.guest.run("start-stop-daemon --stop --retry KILL/120 --name baresip")

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def await_registration(self) -> None:
        self._await("REGISTER_OK", unless="REGISTER_FAIL")

    def dial(self, callee: "Phone") -> None:
        self._command("dial", f"sip:{callee.user}@{self._domain}")

    def await_connection(self) -> None:
        self._await("CALL_ESTABLISHED", unless="CALL_CLOSED")

    def hears_enough(self) -> bool:
        """Wait for enough audio to judge, or for ten times the packets that should have held it.

        Counting packets, and not seconds, makes the answer the same on a busy host.
        """
        enough = audio.WAV_HEADER_BYTES + audio.ENOUGH_FRAMES * audio.FRAME_BYTES
        return not self.guest.run(
            f"last=$(($(cat {_PACKETS}) + {10 * audio.ENOUGH_FRAMES}))\n"
            f'until [ "$(stat -c %s {_RECORDING})" -ge {enough} ]; do\n'
            f"    [ $(cat {_PACKETS}) -lt $last ] || exec echo no\n"
            "    sleep 1\n"
            "done"
        )

    def hang_up(self) -> None:
        self._command("hangup")

    def await_end(self) -> None:
        self._await("CALL_CLOSED")

    def take_recording(self) -> bytes:
        take = f"cat {_RECORDING} && rm {_FOLDER}/dump-*"
        return self.guest.ssh.run(take, b"", self.guest.timeout_s)

    def _command(self, command: str, parameters: str = "") -> None:
        assert self._channel
        self._channel.send(json.dumps({"command": command, "params": parameters}))

    def _await(self, wanted: str, unless: str | None = None) -> None:
        assert self._channel
        while True:
            message = json.loads(self._channel.receive())
            if message.get("response") and not message["ok"]:
                raise Error(f"{self.user}'s baresip did not take a command: {message['data']!r}")
            if message.get("event") and message["type"] == unless:
                raise Refused(f"{self.user}'s phone reports: {message.get('param')!r}")
            if message.get("event") and message["type"] == wanted:
                return
