"""Starts servers whose fork servers have torch and Diffusers imported already, which is most of a launch's cost.

A template process imports them once. For each launch it forks a process that forks spare fork servers and then
becomes the front process by `exec`. So the front process is a new interpreter, the fork servers are its own children,
and they run the product's code with the arguments and the environment that it gives them.
"""

import json
import os
import select
import socket
import subprocess
import sys
from functools import cache

import psutil

AT_IMPORT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
"""What the launcher sets for a pool of one thread, and the libraries read as they are imported."""


def suits(env, model):
    """A variable that a test sets may be one that Python or a library reads only as it starts."""
    is_usual = _lasting(env, model) == _lasting(os.environ, model)
    return sys.platform == "linux" and is_usual and "STAGEPIPE_START_METHOD" not in env


def _lasting(env, model):
    """Without a model, the template does not import the hub's library."""
    read_later = ("STAGEPIPE_", "AWS_", "PYTEST_", *(() if model else ["HF_"]))
    return frozenset(item for item in env.items() if not item[0].startswith(read_later))


@cache
def _template(model, env, cwd):
    """It exits when its socket closes, with this process."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", f"{__name__}.template", model]
        return ours, subprocess.Popen(
            command, stdin=theirs, stdout=subprocess.DEVNULL, env=dict(env) | AT_IMPORT, cwd=cwd
        )


class FrontProcess(psutil.Process):
    """Like `psutil.Popen`, for a process that the template has started."""

    def __init__(self, arguments, log, env, cwd, model, fork_servers):
        """The classes of `model` are imported ahead, unless it is empty."""
        self._reports, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_template(model, _lasting(env, model), cwd)[0], [b"+"], [theirs.fileno(), log.fileno()])
        self._reports.sendall(json.dumps([list(map(str, arguments)), env, fork_servers]).encode() + b"\n")
        self.returncode = None
        super().__init__(self._next_number())

    def poll(self):
        return self.wait() if self._has_ended(0) else None

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise psutil.TimeoutExpired(timeout, self.pid)
        if self.returncode is None:
            self.returncode = self._next_number()
            self._reports.close()
        return self.returncode

    def _has_ended(self, timeout_s):
        if self.returncode is not None:
            return True
        (poller := select.poll()).register(self._reports, select.POLLIN)
        return bool(poller.poll(timeout_s and 1000 * timeout_s))

    def _next_number(self):
        report = self._reports.recv(4, socket.MSG_WAITALL)
        assert report, "the template process has died"
        return int.from_bytes(report, "little", signed=True)
