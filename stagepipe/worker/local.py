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
    threading.Thread(target=_die_with_front_process, args=[_take_lifeline()], name="lifeline", daemon=True).start()
    logs.configure(args.log_level, args.log_format, stage=args.stage, worker=args.id)
    with contextlib.suppress(OSError):  # Forked workers share a command line, so `top` tells them apart by name.
        Path("/proc/self/comm").write_text(args.id)
    gc.disable()  # Imports are slower with it. It is switched on again once the stages are loaded.
    from stagepipe.worker import session  # A spawned worker imports torch here, which is why the watch comes first.

    session.run_locally(args)


def _take_lifeline() -> int:
    """Keeps it from a stage's own child processes, which would otherwise hide this worker's death."""
    lifeline, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.register_at_fork(after_in_child=lambda: os.dup2(nothing, lifeline, inheritable=False))
    return lifeline


def _die_with_front_process(lifeline: int) -> None:
    with contextlib.suppress(OSError):
        while os.read(lifeline, 1):
            pass
    os.killpg(os.getpid(), signal.SIGKILL)  # The group is ours, and holds whatever a stage started.


if __name__ == "__main__":
    main()
