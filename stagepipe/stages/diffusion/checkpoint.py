"""Reads and checks the files that every family's checkpoint has."""

from typing import Any

from stagepipe.errors import StartupError
from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.internals import EULER, UNIPC
from stagepipe.stages.loading.components import component_class
from stagepipe.stages.model_files import ModelFiles

_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")


def read_index(model: ModelFiles, family: str, *pipelines: str) -> dict[str, Any]:
    """model_index.json, if it names one of `pipelines`."""
    index = model.read_json("model_index.json")
    if (found := index.get("_class_name")) not in pipelines:
        raise StartupError(
            f"the {family} stages serve {', '.join(pipelines)} checkpoints, but this is a {found}; "
            "use diffusers.encoder, diffusers.denoiser and diffusers.decoder"
        )
    return index


def read_scheduler(model: ModelFiles, *kinds: str) -> dict[str, Any]:
    """The scheduler's config, if it is one of `kinds`: by default, any that can be resumed."""
    config, kinds = model.read_json("scheduler/scheduler_config.json"), kinds or (UNIPC, EULER)
    if (kind := config.get("_class_name")) not in kinds:
        raise StartupError(f"the scheduler must be one of {', '.join(kinds)}, got {kind}")
    return config


def load_tokenizer(context: StageContext, name: str = "tokenizer") -> Any:
    folder = context.model.folder / name
    # Transformers would build one with no words, and every prompt would give the same result.
    if not any((folder / file).is_file() for file in _VOCABULARIES):
        raise StartupError(f"the tokenizer's vocabulary is missing from {folder}")
    cls = component_class(context, name)
    try:
        return cls.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        # Transformers takes a spiece.model that it cannot parse for a tiktoken file, and asks for that package.
        cause = "its SentencePiece model is damaged" if "tiktoken" in str(error).lower() else error
        raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from None
