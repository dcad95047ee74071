"""Finds the checkpoint and the weights files that a config names, and picks the preset for a checkpoint."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagepipe import schema
from stagepipe.config.document import Document
from stagepipe.config.presets import DEMO_MODEL, expand, with_variables
from stagepipe.errors import StartupError
from stagepipe.schema import FieldError

if TYPE_CHECKING:
    from stagepipe.config.hub import HubRepository

INDEX = "model_index.json"
INDEXES = (INDEX, "modular_model_index.json")
"""The first that a checkpoint has counts."""
ANY_PIPELINE = "diffusers"
"""The preset that serves whatever has no other."""
ONE_FILE = (
    "one weights file, not a whole checkpoint. Name the checkpoint that it was made from as the model, "
    "and add --set weights.transformer=FILE (or weights.text_encoder, or weights.vae)"
)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_PICKLES = (".pth", ".pt", ".ckpt", ".bin")
_WEIGHTS = (".safetensors", ".sft", ".gguf")
_PRESETS = {
    "WanPipeline": "wan_t2v",
    "WanImageToVideoPipeline": "wan_i2v",
    "WanDMDPipeline": "fastwan",
    "FluxPipeline": "flux",
    "QwenImagePipeline": "qwen_image",
    "ZImagePipeline": "z_image",
    "LTX2Pipeline": "ltx2",
    "StableAudio3Pipeline": "stable_audio",
    "Cosmos3OmniPipeline": "cosmos_policy",
    "Cosmos3OmniDiffusersPipeline": "cosmos_policy",
}
_WITH_TWO_EXPERTS = {"wan_t2v": "wan22_t2v", "wan_i2v": "wan22_i2v"}
_ORIGINAL_WAN = re.compile(r"(?:Wan-AI/|/(?:.*/)?)(Wan2\.\d-[\w.-]*\d(?:B|P))")


def locate_model(model: str | None, document: Document, revision: str | None) -> str | None:
    """An absolute path for a folder; a hub id stays as it is."""
    if model is None:
        return None
    if os.path.expandvars(model) == "demo":
        return str(DEMO_MODEL)
    key = ("model",)
    if (found := document.find(model, key)) and found.is_dir():
        return str(found)
    name = with_variables(model, key)
    if is_weights_file(name):
        raise FieldError(key, f"{name} is {ONE_FILE}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise FieldError(key, f"there is no folder {name}")
    if "/" in name and (parent := document.find(name.partition("/")[0], key)) and parent.is_dir():
        # A mistyped path looks like a hub id. Unless the hub or its cache knows that id, the path was meant.
        try:
            checkpoint_folder(name, revision)
        except StartupError as error:
            known = [f"{name.partition('/')[0]}/{one.name}" for one in _checkpoints_in(parent, "*")]
            hint = f"; {schema.suggest(name, known)}" if known else ""
            raise FieldError(key, f"there is no folder {name}{hint} (As a hub id: {error})") from None
    return name


def locate_weights(weights: Mapping[str, str], document: Document) -> dict[str, str]:
    """By component: an absolute path, or `OWNER/REPO/FILE` on the hub."""
    located = {}
    for component, given in weights.items():
        key = ("weights", component)
        found, name = document.find(given, key), with_variables(given, key)
        if name.lower().endswith(_PICKLES):
            raise FieldError(key, f"{name} is a pickle, which is never loaded; use a .safetensors or .gguf copy of it")
        if found and not found.is_file():
            raise FieldError(key, f"{name} is a folder; name one .safetensors or .gguf file")
        parts = name.split("/")
        is_on_hub = len(parts) > 2 and HUB_ID.fullmatch("/".join(parts[:2])) and not document.find(parts[0], key)
        if not (found or is_on_hub):
            raise FieldError(key, f"there is no file {name}")
        located[component] = str(found or name)
    return located


def may_be_model(name: str) -> bool:
    """Whether a name that is no config file and no preset is a folder, or has the form of a hub id."""
    is_hub_id = HUB_ID.fullmatch(name) and not name.lower().endswith((".yaml", ".yml", ".json"))
    return bool(is_hub_id) or (bool(name) and os.path.isdir(expand(name)))  # noqa: PTH112 - is_dir can raise


def is_weights_file(name: str) -> bool:
    return name.lower().endswith(_WEIGHTS + _PICKLES)


def checkpoint_folder(model: str, revision: str | None) -> Path:
    """A folder that holds the checkpoint's index, which for a hub model is all that is fetched."""
    if Path(model).is_absolute():
        return require_index(model, Path(model))
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():  # The file is tiny, and a bar would break a log of JSON lines.
        return open_on_hub(model, revision, list(INDEXES))[1]


