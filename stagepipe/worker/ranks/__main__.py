"""Starts a follower's process. It ends when its socket to rank 0 closes, whatever it is doing then."""

import gc
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue


def _listen(connection: Connection, orders: SimpleQueue[bytes]) -> None:
    with suppress(EOFError, OSError):
        while True:
            orders.put(connection.recv_bytes())
    os._exit(0)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole group, they ask rank 0 to finish its work first.
        signal.signal(number, signal.SIG_IGN)
    logging.disable()  # Rank 0 has the same warnings, and is told of every failure.
    logging.captureWarnings(True)
    connection, store = Connection(int(sys.argv[1])), int(sys.argv[2])
    orders: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=[connection, orders], daemon=True).start()

    gc.disable()  # As in a worker, until the stages are loaded.
    from stagepipe.worker.ranks.follower import Follower  # Imports torch, which is slow enough to need the watch above.

    Follower(orders.get, connection.send_bytes, store).run_forever()


if __name__ == "__main__":
    main()
