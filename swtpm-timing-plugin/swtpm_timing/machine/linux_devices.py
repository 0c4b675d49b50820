"""Serves /dev/tpmrm0 and /dev/tpm0 as Unix sockets. A connection stands for an open device.

A socket cannot fail one read with an errno. So where Linux would, the response has the code that
tpm2-tss makes of a device's error.
"""

import select
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from swtpm_timing._support import lifetime
from swtpm_timing.errors import Error
from swtpm_timing.machine.resource_manager import MAX_MESSAGE_SIZE
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.wire import frame

MANAGED, BARE = "tpmrm0", "tpm0"

_IO_ERROR = frame(0x8001, 0xA000A)


class Devices(ExitStack):
    """Serves in a thread until it is closed. Like a chip, it takes one command at a time."""

    def __init__(
        self, folder: Path, names: Iterable[str], open_device: Callable[[str], Connection]
    ) -> None:
        super().__init__()
        self._open_device = open_device
        (folder / "dev").mkdir()
        self._listeners: dict[socket.socket, str] = {}
        self._clients: dict[socket.socket, Connection] = {}  # the oldest first
        self._poller = select.poll()
        self._spare = socket.socket(socket.AF_UNIX)
        self.callback(lambda: self._spare.close())  # noqa: PLW0108 (it may be another by then)
        self._control, control = map(self.enter_context, socket.socketpair())
        self._poller.register(control, select.POLLIN)
        for name in names:
            listener = self.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(folder / "dev" / name))
            listener.listen(socket.SOMAXCONN)
            self._listeners[listener] = name
            self._poller.register(listener, select.POLLIN)
        self.callback(lifetime.thread_without_signals(lambda: self._serve(control)).join)
        self.callback(self._control.shutdown, socket.SHUT_WR)

    def settle(self) -> None:
        """Return when the sessions of every descriptor that is closed by now have been flushed."""
        self._control.send(b".")
        self._control.recv(1)

    def _serve(self, control: socket.socket) -> None:
        """However this ends, every socket is closed, so that no program waits for ever."""
        try:
            while True:
                ready = dict(self._poller.poll())
                for client in [one for one in self._clients if one.fileno() in ready]:
                    if not self._answer(client):
                        self._close(client)
                for listener in [one for one in self._listeners if one.fileno() in ready]:
                    self._accept(listener)
                if control.fileno() in ready and not control.send(control.recv(1)):
                    return
        finally:
            for client in list(self._clients):
                self._close(client)
            for one in (*self._listeners, control):
                one.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except OSError:  # Descriptors have run out. The spare one serves to turn the client away.
            self._spare.close()
            with suppress(OSError):
                listener.accept()[0].close()
                self._spare = socket.socket(socket.AF_UNIX)
            return
        try:
            self._clients[client] = self._open_device(self._listeners[listener])
        except Error:
            client.close()
            return
        client.setblocking(False)
        self._poller.register(client, select.POLLIN)

    def _answer(self, client: socket.socket) -> bool:
        """Return False if the client has gone, or does not read its responses."""
        with suppress(OSError):
            if request := client.recv(2 * MAX_MESSAGE_SIZE):
                try:
                    response = self._clients[client].transmit(request)
                except (OSError, Error):
                    response = _IO_ERROR
                return client.send(response) == len(response)
        return False

    def _close(self, client: socket.socket) -> None:
        self._poller.unregister(client)
        with client, suppress(OSError, Error):
            self._clients.pop(client).close()
