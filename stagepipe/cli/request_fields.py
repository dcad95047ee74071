"""Puts the fields of a request together from flags, `--set` and a row, which a server sees as one layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stagepipe import schema
from stagepipe.config.document import Document
from stagepipe.config.hints import misplaced_key
from stagepipe.errors import ConfigError
from stagepipe.gateway.parsing.fields import flatten_fields
from stagepipe.protocol.request import Settings

_RIVALS = (
    ({"size"}, {"width", "height", "aspect_ratio"}),
    ({"width", "height"}, {"aspect_ratio"}),
    ({"num_frames"}, {"seconds", "duration"}),
    ({"seconds", "audio_length"}, {"duration"}),
    ({"num_inference_steps"}, {"steps"}),
    ({"sigmas"}, {"num_inference_steps", "steps", "flow_shift"}),
)
"""A default on the left would beat a field on the right that was asked for, so it is then left out."""


def over_defaults(defaults: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    beaten = {name for strong, weak in _RIVALS if weak & asked.keys() for name in strong}
    return {name: value for name, value in defaults.items() if name not in beaten} | dict(asked)


def request_defaults(overrides: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the flags give, over those of `--set defaults.FIELD=VALUE`."""
    settings = Document(Path("--set"), {})
    for override in overrides:
        name = schema.without_passwords(override.partition("=")[0])
        if name.partition(".")[0].strip() != "defaults":
            raise ConfigError(f"--set {name}: with --url, only defaults.FIELD=VALUE can be set")
        settings.set_text(override)
    defaults = {} if settings.data.get("defaults") is None else settings.data["defaults"]
    try:
        schema.parse(Settings, defaults, ("defaults",))
    except schema.FieldError as error:
        hint = misplaced_key(error.path) if isinstance(error, schema.UnknownKeyError) else None
        raise settings.error(error.path, hint or error.problem) from None
    return over_defaults(flatten_fields(defaults, []), {name: v for name, v in flags.items() if v is not None})
