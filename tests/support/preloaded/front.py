"""The command line, whose launcher is given a spare fork server where it would start a new interpreter."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

from stagepipe import cli
from stagepipe.cli.garbage import uncollected
from tests.support.preloaded import AT_IMPORT


class Spare(subprocess.Popen):
    """A `Popen` for a child that is there already."""

    def __init__(self, pid, channel, command, stdin, env):
        self._child = pid
        super().__init__(command)
        with channel:
            socket.send_fds(channel, [b"+"], [stdin])
            channel.sendall(json.dumps([command[-1:], env]).encode() + b"\n")

    def _execute_child(self, *arguments):
        self.pid, self._child_created = self._child, True


def main():
    spares = [(int(pid), socket.socket(fileno=number)) for pid, number in json.loads(sys.argv.pop(1)).items()]
    for _, channel in spares:
        os.set_inheritable(channel.fileno(), False)

    def start(command, stdin, env, **options):
        if spares and env.items() >= AT_IMPORT.items():
            return Spare(*spares.pop(), command, stdin, env)
        return subprocess.Popen(command, stdin=stdin, env=env, **options)

    with uncollected():  # As the command itself does for these imports.
        from stagepipe.engine.replicas import local_launcher
    local_launcher.subprocess = SimpleNamespace(Popen=start)
    try:
        cli.main(prog_name="stagepipe")
    finally:
        for pid, channel in spares:
            channel.close()
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main()
