from random import Random

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file

from scripts.train_demo import fast_text, fast_vae
from scripts.train_demo.judging import mistakes
from scripts.train_demo.model import CONFIGS
from scripts.train_demo.scenes import REWORDINGS, SUBJECTS, Scene, draw
from scripts.train_demo.training import STATE_FILE, OtherRunError, Training
from stagepipe.testing import check_stage
from tests.support.clips import colour_of, direction_of, shape_of

TINY = 0.0004  # 2, 3, 6 and 4 steps.


@pytest.fixture
def packaged():
    with torch.no_grad():
        yield WanPipeline.from_pretrained(CONFIGS)


def test_the_fast_vae_equals_the_stock_one(packaged):
    clips, _ = draw([Scene.random(Random(seed)).cropped(9, 32, Random(seed)) for seed in range(2)], 9, 32)
    stock = packaged.vae.encode(clips.movedim(-1, 1).contiguous()).latent_dist
    mean, log_variance = fast_vae.encode(packaged.vae, clips)
    torch.testing.assert_close(mean.movedim(-1, 1), stock.mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(log_variance.movedim(-1, 1), stock.logvar, atol=1e-4, rtol=0)
    decoded = fast_vae.decode(packaged.vae, mean).clamp(-1, 1)
    torch.testing.assert_close(decoded.movedim(-1, 1), packaged.vae.decode(stock.mean).sample, atol=1e-4, rtol=0)


def test_folded_padding_equals_512_tokens(packaged):
    prompts = ["", "a red circle moving left", max(REWORDINGS, key=len).format("blue", "square", "up")]
    latents = torch.randn(3, 8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    timesteps = torch.tensor([900.0, 500.0, 100.0])
    text, _ = packaged.encode_prompt(prompts, do_classifier_free_guidance=False, max_sequence_length=512)
    stock = packaged.transformer(latents, timesteps, text).sample
    packaged.transformer.set_attn_processor(fast_text.FoldedAttention())
    fast = packaged.transformer(latents, timesteps, fast_text.embed(packaged, prompts)).sample
    torch.testing.assert_close(fast, stock, atol=1e-4, rtol=0)


def test_the_judge_names_every_drawn_subject():
    rng = Random(0)
    scenes = {scene[:3]: scene for scene in (Scene.random(rng) for _ in range(1000))}
    for subject in SUBJECTS:
        frames = (draw([scenes[subject]])[0][0].numpy() + 1) * 127.5
        assert (colour_of(frames), shape_of(frames), direction_of(frames)) == subject


@pytest.mark.slow
def test_an_interrupted_training_ends_with_the_same_checkpoint(tmp_path):
    Training(tmp_path / "whole", TINY, seed=0).run()

    def interrupt(phase_index):
        training = Training(tmp_path / "broken", TINY, seed=0, save_every_s=0)
        phase = training.recipe.phases[phase_index]

        def run(step, rng):
            if step == 1:
                raise KeyboardInterrupt
            return phase.run(step, rng)

        training.recipe.phases[phase_index] = phase._replace(run=run)
        with pytest.raises(KeyboardInterrupt):
            training.run()

    for phase_index in range(4):
        interrupt(phase_index)
    with pytest.raises(OtherRunError, match=f"started with --scale {TINY} --seed 0"):
        Training(tmp_path / "broken", TINY, seed=1)
    training = Training(tmp_path / "broken", TINY, seed=0)
    assert training.done == {"vae": 2, "latents": 3, "transformer": 6, "decoder": 1}
    training.run()

    assert not (tmp_path / "broken" / STATE_FILE).exists()
    for part in ("vae", "transformer", "text_encoder"):
        whole, broken = (load_file(next((tmp_path / run / part).glob("*.safetensors"))) for run in ("whole", "broken"))
        torch.testing.assert_close(broken, whole, atol=0, rtol=0)
    with pytest.raises(OtherRunError, match="not empty"):
        Training(tmp_path / "whole", TINY, seed=0)
    # Stock Diffusers loads the folder, and the judge tells a model that has learnt nothing from one that has.
    assert len(list(mistakes(tmp_path / "whole", SUBJECTS[:1]))) == 1
    assert list(mistakes(CONFIGS, SUBJECTS[:1])) == []
    assert check_stage("demo", "decoder", model=tmp_path / "whole", num_frames=5, num_inference_steps=1).steps == 2
