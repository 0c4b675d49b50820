"""The steps of registering and calling, between two phones, Kamailio and a verifier."""

import time
from contextlib import suppress

from swtpm_timing.errors import Refused

from .phone import Phone
from .server import Request, Server
from .trust import Verifier


class Exchange:
    """Without a verifier, every request is let through.

    The verifier's refusal goes to Kamailio, and is raised only when the phone reports its 403.
    """

    def __init__(self, server: Server, verifier: Verifier | None) -> None:
        self._server = server
        self._verifier = verifier

    def register(self, phone: Phone) -> None:
        phone.launch()
        request = self._server.held("REGISTER")
        if self._passes(request):
            self._server.allow(request)
        try:
            phone.await_registration()
        except Refused:
            phone.kill()
            raise

    def invite(self, caller: Phone, callee: Phone) -> Request:
        """Dial, and return the INVITE once it has passed. Kamailio holds it until `connect`."""
        caller.dial(callee)
        request = self._server.held("INVITE")
        if not self._passes(request):
            caller.await_connection()
        return request

    def decline(self, request: Request, caller: Phone) -> None:
        self._server.refuse(request, "busy")
        with suppress(Refused):
            caller.await_connection()

    def connect(self, request: Request, caller: Phone, callee: Phone) -> None:
        self._server.allow(request)
        caller.await_connection()
        callee.await_connection()

    def _passes(self, request: Request) -> bool:
        try:
            if self._verifier:
                self._verifier.check(request)
        except Refused as refusal:
            self._server.refuse(request, str(refusal))
            return False
        return True


def talk(caller: Phone, callee: Phone, seconds: int) -> None:
    """Stay on the line, for longer if a busy host has let too little through, and hang up."""
    time.sleep(seconds)
    if callee.hears_enough():
        caller.hears_enough()
    caller.hang_up()
    caller.await_end()
    callee.await_end()


def frames_heard(caller: Phone, callee: Phone) -> int:
    """Check both recordings of the last call, and count the frames in the poorer one."""
    return min(
        caller.speech.recognise(callee.take_recording()),
        callee.speech.recognise(caller.take_recording()),
    )
