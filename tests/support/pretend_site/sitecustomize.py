"""With this folder on PYTHONPATH, every worker runs on pretend cards."""

import sys

if {"stagepipe.worker.fork_server", "stagepipe.worker.local", "--launched-as"} & {*sys.orig_argv}:
    from tests.support.pretend_gpu import PretendGpus

    gpus = PretendGpus()
    installed = gpus.installed()  # Dropping this would undo it.
    installed.__enter__()
