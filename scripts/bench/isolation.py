"""A network namespace with nothing but loopback.

Ray's ports take no key, and whatever its settings it may ask cloud metadata addresses where it is.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_MARK = "STAGEPIPE_BENCH_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    return _MARK in os.environ


def restart_isolated() -> None:
    """Run this command again in the namespace. Returns there, or here if the system allows none."""
    if is_isolated():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    elif shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0:
        os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {_MARK: "1"})
