"""A whole model family written outside stagepipe: Stable Diffusion 1.x and 2.x, with Euler steps.

It uses only what `stagepipe` exports. It does not run the safety checker that some of these checkpoints have.
"""

import msgspec
import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, UNet2DConditionModel
from transformers import AutoTokenizer, CLIPTextModel

import stagepipe
from stagepipe import Embed, Media, OmniPayload


class _Stage(stagepipe.Stage):
    def load_model(self, cls, component):
        dtype = torch.float32 if self.context.dtype == "auto" else getattr(torch, self.context.dtype)
        model = cls.from_pretrained(self.context.model.folder / component, use_safetensors=True)
        return model.to(self.context.device, dtype)

    def config(self, component):
        return self.context.model.read_json(f"{component}/config.json")

    def vae_scale(self):
        return 2 ** (len(self.config("vae")["block_out_channels"]) - 1)


class Encoder(_Stage):
    role = "encoder"

    def components(self):
        return "tokenizer", "text_encoder"

    def embedding_bytes(self):
        config = self.config("text_encoder")
        return 4 * config["max_position_embeddings"] * config["hidden_size"]

    def output_size(self):
        return stagepipe.SizeRule(fixed=2 * self.embedding_bytes() + 4096)

    def cache_rules(self):
        """A job whose two prompts are both in the cache skips this pool."""
        entries = {
            f"embed.{field}": stagepipe.CacheEntry(depends_on=(field,), max_bytes=self.embedding_bytes() + 4096)
            for field in ("prompt", "negative_prompt")
        }
        return stagepipe.CacheRules(entries=entries, is_whole_output=True)

    def load(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.context.model.folder / "tokenizer")
        self.model = self.load_model(CLIPTextModel, "text_encoder")

    def encode(self, text):
        ids = self.tokenizer(text, padding="max_length", truncation=True, return_tensors="pt").input_ids
        return self.model(ids.to(self.context.device))[0]

    def run(self, job, payload):
        prompt = job.cached("embed.prompt", lambda: self.encode(job.request.prompt))
        negative = job.cached("embed.negative_prompt", lambda: self.encode(job.request.negative_prompt))
        return OmniPayload(embed=Embed(prompt=prompt, negative_prompt=negative))


class Denoiser(_Stage):
    role = "denoiser"
    time_share = 0.9

    class State(msgspec.Struct):
        """This is all that a job is between two steps, and so all that a checkpoint holds."""

        latent: torch.Tensor
        prompts: torch.Tensor

    def rules(self):
        side = self.config("unet")["sample_size"] * self.vae_scale()
        defaults = stagepipe.Settings(
            width=side, height=side, num_inference_steps=30, guidance_scale=7.5, negative_prompt=""
        )
        return stagepipe.ModelRules(defaults=defaults, tasks=("text-to-image",), side_multiple=8)

    def components(self):
        return "unet", "scheduler"

    def output_size(self):
        return stagepipe.SizeRule(fixed=4096, per_pixel=4 * self.config("unet")["in_channels"] / self.vae_scale() ** 2)

    def load(self):
        self.unet = self.load_model(UNet2DConditionModel, "unet")

    def scheduler_at(self, job, index):
        """Euler remembers nothing between steps, so a job that has resumed can make its scheduler again."""
        if "scheduler" not in job.scratch:
            config = self.context.model.read_json("scheduler/scheduler_config.json")
            job.scratch["scheduler"] = scheduler = EulerDiscreteScheduler.from_config(config)
            scheduler.set_timesteps(job.request.num_inference_steps, self.context.device)
            scheduler.set_begin_index(index)
        return job.scratch["scheduler"]

    def count_steps(self, job):
        return job.request.num_inference_steps

    def start(self, job, payload):
        request, scale = job.request, self.vae_scale()
        shape = (1, self.unet.config.in_channels, request.height // scale, request.width // scale)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(request.seed), dtype=self.unet.dtype)
        prompts = [payload.embed.negative_prompt] * request.is_guided + [payload.embed.prompt]
        latent = noise.to(self.context.device) * self.scheduler_at(job, 0).init_noise_sigma
        return self.State(latent, torch.cat(prompts).to(self.unet.dtype))

    def step(self, job, state, index):
        scheduler = self.scheduler_at(job, index)
        timestep = scheduler.timesteps[index]
        sample = scheduler.scale_model_input(torch.cat([state.latent] * len(state.prompts)), timestep)
        noise = self.unet(sample, timestep, state.prompts).sample
        if job.request.is_guided:
            unguided, guided = noise.chunk(2)
            noise = unguided + job.request.guidance_scale * (guided - unguided)
        state.latent = scheduler.step(noise, timestep, state.latent, generator=torch.Generator()).prev_sample
        return OmniPayload(latent=state.latent) if index == self.count_steps(job) - 1 else None


class Decoder(_Stage):
    role = "decoder"

    def components(self):
        return ("vae",)

    def load(self):
        self.vae = self.load_model(AutoencoderKL, "vae")

    def run(self, job, payload):
        pixels = self.vae.decode(payload.latent.to(self.vae.dtype) / self.vae.config.scaling_factor).sample
        frames = ((pixels.float() * 0.5 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)
        return OmniPayload(media=Media(frames=frames.permute(0, 2, 3, 1)))
