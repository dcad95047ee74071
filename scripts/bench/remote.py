"""An object in a process of its own, whose methods the benchmark calls."""

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from scripts.bench.processes import ProcessTree, run_module


class Remote:
    def __init__(self, connection: Connection, tree: ProcessTree) -> None:
        self.tree = tree
        self._connection = connection

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.result()

    def begin(self, method: str, *arguments: object) -> None:
        self._connection.send((method, arguments))

    def result(self) -> Any:
        while not self._connection.poll(1):
            self.tree.assert_running()
        return self._connection.recv()


@contextlib.contextmanager
def remote(factory: Callable[..., object], *arguments: object) -> Iterator[Remote]:
    """It is built in the background, so several can start at once."""
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, run_module(__name__, theirs.fileno(), pass_fds=[theirs.fileno()]) as tree:
        ours.send((factory, arguments))
        yield Remote(ours, tree)


def _serve(connection: Connection) -> None:
    factory, arguments = connection.recv()
    instance = factory(*arguments)
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(instance, method)(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
