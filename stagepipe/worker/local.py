"""Runs a worker on the front process's host. Its stdin is a lifeline, which closes when that process ends."""

import contextlib
import gc
import os
import signal
import sys
import threading
from pathlib import Path

import msgspec

from stagepipe import logs
from stagepipe.protocol.forking import LocalWorkerArgs


def main() -> None:
    args = msgspec.json.decode(sys.stdin.buffer.readline(), type=LocalWorkerArgs)
    threading.Thread(target=_die_with_front_process, name="lifeline", daemon=True).start()
    logs.configure(args.log_level, args.log_format, stage=args.stage, worker=args.id)
    with contextlib.suppress(OSError):  # Forked workers share a command line, so `top` tells them apart by name.
        Path("/proc/self/comm").write_text(args.id)
    gc.disable()  # Imports are slower with it. It is switched on again once the stages are loaded.
    from stagepipe.worker import session  # A spawned worker imports torch here, which is why the watch comes first.

    session.run_locally(args)


def _die_with_front_process() -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 1):
            pass
    os.killpg(os.getpid(), signal.SIGKILL)  # The group is ours, and holds whatever a stage started.


if __name__ == "__main__":
    main()
