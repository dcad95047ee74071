"""Reads what a checkpoint's config files say about its pipeline: its parts, who owns each, and its rules."""

import dataclasses
import re
from functools import cached_property
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from stagepipe import logs, schema
from stagepipe.errors import StartupError
from stagepipe.protocol.request import InputKind, ResolvedRequest, Settings
from stagepipe.protocol.rules import ModelRules, Task
from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.internals import EULER
from stagepipe.stages.loading.components import component_class, library
from stagepipe.stages.loading.known_checkpoints import with_authors_settings
from stagepipe.stages.lora import unet_keys
from stagepipe.stages.replay.hints import hints_for
from stagepipe.stages.replay.modular import ModularCheckpoint
from stagepipe.stages.replay.signature import CallSignature, parameters_of
from stagepipe.stages.replay.turn import Owner

_DENOISERS = re.compile(r"(prior_)?(transformer|unet|controlnet|prior|unconditional_transformer)(_\d)?|decoder|model")
_AFTER_DECODING = re.compile(r"vocoder|safety_checker|watermarker|\w+_decoder|\w+_detokenizer")
_RENAMED = {"Cosmos3OmniDiffusersPipeline": "Cosmos3OmniPipeline"}
_AUTO_TASKS = ("IMAGE2IMAGE", "INPAINT", "IMAGE2VIDEO", "VIDEO2VIDEO")
_USUAL_LATENT_SIDE = 128
_USUAL = {
    "image": Settings(num_inference_steps=50),
    "video": Settings(num_inference_steps=50, num_frames=81, fps=16),
    "audio": Settings(num_inference_steps=50, audio_length=10.0),
}


