"""cuDNN builds a plan for each new length, so attention over a prompt's own length must not reach it."""

import pytest
import torch
import transformers

from stagepipe.config.plan import load_plan
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.worker.inline import stages_of
from stagepipe.worker.stage_runner import StageRunner
from tests.support.checkpoints import tiny
from tests.support.image_checkpoints import tiny_images
from tests.support.stock import START, Ours


class Attention(torch.overrides.TorchFunctionMode):
    """Notes the length of each call's keys, by whether cuDNN could have taken the call."""

    def __init__(self):
        super().__init__()
        self.with_cudnn, self.without = set(), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            (self.with_cudnn if torch.backends.cuda.cudnn_sdp_enabled() else self.without).add(args[1].shape[2])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("preset", ["wan_t2v", "z_image", "qwen_image"])
def test_a_text_encoder_builds_no_plan(gpu, tmp_path_factory, preset):
    model = tiny(tmp_path_factory, "wan21") if preset == "wan_t2v" else tiny_images(tmp_path_factory, preset)
    ours = Ours(model, preset, numerics="fast", device=gpu)
    with Attention() as attention:
        for prompt in ("a fox", "a red fox in the snow"):
            next(ours.runner.run(ours.jobs(prompt=prompt), START))
    if preset == "wan_t2v" and not ours.stages["encoder"]._model._supports_sdpa:
        pytest.skip("in this release of Transformers, UMT5 does not use torch's attention")
    assert len(attention.without) >= (1 if preset == "z_image" else 2), "only Z-Image pads to one length"
    assert not attention.with_cudnn
    assert torch.backends.cuda.cudnn_sdp_enabled(), "the denoiser must still get it"


def test_the_rewriter_builds_no_plan_for_each_token(gpu, wan21, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(wan21 / "tokenizer")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = {"options": {"model": str(tmp_path)}, "devices": gpu, "threads": 1}
    plan = load_plan("wan_t2v_enhanced", "demo", {f"stages.rewriter.{key}": settings[key] for key in settings})
    (runner := StageRunner(stages_of(plan, plan.pools[0]))).load()
    shape = {"width": 32, "height": 32, "num_frames": 1, "fps": 1, "num_inference_steps": 1}
    request = ResolvedRequest(prompt="a fox", seed=0, enhance_prompt=True, max_tokens=4, modality="text", **shape)
    with Attention() as attention:
        *_, last = runner.run([Job("job", request)], START)
    assert last.output["tokens.written"] == 4
    assert len(attention.without) >= 4 and not attention.with_cudnn
