"""Loads a pool's own models, makes stand-ins for the others, and routes every call into either to the current turn."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch

from stagepipe.stages import lean_vae
from stagepipe.stages.base import StageContext
from stagepipe.stages.loading.components import Component, Parts
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.checkpoint import PipelineCheckpoint
from stagepipe.stages.replay.turn import ModelCall, Owner, route

logger = logging.getLogger(__name__)

_METHODS = ("forward", "encode", "_encode", "decode", "generate", "get_image_features")
_MOST_BUFFER_VALUES = 2**16
_MANY_BLOCKS, _TWIN_BLOCKS = 16, 3
_NEEDS_FLOAT32 = re.compile("AutoencoderKLWan")
"""Their authors run these in float32."""


class PoolModels:
    """Holds every model of a pipeline for one pool. Only those that the pool owns have weights."""

    def __init__(self, context: StageContext, checkpoint: PipelineCheckpoint, owner: Owner) -> None:
        self.own = checkpoint.owned_by(owner)
        self.models: dict[str, Any] = {}
        self.buffers: list[tuple[str, dict[str, torch.Tensor]]] = []
        """The small saved buffers of the pool's own models, for the tape."""
        self._context, self._checkpoint, self._owner = context, checkpoint, owner
        self.components = {name: self._component(name) for name in checkpoint.models}
        self._recast: set[str] = set()
        self._twins: dict[str, Any] = {}

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The denoiser's, in which a pipeline does its own arithmetic."""
        return self.components[self._checkpoint.denoisers[0]].dtype

    def weight_bytes(self) -> int:
        return sum(self.components[name].weight_bytes(self._unused_half(name)) for name in self.own)

    def load(self, prepare: Callable[[str, Any], None]) -> None:
        for name, component in self.components.items():
            if name in self.own:
                self.models[name] = self._load_own(name, prepare)
            else:
                self.models[name] = _hollow(component.without_values(), self._host_device)
            self._route_calls(name, self.models[name])

    def adopt(self, name: str) -> Any:
        """Loads a model that the pipeline turns out to call in the middle of this pool's work."""
        logger.warning("the pipeline returns to '%s' while it denoises, so this pool loads that model too", name)
        self._context.model.download([name])
        self.own.append(name)
        loaded = self._made_lean(self.components[name].load())
        self._route_calls(name, loaded)
        self.models[name] = loaded
        return loaded

    def describe(self, name: str) -> str:
        """It is equal for two models whose results have the same shapes."""
        return repr((self.components[name].config, self.components[name].dtype, self.dtype))

    def meta_twin(self, name: str) -> Any:
        """A denoiser's has few blocks, which changes neither its result's shape nor its working memory."""
        if name not in self._twins:
            twin = self._twins[name] = self._made_lean(self.components[name].without_values().eval())
            for blocks in twin.children() if name in self._checkpoint.denoisers else ():
                is_stack = isinstance(blocks, torch.nn.ModuleList) and len(set(map(type, blocks))) == 1
                if is_stack and len(blocks) > _MANY_BLOCKS:
                    del blocks[_TWIN_BLOCKS:]
        return self._twins[name]

    def begin_job(self, buffers: list[Any]) -> None:
        """Undoes a cast that an interrupted job has left, and gives the stand-ins the buffers of their real twins."""
        while self._recast:
            name = self._recast.pop()
            self._cast(name, self.components[name].dtype)
        for name, values in buffers:
            if name not in self.own:
                for key, value in codec.decode(values, self._host_device, {}).items():
                    self.models[name].get_buffer(key).copy_(value)

    def call(self, call: ModelCall) -> Any:
        """Casts around a model whose dtype is not the pipeline's, since few pipelines expect that."""
        dtype = self.components[call.component].dtype if call.component else self.dtype
        if call.component in self._recast:
            return call.run()
        was_given_ours = dtype != self.dtype and any(
            t.dtype == self.dtype for t in codec.tensors_in((call.args, call.kwargs))
        )
        if was_given_ours:
            call.args, call.kwargs = codec.map_tensors((call.args, call.kwargs), _caster(self.dtype, dtype))
        result = call.run()
        if call.owner != "encoder" or (not was_given_ours and call.component and self._is_autoencoder(call.component)):
            return result
        names = [call.component] if call.component else [name for name in self.own if not self._is_autoencoder(name)]
        for other in {self.components[name].dtype for name in names} - {self.dtype}:
            result = codec.map_tensors(result, _caster(other, self.dtype))
        return result

    @property
    def _host_device(self) -> torch.device:
        """While memory is counted, the pipeline's own arithmetic runs on the CPU, since it needs real values."""
        return torch.device("cpu") if self._context.is_counting else self._context.device

    def _is_autoencoder(self, name: str) -> bool:
        return self._checkpoint.is_autoencoder(name)

    def _component(self, name: str) -> Component:
        context, checkpoint, options = self._context, self._checkpoint, self._context.options
        usual = torch.float32 if _NEEDS_FLOAT32.fullmatch(checkpoint.classes[name].__name__) else torch.bfloat16
        recommended = checkpoint.hints.dtypes.get(name, usual)
        if recommended == torch.half and context.device.type == "cpu":
            recommended = torch.float32
        if name not in self.own or checkpoint.is_autoencoder(name):
            own_dtype = getattr(options, "vae_dtype", None) if name == checkpoint.vae else None
            return Component(context, name, recommended, dtype=own_dtype)
        fp8, fp8_matmul, offload = (getattr(options, key, False) for key in ("fp8_weights", "fp8_matmul", "offload"))
        return Component(context, name, recommended, fp8=fp8, fp8_matmul=fp8_matmul, offload=offload)

    def _made_lean(self, model: Any) -> Any:
        if self._context.numerics == "fast":
            lean_vae.install(model)
        return model

    def _unused_half(self, name: str) -> Parts:
        if not self._is_autoencoder(name):
            return ()
        half = "decoder" if self._owner == "encoder" else "encoder"
        return half if hasattr(self.components[name].without_values(), half) else ()

    def _load_own(self, name: str, prepare: Callable[[str, Any], None]) -> Any:
        component, half = self.components[name], self._unused_half(name)
        if self._context.is_counting:
            return _hollow(component.without_values(), self._host_device)
        model = self._made_lean(component.load(half, functools.partial(prepare, name)))
        for weight in model.parameters() if self._context.numerics == "reference" else ():
            weight.requires_grad_(weight.is_floating_point())  # As in stock, since torch picks its kernels by this.
        if isinstance(half, str):  # A VAE may look at the half that it does not run.
            setattr(model, half, _hollow(getattr(component.without_values(), half), self._host_device))
        saved = model.state_dict().keys()
        small = {k: v for k, v in model.named_buffers() if k in saved and v.numel() <= _MOST_BUFFER_VALUES}
        if small and self._is_autoencoder(name):
            self.buffers.append((name, codec.encode({k: v for k, v in small.items() if not k.startswith(half or " ")})))
        return model

    def _route_calls(self, name: str, model: Any) -> None:
        for method in _METHODS:
            if hasattr(model, method):
                routed = route(self._checkpoint.owner_of(name, method), name, method, getattr(model, method))
                object.__setattr__(model, method, routed)
        # Some pipelines call a part of a text encoder, to leave out its head.
        for key, part in model.named_children() if name in self._checkpoint.encoders else ():
            object.__setattr__(part, "forward", route("encoder", name, f"{key}.forward", part.forward))
        object.__setattr__(model, "to", functools.partial(self._to, name))

    def _to(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A pipeline may not move a shared model. It may raise the precision of one for a call, as in stock."""
        dtype = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)), None)
        if dtype and self.components[name].dtype == self.dtype and dtype.itemsize >= self.dtype.itemsize:
            self._cast(name, dtype)
            (self._recast.discard if dtype == self.dtype else self._recast.add)(name)
        return self.models[name]

    def _cast(self, name: str, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            for parameter in self.models[name].parameters():
                if parameter.is_floating_point() and parameter.dtype != dtype:
                    is_hollow = not any(parameter.stride())
                    parameter.data = (
                        _hollow_like(parameter, dtype, parameter.device) if is_hollow else parameter.to(dtype)
                    )


def _caster(source: torch.dtype, target: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.to(target) if tensor.dtype == source else tensor


def _hollow(model: Any, device: torch.device) -> Any:
    """A model from the meta device that claims the right device, dtypes and shapes, yet takes no memory."""
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = torch.nn.Parameter(_hollow_like(parameter, parameter.dtype, device), False)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                is_small = buffer.numel() <= _MOST_BUFFER_VALUES
                hollow = _hollow_like(buffer, buffer.dtype, device)
                module._buffers[name] = hollow.contiguous() if is_small else hollow
    return model.eval()


def _hollow_like(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A pipeline that reads such a value gets NaN, and so fails rather than going quietly wrong."""
    return codec.blank_tensor((), dtype, device).expand(tensor.shape)
