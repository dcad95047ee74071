"""Matches a request's input files to one of the model's modes, and takes a job's size and length from them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from stagepipe.admission.defaults import WIDEST_ASPECT, aspect_of, size_of, size_with_aspect
from stagepipe.errors import RequestError
from stagepipe.protocol.inputs import InputFacts, MediaFacts, images_among, param_of
from stagepipe.protocol.request import InputKind, Limits, Modality, Settings
from stagepipe.protocol.rules import InputMode, ModelRules

_NOUNS: dict[InputKind, str] = {
    "image": "reference image",
    "mask": "mask",
    "last_frame": "last frame",
    "video": "video",
}
_SOURCES: dict[str, tuple[InputKind, ...]] = {"text": (), "image": ("image",), "video": ("video",)}
_ASPECT_TOLERANCE = 0.05


def modes_of(rules: ModelRules, *modalities: Modality) -> tuple[InputMode, ...]:
    """A model that declares none has one for each source among its tasks."""
    return rules.modes or tuple(
        InputMode(needs=needs)
        for source, needs in _SOURCES.items()
        if any(f"{source}-to-{modality}" in rules.tasks for modality in modalities)
    )


def kind_fields(kinds: Collection[InputKind]) -> dict[str, Any]:
    """The fields of a ResolvedRequest that say which inputs it has."""
    others = tuple(kind for kind in _NOUNS if kind in kinds and kind != "image")
    return {"has_image": "image" in kinds, "other_inputs": others}


def may_mask_by_transparency(rules: ModelRules) -> bool:
    return "image" in rules.modalities and any(mode.takes(("image", "mask")) for mode in rules.modes)


def match_inputs(rules: ModelRules, modality: Modality, inputs: InputFacts) -> tuple[InputMode, list[InputKind]]:
    kinds = [kind for kind in _NOUNS if kind in inputs]
    for name, facts in inputs.items():
        if modality != "video" and (facts.num_frames or name == "last_frame"):
            raise _unsupported(name, f"this input is only for making a video, and the output is {modality}")
    if modality == "image" and kinds == ["image"] and inputs["image"].is_transparent:
        kinds += ["mask"] if may_mask_by_transparency(rules) else []
    if "extend" in inputs and not any(mode.takes(["image"]) or mode.takes(kinds) for mode in modes_of(rules, modality)):
        raise _unsupported("extend", "this model cannot go on from a clip, since it makes no video from one image")
    mode = mode_for(rules, modality, kinds)
    if (count := len(images_among(inputs))) > mode.max_images:
        most = "only one reference image" if mode.max_images == 1 else f"at most {mode.max_images} reference images"
        raise _unsupported("image", f"this model takes {most}, got {count}")
    return mode, kinds


def mode_for(rules: ModelRules, modality: Modality, kinds: Sequence[InputKind]) -> InputMode:
    """The first that takes these inputs. Otherwise the error names one input to add or to leave out."""
    modes = modes_of(rules, modality)
    if mode := next((mode for mode in modes if mode.takes(kinds)), None):
        return mode
    tasks = f"it does {', '.join(rules.tasks)}"
    for kind in kinds:
        if not any(kind in (*mode.needs, *mode.may_have) for mode in modes):
            raise _unsupported(kind, f"this model takes no {_NOUNS[kind]}; {tasks}")
    incomplete = [mode for mode in modes if set(kinds) <= {*mode.needs, *mode.may_have}]
    if lacking := min(([kind for kind in mode.needs if kind not in kinds] for mode in incomplete), key=len, default=[]):
        beside = f" with a {_listed(kinds)}" if kinds else ""
        raise _unsupported(lacking[0], f"this model needs a {_listed(lacking)}{beside}; {tasks}")
    if not kinds:
        raise _unsupported("modality", f"this model cannot make {modality}; {tasks}")
    raise _unsupported(kinds[-1], f"this model cannot use a {_listed(kinds)} at once")


class InputShaper:
    """Fills in the size, length and frame rate that a request leaves to its input files."""

    def __init__(
        self, rules: ModelRules, limits: Limits, asked: Settings, inputs: InputFacts, warnings: list[str]
    ) -> None:
        self._rules, self._limits, self._asked, self._inputs, self._warnings = rules, limits, asked, inputs, warnings

    def shaped(self, values: dict[str, Any], mode: InputMode) -> dict[str, Any]:
        inputs, asked = self._inputs, self._asked
        main = next((inputs[name] for name in ("extend", "video", *_NOUNS) if name in inputs), None)
        if main is None or values["modality"] == "audio":
            return values
        values = dict(values)
        if not (size_of(asked) or asked.width or asked.height or aspect_of(asked.aspect_ratio)):
            keeps_size = mode.keeps_size or "extend" in inputs
            size = self._own_size(main) if keeps_size else self._size_like(main, values["width"], values["height"])
            values["width"], values["height"] = size
        if "extend" in inputs:
            values |= self._extension(main, values)
        elif clips := {name: facts for name, facts in inputs.items() if facts.num_frames}:
            values |= self._as_long_as(clips, values)
        if (mask := inputs.get("mask")) and abs(math.log(_aspect(mask) / _aspect(main))) > _ASPECT_TOLERANCE:
            shapes = f"{mask.width}x{mask.height} to the proportions of {main.width}x{main.height}"
            self._warnings.append(f"the mask was stretched from {shapes}")
        return values

    def _size_like(self, source: MediaFacts, usual_width: int, usual_height: int) -> tuple[int, int]:
        """The default size's area, in the input's proportions."""
        aspect = min(max(_aspect(source), 1 / WIDEST_ASPECT), WIDEST_ASPECT)
        return size_with_aspect(aspect, usual_width, usual_height, self._rules.side_multiple)

    def _own_size(self, source: MediaFacts) -> tuple[int, int]:
        multiple, sides = self._rules.side_multiple, (source.width, source.height)
        scale = min(1, math.sqrt(self._limits.max_pixels / math.prod(sides)), self._rules.max_side / max(sides))
        width, height = (max(int(side * scale) // multiple, 1) * multiple for side in sides)
        if (width, height) != sides:
            reason = "that is as large as the limits allow" if scale < 1 else f"sides are multiples of {multiple}"
            self._warnings.append(f"the input's size, {sides[0]}x{sides[1]}, became {width}x{height}: {reason}")
        return width, height

    def _as_long_as(self, clips: dict[str, MediaFacts], values: dict[str, Any]) -> dict[str, Any]:
        """A clip's frames are used one for one, from its start."""
        step, asked = self._rules.frame_multiple, self._asked
        lengths = {name: clip.num_frames or 0 for name, clip in clips.items()}
        name = min(lengths, key=lengths.__getitem__)
        fps = round(asked.fps or 0) or self._whole_fps(clips.get("video", clips[name])) or values["fps"]
        wanted = asked.num_frames or (asked.seconds and max(1, round(asked.seconds * fps)))
        if wanted and wanted > lengths[name]:
            raise _invalid(name, f"the clip has {lengths[name]} frames, fewer than the {wanted} that were asked for")
        longest = (lengths[name] - 1) // step * step + 1
        if longest < (fewest := max(self._rules.min_frames, 1)):
            raise _invalid(name, f"the clip has {lengths[name]} frames, and this model needs {fewest} or more")
        allowed = (self._limits.max_frames - 1) // step * step + 1
        num_frames = min(int(wanted) // step * step + 1 if step > 1 else int(wanted), longest) if wanted else 0
        if wanted and num_frames != wanted:
            self._warnings.append(f"num_frames {wanted} was rounded to {num_frames}: lengths are {step}k+1")
        num_frames = num_frames or min(longest, allowed)
        for each, length in lengths.items():
            if length > num_frames:
                self._warnings.append(f"only the first {num_frames} of the {each}'s {length} frames were used")
        if "video" in clips and clips["video"].has_sound:
            self._warnings.append("the video's sound was dropped")
        return {"fps": fps, "num_frames": num_frames, "seconds": None}

    def _extension(self, clip: MediaFacts, values: dict[str, Any]) -> dict[str, Any]:
        """The model makes the clip's last frame again, and `seconds` is how much comes after that."""
        asked = self._asked
        if asked.enable_frame_interpolation:
            raise _invalid("enable_frame_interpolation", "an extension keeps the frame rate of its clip")
        fps = self._whole_fps(clip) or values["fps"]
        if asked.fps and round(asked.fps) != fps:
            raise _invalid("fps", f"an extension keeps the frame rate of its clip, which is {fps}")
        num_frames = values.get("num_frames") or max(1, round(values["seconds"] * fps)) + 1
        if clip.has_sound and clip.fps is None:
            self._warnings.append("the clip's sound was dropped, because an array does not give its sample rate")
        fixed = {"fps": fps, "enable_frame_interpolation": False, "source_frames": clip.num_frames}
        return fixed | {"num_frames": num_frames, "seconds": None}

    def _whole_fps(self, clip: MediaFacts) -> int | None:
        if clip.fps is None:
            return None
        fps = min(max(round(clip.fps), 1), 240)
        if not math.isclose(fps, clip.fps, rel_tol=1e-4):
            self._warnings.append(f"the clip's frame rate, {clip.fps:.4g}, was rounded to {fps}")
        return fps


def _aspect(source: MediaFacts) -> float:
    return source.width / source.height


def _listed(kinds: Sequence[InputKind]) -> str:
    return " and a ".join(_NOUNS[kind] for kind in kinds)


def _invalid(field: str, problem: str) -> RequestError:
    return RequestError(f"{field}: {problem}", param=field)


def _unsupported(name: str, problem: str) -> RequestError:
    return RequestError(f"{param_of(name)}: {problem}", param=param_of(name), code="unsupported_parameter")
