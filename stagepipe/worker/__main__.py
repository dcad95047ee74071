"""A worker that the local launcher starts. Its stdin is a pipe that closes when the front process ends."""

import argparse
import gc
import os
import shutil
import signal
import threading

from stagepipe import logs


def _die_with_front_process(run_folder: str) -> None:
    while os.read(0, 1):
        pass
    shutil.rmtree(run_folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # The group is ours, and holds whatever a stage started.


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("--id", "--stage", "--control", "--run-folder", "--log-level", "--log-format"):
        parser.add_argument(name, required=True)
    arguments = parser.parse_args()
    threading.Thread(target=_die_with_front_process, args=[arguments.run_folder], daemon=True).start()
    logs.configure(arguments.log_level, arguments.log_format, stage=arguments.stage, worker=arguments.id)

    gc.disable()  # Imports take a fifth longer with it. It is switched on again once the stages are loaded.
    from stagepipe.worker.session import serve_on_this_host  # Imports torch: slow enough to need the watch above.

    serve_on_this_host(arguments.id, arguments.control)


if __name__ == "__main__":
    main()
