"""A Ray cluster of one node, which keeps to itself."""

import os
import tempfile

_OBJECT_STORE_BYTES = 2**30
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps a node on loopback.
}


def start() -> None:
    """Call it in a process of a `ProcessTree`, which removes what Ray leaves behind."""
    os.environ.update(_ENVIRONMENT)
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        _temp_dir=tempfile.gettempdir(),
    )
