"""Does the self-test's work that needs torch. It runs in a process of its own: see `host.ask_torch`."""

import io
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image

from stagepipe.selftest.comparison import StockAnswer, StockQuestion
from stagepipe.selftest.report import TorchInfo
from stagepipe.selftest.stock import StockPipeline, dtypes_of, room_on
from stagepipe.stages.loading.components import cpu_has_bfloat16, library
from stagepipe.stages.model_files import ModelFiles
from stagepipe.worker.device import select

_WAN = ("WanPipeline", "WanImageToVideoPipeline")
"""For a job without an image, and for one with it."""
_PICTURES = ("FluxPipeline", "QwenImagePipeline", "ZImagePipeline")
_SAMPLING = ("negative_prompt", "guidance_scale", "guidance_scale_2", "true_cfg_scale", "flow_shift", "boundary_ratio")
_SCHNELL_TOKENS = 256
_PROBE_TOKENS = 1024


def torch_facts() -> TorchInfo:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return TorchInfo(
        version=str(torch.__version__),
        cuda=torch.version.cuda,
        cudnn=torch.backends.cudnn.version() if cards else None,
        cpu=torch.backends.cpu.get_cpu_capability(),
        cpu_has_bfloat16=cpu_has_bfloat16(),
        capabilities=["{}.{}".format(*torch.cuda.get_device_capability(card)) for card in cards],
        tf32_convolutions=bool(torch.backends.cudnn.allow_tf32),
        tf32_matmul=bool(torch.backends.cuda.matmul.allow_tf32),
    )


def run_stock(question: StockQuestion) -> StockAnswer:
    denoiser, dtypes = question.denoiser, dtypes_of(question.pools)
    if "transformer" not in dtypes:
        return StockAnswer(why_not="these stages load no Diffusers checkpoint")
    model, device = ModelFiles(denoiser.model, denoiser.revision), torch.device(denoiser.device)
    select(device)
    head_size = model.read_json("transformer/config.json").get("attention_head_dim", 128)
    answer = StockAnswer(
        {name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()},
        denoiser.options.get("attention_backend") or attention_kernel(device, dtypes["transformer"], head_size),
    )
    name = model.read_json("model_index.json")["_class_name"]
    if name not in _WAN + _PICTURES:
        return StockAnswer(
            attention=answer.attention, why_not=f"stock is run for {', '.join(_WAN + _PICTURES)}, but not for {name}"
        )
    if name in _PICTURES and len(set(dtypes.values())) > 1:
        answer.why_not = f"stock's {name} needs its models in one dtype; give every stage the same `dtype`"
    elif question.should_generate:
        kind = getattr(library("diffusers"), _WAN[bool(question.image)] if name in _WAN else name)
        stock = StockPipeline(model.folder, dtypes, denoiser.device, kind, denoiser.threads, room_on(denoiser.device))
        np.save(file := io.BytesIO(), stock.frames(**_fields(question, name, model)))
        answer.npy = file.getvalue()
    return answer


def attention_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """The kernel that torch picks for self-attention with such heads, as its profiler names it."""
    heads = torch.zeros(1, _PROBE_TOKENS, 2, head_size, dtype=dtype, device=device).transpose(1, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    prefix = "aten::_scaled_dot_product_"
    names = (str(event.name) for event in profile.events() or ())
    return next((name.removeprefix(prefix) for name in names if name.startswith(prefix)), "unknown")


def _fields(question: StockQuestion, pipeline: str, model: ModelFiles) -> dict[str, Any]:
    request = question.request
    names = ("prompt", "seed", "num_inference_steps", "sampler", *_SAMPLING, *["num_frames"] * (pipeline in _WAN))
    fields = {name: value for name in names if (value := getattr(request, name)) is not None}
    if question.image:
        fields["image"] = Image.open(io.BytesIO(question.image))
    if pipeline == "FluxPipeline" and not model.read_json("transformer/config.json").get("guidance_embeds"):
        fields["max_sequence_length"] = _SCHNELL_TOKENS
    return fields | {"size": f"{request.width}x{request.height}"}


if __name__ == "__main__":
    asked, answer_file = sys.argv[1:]
    if asked == "torch_facts":
        found: object = torch_facts()
    else:
        found = run_stock(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=StockQuestion))
    Path(answer_file).write_bytes(msgspec.msgpack.encode(found))
