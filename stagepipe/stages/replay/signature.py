"""Reads from a pipeline class's `__call__` what it makes, which inputs it takes, and which arguments."""

import inspect
import re
import typing
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from stagepipe.errors import StartupError
from stagepipe.protocol.request import ArgumentValue, GenerationRequest, InputKind, Modality, ResolvedRequest, Settings
from stagepipe.protocol.rules import Argument, InputMode

FIELDS = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "width": ("width",),
    "height": ("height",),
    "num_frames": ("num_frames", "video_length", "frames"),
    "fps": ("frame_rate", "fps"),
    "audio_length": ("duration", "audio_duration", "audio_duration_s", "audio_end_in_s", "audio_length_in_s"),
    "num_inference_steps": ("num_inference_steps",),
    "guidance_scale": ("guidance_scale",),
    "true_cfg_scale": ("true_cfg_scale",),
    "strength": ("strength",),
    "sigmas": ("sigmas",),
}
"""For each request field, the names that pipelines have for it."""
INPUTS: dict[InputKind, tuple[str, ...]] = {
    "image": ("image", "reference_images", "images", "input_images", "reference_image", "control_image"),
    "mask": ("mask_image", "mask"),
    "last_frame": ("last_image",),
    "video": ("video",),
}

# Most pipelines give a default of None to an input that they cannot do without, so the class's name has to tell.
_NEEDED_BY: dict[InputKind, str] = {
    "image": "Img2Img|ImageTo|Image2|I2[IV]|Edit|Inpaint|Fill|Pix2Pix|Control|Adapter|Upscale|Variation|Layered",
    "mask": "Inpaint|Fill",
    "video": "VideoToVideo|Video2|V2V",
}
_CONTROLS = ("control_image", "control_video", "conditioning_frames")
"""These too are needed in spite of their default. A request has no field for one beside its image or its video."""
_NOT_FOR_REQUESTS = re.compile(
    r"num_\w+_per_prompt|batch_size|output_type|return_dict|callback.*|generator|.*_kwargs|padding_mask_crop"
)
_CAPPED = re.compile(
    r"\w*num_\w+|\w*max_new_tokens|\w*max_\w*(length|seconds|size)|min_seconds|\w+_duration|\w*resolution(_scale)?"
    r"|layers|(ensemble|frame)_size|upsampling_(width|height)|prompt_reps|fonts"
)
"""These add work that the limits do not see, or name files on the server."""
_TAKEN = {*GenerationRequest.__struct_fields__, *dir(ResolvedRequest), "model", "stream", "response_format", "user"}
_SCALARS = (bool, int, float, str)
_MOST_IMAGES = 10
_MOST_TOKENS = 2048