def open_on_hub(model: str, revision: str | None, patterns: list[str]) -> tuple["HubRepository", Path]:
    """The checkpoint's repository, and the folder into which the files that match have been fetched."""
    from stagepipe.config.hub import FetchError, HubRepository  # Slow to import, and a folder has no use for it.

    if "/" not in model:
        raise FetchError(model, "it is no folder here, and a hub id has the form OWNER/NAME")
    repository = HubRepository(model, revision)
    try:
        return repository, require_index(model, repository.download(patterns))
    except FetchError as error:
        if advice := _how_to_convert(model):
            raise StartupError(f"{error.reason}. {advice}", code=error.code) from None
        raise


def require_index(model: str, folder: Path) -> Path:
    if index_in(folder).exists():
        return folder
    if index_in(folder.parent).exists():
        advice = f"It is one component of {folder.parent}; name that folder"
    elif inside := _checkpoints_in(folder, "*", "snapshots/*"):
        advice = f"There is one in {inside[0]}"
    else:
        advice = _how_to_convert(model) or "Name one that is; `weights` then puts single files in place of its parts"
    raise StartupError(f"{model} is not a Diffusers-format checkpoint: {INDEX} is missing. {advice}")


def preset_for(model: str, revision: str | None) -> str:
    """The preset whose stages serve this checkpoint."""
    index = read_index(checkpoint_folder(model, revision))
    preset = _PRESETS.get(str(index.get("_class_name")), ANY_PIPELINE)
    if preset in _WITH_TWO_EXPERTS and index.get("expand_timesteps"):
        return "wan_ti2v"
    return _WITH_TWO_EXPERTS.get(preset, preset) if index.get("boundary_ratio") is not None else preset


def index_in(folder: Path) -> Path:
    return next((folder / name for name in INDEXES if (folder / name).exists()), folder / INDEX)


def read_index(folder: Path) -> dict[str, Any]:
    """In the classic form. A Modular index also says where each component is, and that goes under `_sources`."""
    index, sources = read_json(index_in(folder)), {}
    for name, entry in index.items():
        match entry:
            case [library, class_name, dict(source)]:
                sources[name] = source | {"repo": source.get("pretrained_model_name_or_path") or source.get("repo")}
                # The class is null for a component that was not loaded when the index was saved.
                named = [library, class_name] if class_name else source.get("type_hint")
                is_named = isinstance(named, list) and any(named)
                index[name] = (named if is_named else ["diffusers", "AutoModel"]) if sources[name]["repo"] else None
    return index | {"_sources": sources} if sources else index


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path} is missing: this is not a whole Diffusers-format checkpoint") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(data, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return data


def _checkpoints_in(folder: Path, *patterns: str) -> list[Path]:
    return sorted({index.parent for one in patterns for name in INDEXES for index in folder.glob(f"{one}/{name}")})


def _how_to_convert(model: str) -> str | None:
    """For the checkpoints that their authors publish in a format of their own."""
    if original := _ORIGINAL_WAN.fullmatch(model):
        return f"That is Wan's original layout; use Wan-AI/{original[1]}-Diffusers"
    if model.startswith("stabilityai/stable-audio-3"):
        return (
            "Stable Audio 3 is not published in Diffusers' format. In a checkout of Diffusers, run `python "
            f"scripts/convert_stable_audio_3_to_diffusers.py --checkpoint_path {model} --output_dir FOLDER`, "
            "and then add --model FOLDER"
        )
    return None
