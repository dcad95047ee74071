"""Imports torch and the model's libraries once, and then forks a local worker for each request.

A request is one descriptor on stdin: the new worker's lifeline, which `engine/replicas/local_launcher.py` describes.
When it forks, this process has one thread and has not started CUDA. Otherwise it spawns workers instead.
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import NoReturn

import msgspec

from stagepipe import logs
from stagepipe.protocol.forking import ForkServerArgs
from stagepipe.worker import local

logger = logging.getLogger("stagepipe.worker.fork_server")

_CUDA_NOT_INITIALIZED = 3
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main() -> None:
    args = msgspec.json.decode(sys.argv[1], type=ForkServerArgs)
    logs.configure(args.log_level, args.log_format)
    if args.may_fork:
        with _following_front_process(args.run_folder):
            _preload(args)
        if reason := _why_forking_is_unsafe():
            logger.info("workers are spawned and not forked, because %s", reason)
            again = msgspec.json.encode(msgspec.structs.replace(args, may_fork=False)).decode()
            _exec("stagepipe.worker.fork_server", again)
    _serve(args.run_folder)
    if not args.may_fork:
        _exec("stagepipe.worker.local")
    _reseed()
    local.main()


@contextlib.contextmanager
def _following_front_process(run_folder: str) -> Iterator[None]:
    """Watches for the front process's death during the imports, on a thread that is gone before any fork."""
    done, finish = os.pipe()

    def watch() -> None:
        poller = select.poll()
        poller.register(0, select.POLLHUP)
        poller.register(done, select.POLLHUP)
        if 0 in dict(poller.poll()):
            _exit_with_front_process((), run_folder)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield
    os.close(finish)
    watcher.join()
    os.close(done)


def _preload(args: ForkServerArgs) -> None:
    """An import that fails is left for the worker to repeat, since it can report the cause with its stage."""
    gc.disable()  # Imports are slower with it. A worker switches it on again once its stages are loaded.
    # Libraries ask whether there is a GPU as they are imported, and torch would start CUDA to find out.
    own_choice = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"
    with contextlib.suppress(Exception):
        for module in ("stagepipe.worker.session", *args.modules):
            importlib.import_module(module)
        if args.model and "/" in args.model:  # A bare name, such as `synthetic`, is no folder and no hub id.
            from stagepipe.stages.loading.components import import_model_classes

            import_model_classes(args.model, args.revision)
    del os.environ[_NVML_CHECK]
    os.environ.update({} if own_choice is None else {_NVML_CHECK: own_choice})
    gc.freeze()  # A collection in a worker would write to these objects, and so copy the pages that they share.


def _why_forking_is_unsafe() -> str | None:
    if threading.active_count() > 1:
        return "importing the libraries started a thread"
    with contextlib.suppress(OSError):  # There is no driver.
        if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return "importing the libraries started CUDA"
    return None


def _serve(run_folder: str) -> None:
    """Returns only in a new worker, whose stdin is then its lifeline."""
    requests, (woken, waker) = socket.socket(fileno=os.dup(0)), socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    lifelines: dict[int, int] = {}
    while True:
        if woken in select.select([requests, woken], [], [])[0]:
            woken.recv(4096)
            _report_exits(lifelines)
            continue
        request, received, _, _ = socket.recv_fds(requests, 1, 1)
        if not request:
            _exit_with_front_process(lifelines, run_folder)
        if not received:  # This process is out of descriptors. The launcher sees that lifeline close.
            continue
        try:
            if (pid := os.fork()) == 0:
                break
        except OSError as error:
            _write_line(received[0], -(error.errno or 1))
            os.close(received[0])
            continue
        with contextlib.suppress(OSError):  # Both sides set the group, so that it exists before anyone hears the pid.
            os.setpgid(pid, pid)
        lifelines[pid] = received[0]
        _write_line(lifelines[pid], pid)
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(received[0], 0)
    for descriptor in (*received, *lifelines.values(), requests.detach(), woken.detach(), waker.detach()):
        os.close(descriptor)


def _report_exits(lifelines: dict[int, int]) -> None:
    for pid in list(lifelines):
        exited, status = os.waitpid(pid, os.WNOHANG)
        if exited:
            _write_line(lifelines[pid], os.waitstatus_to_exitcode(status))
            os.close(lifelines.pop(pid))


def _write_line(lifeline: int, number: int) -> None:
    with contextlib.suppress(OSError):  # The front process has given the worker up.
        os.write(lifeline, b"%d\n" % number)


def _exit_with_front_process(workers: Iterable[int], run_folder: str) -> NoReturn:
    """The front process has died. A worker that is frozen would not notice that by itself."""
    shutil.rmtree(run_folder, ignore_errors=True)
    for pid in workers:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _reseed() -> None:
    """Otherwise every worker would draw the same numbers from the global generators."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _exec(module: str, *arguments: str) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])


if __name__ == "__main__":
    main()
