"""Keys come from the environment or from a file: never from the command line, where any user could read them."""

import base64
import contextlib
import os
import re
from pathlib import Path
from typing import Literal

from stagepipe.config.document import read_text
from stagepipe.config.environment import KEY_VARIABLES
from stagepipe.config.plan import Plan
from stagepipe.errors import ConfigError
from stagepipe.protocol.hosts import endpoints_of

_CLUSTER_KEY_BYTES = 32


def read_key(kind: Literal["api", "admin", "cluster", "webhook"], file: Path | None) -> bytes | None:
    """The variable beats the file. A key that is given but empty is refused, since it would leave the server open."""
    variable = KEY_VARIABLES[kind]
    text = os.environ.get(variable, read_text(file) if file and variable not in os.environ else None)
    if text is None:
        return None
    if len(text.split()) != 1:
        raise ConfigError(f"{variable if variable in os.environ else file} must hold one key, with no spaces in it")
    return os.fsencode(text.strip())


def configured_keys(plan: Plan) -> tuple[bytes | None, bytes | None]:
    """The API key and the admin key."""

    def located(key: str) -> Path | None:
        name = getattr(plan.config.access, key)
        return plan.document.locate(name, ("access", key)) if name else None

    return read_key("api", located("api_key_file")), read_key("admin", located("admin_key_file"))


def webhook_secret(plan: Plan) -> bytes | None:
    """It is None if the config lists no host to call."""
    settings, key = plan.config.webhooks, ("webhooks", "secret_file")
    if not settings.hosts:
        return None
    try:
        endpoints_of(settings.hosts)
    except ValueError:
        raise plan.document.error(("webhooks", "hosts"), "expected HOST or HOST:PORT") from None
    text = read_key("webhook", plan.document.locate(settings.secret_file, key) if settings.secret_file else None)
    with contextlib.suppress(ValueError):
        if text and text.startswith(b"whsec_") and (secret := base64.b64decode(text[6:], validate=True)):
            return secret
    problem = f"it, or {KEY_VARIABLES['webhook']}, must hold `whsec_` and then base64"
    raise plan.document.error(key, f"{problem}, as from: echo whsec_$(openssl rand -base64 32)")


def new_cluster_key() -> bytes:
    return os.urandom(_CLUSTER_KEY_BYTES)


def cluster_key(file: Path | None) -> bytes | None:
    if (text := read_key("cluster", file)) is None:
        return None
    if not re.fullmatch(b"[0-9a-fA-F]{%d}" % (2 * _CLUSTER_KEY_BYTES), text):
        source = KEY_VARIABLES["cluster"] if KEY_VARIABLES["cluster"] in os.environ else file
        raise ConfigError(f"{source} does not hold a cluster key; make one with `stagepipe keygen`")
    return bytes.fromhex(text.decode())


def configured_cluster_key(plan: Plan) -> bytes | None:
    name = plan.config.cluster.key_file
    return cluster_key(plan.document.locate(name, ("cluster", "key_file")) if name else None)