class PipelineCheckpoint:
    """Describes one checkpoint as the replay stages serve it. It reads no weights."""

    def __init__(self, context: StageContext) -> None:
        self._model = model = context.model
        self.index = model.read_json("model_index.json")
        named = model.pipeline or str(self.index.get("_class_name"))
        cls = _pipeline_class(_RENAMED.get(named, named))
        listed = [name for name, entry in self.index.items() if isinstance(entry, list) and entry and entry[0]]
        is_classic = issubclass(cls, library("diffusers").DiffusionPipeline)
        self.modular = None if is_classic else ModularCheckpoint(cls, self.index, listed)
        self.main: CallSignature = self.modular.workflows[0] if self.modular else CallSignature(cls)
        self.main.require_servable()
        karras = getattr(context.options, "use_karras_sigmas", None)
        self.scheduler_changes: dict[str, object] = {} if karras is None else {"use_karras_sigmas": karras}
        """The settings that an option puts in the place of the scheduler's own."""
        self.hints = hints_for(self.main.name, model, is_generic=context.uses.startswith("diffusers."))
        taken = self.modular.loads if self.modular else parameters_of(cls.__init__)
        wanted = [name for name in listed if name in taken and name not in self.hints.unused]
        model.require_own(wanted)
        self.classes = {name: component_class(context, name) for name in wanted}
        for name in wanted:
            if self.classes[name].__name__.startswith("AutoModel"):
                raise StartupError(f"the checkpoint's index must name the class of '{name}' itself, not an AutoModel")
            if "Multi" in self.classes[name].__name__ and name in ("controlnet", "adapter"):
                raise StartupError(
                    f"'{name}' is several models, and a request can give only one control image. "
                    "Save the pipeline with one of them, and serve that folder"
                )
        self.models = [name for name, cls in self.classes.items() if issubclass(cls, torch.nn.Module)]
        self.denoisers = [name for name in self.models if _DENOISERS.fullmatch(name)]
        self.denoisers.sort(key=lambda name: not name.startswith(("transformer", "unet")))
        if not self.denoisers:
            raise StartupError(f"{self.main.name} cannot be served: it has no transformer or UNet to denoise with")
        if self.denoisers[0] == "unet" and isinstance(layers := self.config("unet").get("layers_per_block"), int):
            self.hints = dataclasses.replace(self.hints, layout=unet_keys.layout(layers))
        others = [name for name in self.models if not self.is_autoencoder(name)]
        self.encoders = [name for name in others if self.owner_of(name, "forward") == "encoder"]
        """The models that only the encoder runs."""

    @cached_property
    def signatures(self) -> list[CallSignature]:
        """The main class, and those that Diffusers' auto pipelines would pick for the inputs that it does not take."""
        if self.modular:
            return list(self.modular.workflows)
        if self._model.pipeline or self.main.modality == "audio" or self.hints.rules.get("modes"):
            return [self.main]
        with logs.muted():  # It imports every pipeline, and some miss packages that they would like.
            from diffusers.pipelines import auto_pipeline

        family, found = auto_pipeline._get_model(self.main.name), {self.main.name: self.main}
        for task in _AUTO_TASKS:
            if cls := getattr(auto_pipeline, f"AUTO_{task}_PIPELINES_MAPPING").get(family):
                found.setdefault(cls.__name__, CallSignature(cls))
        return [signature for signature in found.values() if not signature.impossible_arguments]

    def signature_for(self, request: ResolvedRequest) -> CallSignature:
        modes = zip(self.signatures, self.rules.modes, strict=True)
        return next(signature for signature, mode in modes if mode.takes(request.input_kinds))

    def is_autoencoder(self, name: str) -> bool:
        return all(hasattr(self.classes[name], method) for method in ("encode", "decode"))

    def owner_of(self, name: str, method: str) -> Owner:
        if name in self.denoisers:
            return "denoiser"
        is_last = "decode" in method if self.is_autoencoder(name) else _AFTER_DECODING.fullmatch(name)
        return "decoder" if is_last else "encoder"

    def owned_by(self, owner: Owner) -> list[str]:
        """The encoder has an autoencoder's first half only if a request can bring something to encode."""
        takes_inputs = any(mode.needs or mode.may_have for mode in self.rules.modes)
        methods = ("encode", "decode") if takes_inputs else ("decode",)
        return [name for name in self.models if any(self.owner_of(name, method) == owner for method in methods)]

    def config(self, name: str) -> dict[str, Any]:
        """With the class's own defaults for what the file leaves out."""
        cls = self.classes.get(name)
        if cls is None:
            return dict(getattr(self.modular and self.modular.made.get(name), "config", {}))
        file = getattr(cls, "config_name", "config.json")
        defaults = {
            key: one.default for key, one in parameters_of(cls.__init__).items() if one.default is not one.empty
        }
        return (
            defaults | self._model.read_json(f"{name}/{file}") | (self.scheduler_changes if name == "scheduler" else {})
        )

    @cached_property
    def vae(self) -> str | None:
        return next((name for name in sorted(self.models, key=len) if self.is_autoencoder(name)), None)

    @cached_property
    def ratios(self) -> tuple[int, int]:
        """Of pixels to latents, in space and in time."""
        if self.vae is None or self.main.modality == "audio":
            return 1, 1
        config = self.config(self.vae)
        if halvings := config.get("temperal_downsample"):
            return config.get("scale_factor_spatial") or 2 ** len(halvings), 2 ** sum(halvings)
        with torch.device("meta"):
            vae = self.classes[self.vae].from_config(config)
        spatial, temporal = (
            getattr(vae, f"{side}_compression_ratio", None) or config.get(f"{side}_compression_ratio")
            for side in ("spatial", "temporal")
        )
        return int(spatial or 2 ** (len(config.get("block_out_channels", [1])) - 1)), int(temporal or 1)

    @cached_property
    def takes_flow_shift(self) -> bool:
        scheduler = self.config("scheduler")
        is_flow = scheduler.get("use_flow_sigmas") and not scheduler.get("use_karras_sigmas")
        return bool(self.has_flow_euler or is_flow)

    @property
    def has_flow_euler(self) -> bool:
        return getattr(self.classes.get("scheduler"), "__name__", None) == EULER

    @cached_property
    def rules(self) -> ModelRules:
        main, hints = self.main, self.hints
        defaults = _layered(_USUAL[main.modality], self._from_configs(), main.defaults(), hints.defaults)
        modes = [main.mode(Settings(), hints.max_images)]
        # An editing class's own step count and scale are for its weights in general, and a checkpoint's beat them.
        known = _layered(hints.defaults, with_authors_settings(self._model, Settings()))
        modes += [other.mode(_without(other.defaults(), known), None) for other in self.signatures[1:]]
        optional = ["flow_shift"] * self.takes_flow_shift + ["sampler"] * self.has_flow_euler
        optional += ["sigmas"] * (self.has_flow_euler and "sigmas" in main.fields)
        has_embedded_guidance = self.config(self.denoisers[0]).get("guidance_embeds")
        optional += ["guidance_scale"] * bool(has_embedded_guidance and "guidance_scale" in main.fields)
        arguments = {name: rule for one in reversed(self.signatures) for name, rule in one.arguments.items()}
        rules = ModelRules(
            defaults=with_authors_settings(self._model, defaults),
            checkpoint_defaults=self._model.own_defaults(),
            tasks=tuple(dict.fromkeys(task for mode in modes for task in self._tasks_of(mode.needs, mode.may_have))),
            side_multiple=max(self.ratios[0] * self._patch_side(), 2),
            frame_multiple=self.ratios[1] if main.modality == "video" else 1,
            samplers=("euler_linear",) * self.has_flow_euler,
            fixed_steps=None if "num_inference_steps" in main.fields else defaults.num_inference_steps,
            takes_lora=True,
            makes_sound=bool(self.modular and self.modular.makes_sound),
            guided_above=1.0 if "negative_prompt" in main.fields and "true_cfg_scale" not in main.fields else None,
            arguments=dict(sorted(arguments.items())) | dict(hints.arguments),
            optional=(*optional, *hints.optional),
            modes=tuple(modes),
        )
        return replace(rules, **hints.rules)

    def constructor_arguments(self, signature: CallSignature, parts: dict[str, Any]) -> dict[str, Any]:
        """Its components, the plain values in model_index.json, and None for whatever else it must be given."""
        if self.modular:
            return parts | {"encoders": self.encoders}
        given = {name: value for name, value in self.index.items() if not isinstance(value, list) or name.endswith("s")}
        arguments = {}
        for name, parameter in parameters_of(signature.cls.__init__).items():
            if name in parts or (name in given and name not in self.hints.unused):
                arguments[name] = parts[name] if name in parts else given[name]
            elif parameter.default is parameter.empty:
                arguments[name] = None
        return arguments | dict(self.hints.constructor)

    def _from_configs(self) -> Settings:
        """The defaults that `__call__` leaves as None, and works out from the models."""
        denoiser, scheduler, (ratio, _) = self.config(self.denoisers[0]), self.config("scheduler"), self.ratios
        shift = scheduler.get("shift" if self.has_flow_euler else "flow_shift", 1.0)
        # A shift that follows the picture's size has no one value. A request's `flow_shift` takes its place.
        has_one_shift = self.takes_flow_shift and not scheduler.get("use_dynamic_shifting")
        found = Settings(
            flow_shift=float(shift) if has_one_shift else None,
            guidance_scale=self.config("guider").get("guidance_scale"),
            num_frames=denoiser.get("sample_frames", denoiser.get("num_frames"))
            if self.main.modality == "video"
            else None,
        )
        if self.main.modality == "audio":
            return found
        side = denoiser.get("sample_size") if isinstance(denoiser.get("sample_size"), int) else None
        if self.main.modality == "image":
            side = side or min(_USUAL_LATENT_SIDE, 1024 // ratio)
        width, height = (denoiser.get(f"sample_{name}") or side for name in ("width", "height"))
        return replace(found, size=f"{width * ratio}x{height * ratio}" if width and height else "832x480")

    def _patch_side(self) -> int:
        denoiser = self.config(self.denoisers[0])
        patch = denoiser.get("patch_size") or denoiser.get("all_patch_size") or 1
        side = int(patch[-1] if isinstance(patch, list | tuple) else patch)
        may_pack = self.denoisers[0] != "unet" if self.modular else hasattr(self.main.cls, "_pack_latents")
        packs_itself = self.main.modality == "image" and may_pack
        return max(side, 2) if packs_itself else side

    def _tasks_of(self, needs: tuple[InputKind, ...], may_have: tuple[InputKind, ...]) -> list[Task]:
        sources = ["text"] * (not needs) + [kind for kind in ("image", "video") if kind in (*needs, *may_have)]
        return [msgspec.convert(f"{source}-to-{self.main.modality}", Task) for source in sources]


def _pipeline_class(name: str) -> Any:
    diffusers = library("diffusers")
    cls = getattr(diffusers, name, None)
    base = "ModularPipeline" if name.endswith("ModularPipeline") else "DiffusionPipeline"
    if isinstance(cls, type) and issubclass(cls, getattr(diffusers, base)):
        return cls
    if isinstance(cls, type) and hasattr(cls, "_backends"):
        raise StartupError(f"{name} needs packages that are not installed: {', '.join(cls._backends)}")
    hint = schema.suggest(name, [known for known in dir(diffusers) if known.endswith("Pipeline")])
    raise StartupError(
        f"Diffusers {diffusers.__version__} has no pipeline class {schema.show(name)}, and code that comes with a "
        f"checkpoint is never run. Set `pipeline` to a class that takes the same weights; {hint[:200]}"
    )


def _layered(*layers: Settings) -> Settings:
    return Settings(**{key: value for layer in layers for key, value in msgspec.to_builtins(layer).items()})


def _without(settings: Settings, others: Settings) -> Settings:
    return replace(settings, **dict.fromkeys(msgspec.to_builtins(others)))
