"""What a container or a dual-stack host expects of a server."""

import subprocess
import sys

import pytest

from tests.support.server import ROOT, in_namespace


def test_listening_on_every_ipv6_address_takes_ipv4_too():
    """The wildcard is only listened on inside a network namespace that has nothing but loopback."""
    script = (
        "import socket; from stagepipe.gateway.server import _listen; port = (s := _listen('::', 0)).getsockname()[1];"
        "[socket.create_connection((host, port)) for host in ('127.0.0.1', '::1')]"
    )
    command = [
        *in_namespace("--net", "ip link set lo up && ip address show lo | grep -q ::1"),
        sys.executable,
        "-c",
        script,
    ]
    assert subprocess.run(command, cwd=ROOT).returncode == 0


@pytest.mark.parametrize(("quota", "threads"), [("100000", "1"), ("400000", "2"), ("max", "16")])
def test_threads_stay_within_a_containers_quota(quota, threads):
    script = (
        "import os; os.cpu_count = lambda: 64; os.sched_getaffinity = lambda pid: range(64);"
        "from stagepipe.config.devices import default_threads; print(default_threads())"
    )
    limit = f"mount -t tmpfs none /sys/fs/cgroup && echo {quota} 100000 > /sys/fs/cgroup/cpu.max"
    command = [*in_namespace("--mount", limit), sys.executable, "-c", script]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() == threads
