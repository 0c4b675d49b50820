"""Two sockets that stand for /dev/tpmrm0 and /dev/tpm0. exec/tcti.c is their client.

A connection is an open descriptor. A message is a command, and its answer a response or an errno.
"""

import errno
import select
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from swtpm_timing.errors import Error
from swtpm_timing.tpm.resource_manager import MAX_MESSAGE_SIZE, ResourceManager, Space

MANAGED, BARE = "tpmrm0", "tpm0"


@contextmanager
def serving(folder: Path, manager: ResourceManager) -> Iterator[None]:
    """Serve in a thread. Like a chip, it takes one command at a time."""
    with ExitStack() as stack:
        listeners = {}
        for name in (MANAGED, BARE):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(str(folder / name))
            listener.listen(socket.SOMAXCONN)
            listeners[listener] = name
        stop, stopped = map(stack.enter_context, socket.socketpair())
        thread = threading.Thread(target=_Server(manager, listeners).run, args=[stopped])
        # Signals are for the main thread, and a thread starts with its maker's mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        stack.callback(thread.join)
        stack.callback(stop.close)
        yield


def settle(folder: Path) -> None:
    """Return when the sessions of every descriptor that is closed by now have been flushed."""
    transmit(folder, b"")


def transmit(folder: Path, request: bytes) -> bytes:
    """Send one command on a descriptor of its own. Older descriptors are served first."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as newest:
        newest.connect(str(folder / MANAGED))
        newest.send(request)
        return newest.recv(MAX_MESSAGE_SIZE)


class _Server:
    def __init__(self, manager: ResourceManager, listeners: dict[socket.socket, str]) -> None:
        self._manager, self._listeners = manager, listeners
        self._clients: dict[socket.socket, Space | None] = {}  # the oldest first

    def run(self, stopped: socket.socket) -> None:
        poller = select.poll()
        for one in (stopped, *self._listeners):
            poller.register(one, select.POLLIN)
        while stopped.fileno() not in (ready := dict(poller.poll())):
            for client in [one for one in self._clients if one.fileno() in ready]:
                if not self._answer(client):
                    poller.unregister(client)
                    self._close(client)
            for listener, name in self._listeners.items():
                if listener.fileno() in ready:
                    client, _ = listener.accept()
                    client.setblocking(False)
                    self._clients[client] = Space() if name == MANAGED else None
                    poller.register(client, select.POLLIN)
        for client in self._clients:
            client.close()

    def _answer(self, client: socket.socket) -> bool:
        """Return False if the client has gone, or does not read its responses."""
        with suppress(OSError):
            if request := client.recv(MAX_MESSAGE_SIZE + 1):
                return bool(client.send(self._response(self._clients[client], request)))
        return False

    def _response(self, space: Space | None, request: bytes) -> bytes:
        try:
            if space:
                return self._manager.transmit(space, request)
            return self._manager.transmit_bare(request)
        except OSError as error:
            return bytes([error.errno or errno.EIO])
        except Error:  # swtpm has ended
            return bytes([errno.EIO])

    def _close(self, client: socket.socket) -> None:
        with client, suppress(OSError, Error):
            if space := self._clients.pop(client):
                self._manager.close(space)
