"""Passes arena descriptors between workers through the front process, which keeps each one open.

That is why an arena outlives its producer, and why nothing is left when the last process goes.
"""

import asyncio
import os
import socket

_TIMEOUT_S = 60
_FOUND, _MISSING = b"+", b"-"


class DescriptorStore:
    """Holds each worker's arena descriptor.

    A client sends a name with a descriptor to deposit it, or without one to fetch it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._held: dict[str, int] = {}
        self._clients: set[socket.socket] = set()
        self._loop = asyncio.get_running_loop()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def expect(self, name: str) -> None:
        """Allow one deposit. Without this, a late one from a dead worker would be held for ever."""
        self._held[name] = -1

    def drop(self, name: str) -> None:
        if (descriptor := self._held.pop(name, -1)) >= 0:
            os.close(descriptor)

    def close(self) -> None:
        for connection in [self._listener, *self._clients]:
            self._hang_up(connection)
        for name in list(self._held):
            self.drop(name)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        client.setblocking(False)
        self._clients.add(client)
        self._loop.add_reader(client.fileno(), self._answer, client)

    def _answer(self, client: socket.socket) -> None:
        try:
            raw, received, _, _ = socket.recv_fds(client, 256, 1)
            name = raw.decode(errors="replace")
            for descriptor in received:
                if self._held.get(name) == -1:
                    os.set_inheritable(descriptor, False)
                    self._held[name] = descriptor
                else:
                    os.close(descriptor)
            if self._held.get(name, -1) >= 0:
                socket.send_fds(client, [_FOUND], [self._held[name]])
            else:
                client.send(_MISSING)
        except OSError:
            pass  # The client died; it has no use for an answer.
        finally:
            self._hang_up(client)

    def _hang_up(self, connection: socket.socket) -> None:
        self._loop.remove_reader(connection.fileno())
        self._clients.discard(connection)
        connection.close()


def deposit(store_path: str, name: str, descriptor: int) -> None:
    os.close(_ask_store(store_path, name, [descriptor]))


def fetch(store_path: str, name: str) -> int:
    """Returns a new descriptor for `name`, which the caller closes."""
    return _ask_store(store_path, name, [])


def _ask_store(store_path: str, name: str, descriptors: list[int]) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        try:
            connection.connect(store_path)
        except FileNotFoundError:
            raise FileNotFoundError("the front process is on another host") from None
        socket.send_fds(connection, [name.encode()], descriptors)
        _, received, _, _ = socket.recv_fds(connection, 1, 1)
    if not received:
        raise FileNotFoundError(f"the shared memory of {name} is gone")
    return received[0]