def parameters_of(method: Any) -> dict[str, inspect.Parameter]:
    """Its named ones, without `self`."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}


class CallSignature:
    """Maps requests onto one pipeline class."""

    def __init__(self, cls: Any, parameters: dict[str, inspect.Parameter] | None = None) -> None:
        self.cls, self.name = cls, cls.__name__
        self.parameters = parameters or parameters_of(cls.__call__)
        self.fields = self._names_for(FIELDS)
        self.inputs: dict[InputKind, str] = self._names_for(INPUTS)

    @cached_property
    def modality(self) -> Modality:
        if "num_frames" in self.fields or "video" in self.inputs or "num_videos_per_prompt" in self.parameters:
            return "video"
        return "audio" if "audio_length" in self.fields else "image"

    @property
    def impossible_arguments(self) -> list[str]:
        """Those that it must be given, and that no request can give."""
        known = {*self.fields.values(), *self.inputs.values()}
        needed = [name for name, one in self.parameters.items() if one.default is one.empty or name in _CONTROLS]
        return [name for name in needed if name not in known]

    def require_servable(self) -> None:
        if needed := self.impossible_arguments:
            raise StartupError(
                f"{self.name} cannot be served: it needs {', '.join(needed)}, which no request can give. "
                "Set `pipeline` to a class that starts from a prompt, an image or a video, or write a stage of your own"
            )

    def default_of(self, field: str) -> Any:
        default = self.parameters[self.fields[field]].default if field in self.fields else None
        return default if type(default) in _SCALARS else None

    def defaults(self) -> Settings:
        """A field that the pipeline takes, and that a request can always leave empty, gets an empty default."""
        found = {field: self.default_of(field) for field in self.fields.keys() - {"prompt", "sigmas"}}
        for field in ("guidance_scale", "true_cfg_scale", "strength", "audio_length"):
            found[field] = None if found.get(field) is None else float(found[field])
        if "negative_prompt" in found:
            found["negative_prompt"] = found["negative_prompt"] or ""
        width, height = found.pop("width", None), found.pop("height", None)
        found["fps"] = round(found["fps"]) if found.get("fps") else None
        return Settings(**found, size=f"{width}x{height}" if width and height else None)

    def mode(self, defaults: Settings, max_images: int | None) -> InputMode:
        needs = tuple(kind for kind in self.inputs if self._needs(kind))
        return InputMode(
            needs=needs,
            may_have=tuple(kind for kind in self.inputs if kind not in needs),
            max_images=max_images or (_MOST_IMAGES if self.takes_several_images else 1),
            defaults=defaults,
            keeps_size="width" not in self.fields and bool(needs),
        )

    @property
    def takes_several_images(self) -> bool:
        """Elsewhere a list of images is a batch, one for each prompt."""
        name = self.inputs.get("image", "")
        is_listed = name == "image" and "list[" in (kind := str(self.parameters[name].annotation)).lower()
        return name.endswith("images") or (is_listed and "Tensor" not in kind and not self._needs("image"))

    @cached_property
    def arguments(self) -> dict[str, ArgumentValue | Argument]:
        """The other parameters that hold plain data. One with no plain default is text or JSON, empty until set."""
        known, found = {*self.fields.values(), *self.inputs.values()}, dict[str, ArgumentValue | Argument]()
        for name, parameter in self.parameters.items():
            default = parameter.default
            if name in known or name in _TAKEN or _NOT_FOR_REQUESTS.fullmatch(name):
                continue
            if name == "max_sequence_length" and type(default) is int:
                found[name] = Argument(default, minimum=1, maximum=max(default, _MOST_TOKENS))
            elif type(default) in _SCALARS and self._holds_only(parameter, type(default)):
                is_fraction = type(default) is int and "float" in str(parameter.annotation)
                found[name] = float(default) if is_fraction else default
            elif self._holds_plain_data(parameter):
                is_text = re.search(r"\bstr\b(?!\])", str(parameter.annotation))
                found[name] = "" if is_text else Argument("", is_json=True)
        for name in filter(_CAPPED.fullmatch, found.keys() - {"max_sequence_length"}):
            rule = found[name]
            found[name] = replace(rule if isinstance(rule, Argument) else Argument(rule), is_capped=True)
        return found

    def _needs(self, kind: InputKind) -> bool:
        parameter = self.parameters[self.inputs[kind]]
        return parameter.default is parameter.empty or bool(re.search(_NEEDED_BY.get(kind, "$^"), self.name))

    def _names_for(self, table: dict[Any, tuple[str, ...]]) -> dict[Any, str]:
        found = {key: next((name for name in names if name in self.parameters), "") for key, names in table.items()}
        return {key: name for key, name in found.items() if name}

    @staticmethod
    def _holds_only(parameter: inspect.Parameter, kind: type) -> bool:
        return not any(typing.get_origin(member) for member in typing.get_args(parameter.annotation)) or kind is str

    @staticmethod
    def _holds_plain_data(parameter: inspect.Parameter) -> bool:
        words = set(re.findall(r"\w+", str(parameter.annotation).lower())) - {"class", "typing", "none", "nonetype"}
        plain = {"bool", "int", "float", "str", "list", "tuple", "optional", "union"}
        return words <= plain or isinstance(parameter.default, list | tuple)
