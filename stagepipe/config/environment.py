"""Names the environment variables that hold keys, and keeps them from child processes."""

import os

KEY_VARIABLES = {
    "api": "STAGEPIPE_API_KEY",
    "admin": "STAGEPIPE_ADMIN_KEY",
    "cluster": "STAGEPIPE_CLUSTER_KEY",
    "webhook": "STAGEPIPE_WEBHOOK_SECRET",
}


def environment_without_keys() -> dict[str, str]:
    """A process that imports stages gets this, since it has no use for the server's keys."""
    return {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES.values()}
