"""Tiny Wan checkpoints with random weights. They compress as the real models do, so the same size rules apply."""

import diffusers
import tokenizers
import torch
import transformers

WIDTH = 32


def build_wan21(folder, seed=0, scheduler=None):
    pipeline = diffusers.WanPipeline(
        tokenizer=_byte_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(
            transformers.UMT5Config(vocab_size=258, d_model=WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
        ),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=16,
            in_channels=4,
            out_channels=4,
            text_dim=WIDTH,
            freq_dim=32,
            ffn_dim=64,
            num_layers=3,
        ),
        vae=diffusers.AutoencoderKLWan(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 1, 2, 2],
            num_res_blocks=1,
            latents_mean=[-0.7, 0.1, 0.9, -0.2],
            latents_std=[2.8, 1.4, 2.3, 1.2],
        ),
        scheduler=scheduler
        or diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    )
    generator = torch.Generator().manual_seed(seed)
    for name in ("text_encoder", "transformer", "vae"):
        _randomise(getattr(pipeline, name), generator)
    pipeline.save_pretrained(folder)
    return folder


def _byte_tokenizer():
    symbols = ["<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id_ for id_, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


@torch.no_grad()
def _randomise(module, generator):
    """Stock initialisers leave gates at zero, and then the output ignores the prompt."""
    for name, parameter in sorted(module.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.05 * noise)
        elif parameter.squeeze().ndim <= 1:
            parameter.copy_(0.7 + 0.1 * noise)
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
