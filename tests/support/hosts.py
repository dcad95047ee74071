"""Hosts that are namespaces on this machine. They share a bridge, and nothing leads out of it."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc"]
_CLONE_NEWNET = 0x40000000


class Host:
    """It lasts as long as the pipe to its one idle process. `hidden` folders are empty and its own."""

    def __init__(self, name, address, hidden):
        self.name, self.address = name, address
        mounts = [f"mount -t tmpfs none {folder}" for folder in ("/dev/shm", *hidden)]
        script = " && ".join([f"hostname {name}", "ip link set lo up", *mounts, "echo up", "exec cat"])
        self._holder = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.prefix = [
            "nsenter",
            "--target",
            str(self.pid),
            "--net",
            "--mount",
            "--uts",
            "--ipc",
            f"--wd={Path.cwd()}",
        ]

    def ip(self, arguments):
        subprocess.run([*self.prefix, "ip", *arguments.split()], check=True)

    def close(self):
        self._holder.communicate()


class Network(contextlib.ExitStack):
    """While it is entered, the calling thread's sockets are those of the host `front`."""

    def __enter__(self):
        has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
        if not has_tools or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        self.front = Host("front", "10.77.0.1", [])
        self.callback(self.front.close)
        self._count = 1
        for arguments in ("link add hub type bridge", "address add 10.77.0.1/24 dev hub", "link set hub up"):
            self.front.ip(arguments)
        self.callback(_enter, self.enter_context(open("/proc/thread-self/ns/net")))  # noqa: PTH123
        with open(f"/proc/{self.front.pid}/ns/net") as namespace:  # noqa: PTH123
            _enter(namespace)
        return self

    def add(self, name, hidden=()):
        self._count += 1
        host = Host(name, f"10.77.0.{self._count}", hidden)
        self.callback(host.close)
        self.front.ip(f"link add {name} type veth peer name eth0 netns {host.pid}")
        self.heal(host)
        self.front.ip(f"link set {name} up")
        host.ip(f"address add {host.address}/24 dev eth0")
        host.ip("link set eth0 up")
        return host

    def cut(self, host):
        """Its packets vanish, and neither side is told."""
        self.front.ip(f"link set {host.name} nomaster")

    def heal(self, host):
        self.front.ip(f"link set {host.name} master hub")


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
