"""Imports what a fork server would, and then starts a front process for each request on stdin."""

import json
import os
import signal
import socket
import sys

from stagepipe.protocol.forking import ForkServerArgs
from stagepipe.worker import fork_server


def preload(model):
    stages = ["wan.encoder", "wan.denoiser", "wan.decoder"] if model else ["extra.synthetic"]
    modules = [f"stagepipe.stages.{stage}" for stage in stages]
    unused = {"run_folder": "", "may_fork": True, "revision": None, "log_level": "info", "log_format": "text"}
    fork_server._preload(ForkServerArgs(modules=modules, model=model, **unused))
    assert model or "huggingface_hub" not in sys.modules, "it would miss the variables that a test sets"


def next_launch():
    """Returns only in a child, with the socket for its reports. The server's log is then its stdout and stderr."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while received := socket.recv_fds(requests, 1, 2)[1]:
            if os.fork() == 0:
                break
            for descriptor in received:
                os.close(descriptor)
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reports, log = received
    nothing = os.open(os.devnull, os.O_RDONLY)
    for number, source in enumerate((nothing, log, log)):
        os.dup2(source, number)
    os.close(nothing)
    os.close(log)
    return socket.socket(fileno=reports)


def report_on(pid, reports):
    """Only a parent learns an exit status, so this process stays to pass it on."""
    try:
        reports.sendall(pid.to_bytes(4, "little"))
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        reports.sendall(status.to_bytes(4, "little", signed=True))
    finally:
        os._exit(0)


def serve_as_fork_server(channel):
    """Waits until the front process starts a fork server, and takes that one's stdin, arguments and environment."""
    with channel, channel.makefile() as lines:
        if not (received := socket.recv_fds(channel, 1, 1)[1]):
            os._exit(0)
        sys.argv[1:], env = json.loads(lines.readline())
    os.environ.update(env)
    os.dup2(received[0], 0)
    os.close(received[0])
    fork_server.main()
    sys.exit()


def main():
    preload(sys.argv[1])
    with next_launch() as reports, reports.makefile() as lines:
        arguments, env, fork_servers = json.loads(lines.readline())
        if pid := os.fork():
            report_on(pid, reports)
    spares = {}
    for _ in range(fork_servers):
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            for descriptor in (ours.detach(), *spares.values()):
                os.close(descriptor)
            serve_as_fork_server(theirs)
        os.setpgid(pid, pid)
        theirs.close()
        ours.set_inheritable(True)
        spares[pid] = ours.detach()
    front = [sys.executable, "-m", "tests.support.preloaded.front", json.dumps(spares), *arguments]
    os.execve(sys.executable, front, env)


if __name__ == "__main__":
    main()
