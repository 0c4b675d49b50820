"""Kamailio in a guest, and the verifier's end of the protocol in files/kamailio.cfg."""

import textwrap
from dataclasses import dataclass

from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest

from .channel import Channel

_EVAPI_PORT = 8448
_REASON_LENGTH = 100  # baresip drops a much longer one
_PID_FILE = "/run/voip-kamailio.pid"


@dataclass(frozen=True)
class Party:
    user: str
    address: str


@dataclass(frozen=True)
class Request:
    """A request that Kamailio holds. An INVITE's parties are the caller and the callee."""

    transaction: str
    parties: list[Party]


class Server:
    """A new Kamailio, with nobody registered."""

    def __init__(self, guest: Guest) -> None:
        guest.run(
            "set -e\n"
            f"start-stop-daemon --stop --quiet --oknodo --retry 60 --pidfile {_PID_FILE}\n"
            f"kamailio -f /opt/voip/kamailio.cfg -P {_PID_FILE} -m 8 -M 4 >/dev/ttyS0 2>&1\n"
            f"until ss -Hltn sport {_EVAPI_PORT} | grep -q .; do sleep 0.2; done"
        )
        self._channel = Channel(guest, _EVAPI_PORT, "Kamailio")
        self._channel.receive()  # its greeting

    def close(self) -> None:
        self._channel.close()

    def held(self, method: str) -> Request:
        """Wait for the next request."""
        transaction, found, *parties = self._channel.receive().split(" ")
        if found != method:
            raise Error(f"Kamailio holds {found!r}, where {method} was expected")
        return Request(transaction, [Party(*party.rsplit("@", 1)) for party in parties])

    def allow(self, request: Request) -> None:
        self._channel.send(f"{request.transaction}|trusted")

    def refuse(self, request: Request, reason: str) -> None:
        self._channel.send(f"{request.transaction}|{textwrap.shorten(reason, _REASON_LENGTH)}")
