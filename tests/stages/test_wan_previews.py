import json

import numpy as np
import pytest
import torch

from stagepipe.config.presets import DEMO_MODEL
from stagepipe.stages.diffusion import previews
from stagepipe.stages.wan import previewer
from tests.support.clips import COLOURS, colour_of
from tests.support.stock import SMALL, START, Ours, frames_of, levels_apart


def watch(ours, **fields):
    """The clip, and the denoiser's preview after each of its steps but the last."""
    jobs, steps, pictures = ours.jobs(**fields), [], []
    for stepped in ours.runner.run(jobs, START):
        steps.append(stepped)
        if stepped.stage_index == 1 and not stepped.last:
            pictures.append(ours.runner.preview(jobs, stepped))
    return frames_of(steps), pictures


def test_halfway_through_a_demo_job_the_colour_is_right():
    ours, seen = Ours(DEMO_MODEL, numerics="fast"), []
    for seed, colour in enumerate(COLOURS):
        jobs = ours.jobs(prompt=f"a {colour} circle moving left", seed=seed)
        halfway = next(stepped for stepped in ours.runner.run(jobs, START) if 2 * stepped.step == stepped.steps)
        picture = ours.runner.preview(jobs, halfway)
        assert (picture.dtype, picture.shape) == (torch.uint8, (64, 64, 3))
        seen.append(colour_of(picture.numpy()))
    assert seen == list(COLOURS)


@pytest.mark.parametrize("toy_bytes", [0, 2**30], ids=["colour map", "toy VAE"])
def test_previews_change_nothing(wan21, monkeypatch, toy_bytes):
    monkeypatch.setattr(previewer, "_TOY_VAE_BYTES", toy_bytes)
    ours, case = Ours(wan21, numerics="fast"), SMALL | {"sampler": "euler_stochastic"}
    unwatched = ours.frames(**case)
    ours.warm_up()
    frames, pictures = watch(ours, **case)
    assert levels_apart(frames, unwatched) == 0
    assert len({picture.numpy().tobytes() for picture in pictures}) == 3


def test_a_large_vae_stays_in_the_decoder_which_publishes_a_colour_map(wan21, monkeypatch):
    monkeypatch.setattr(previewer, "_TOY_VAE_BYTES", 0)
    ours = Ours(wan21)
    assert watch(ours, **SMALL)[1] == [None] * 3
    published = ours.warm_up()
    assert json.loads(json.dumps(published)) == published == ours.warm_up()

    # Euler's last step goes straight to the predicted result, so that step's preview shows the final latents.
    denoiser, jobs = ours.stages["denoiser"], ours.jobs(**SMALL, sampler="euler")
    state = next(stepped for stepped in ours.runner.run(jobs, START) if stepped.step == 3).state
    with torch.inference_mode():
        final = denoiser.step(jobs[1], state, 3).latent
    expected = previews.paint(final[0, :, 1], published[previews.COLOUR_MAP])
    assert expected.shape == (4, 8, 3) and expected.float().std() > 5
    assert levels_apart(denoiser.preview(jobs[1], state).numpy(), expected.numpy()) <= 1


def test_the_colour_map_recovers_a_linear_decoder():
    generator = torch.Generator().manual_seed(0)
    weights, latent = 0.05 * torch.randn(16, 3, generator=generator), torch.randn(1, 16, 5, 7, generator=generator)

    def decode(latents):
        return torch.einsum("nchw,ck->nkhw", latents, weights) + 0.1

    picture = previews.paint(latent[0], previews.fit_colour_map(16, 2, decode))
    np.testing.assert_allclose(picture, 127.5 * (decode(latent)[0].permute(1, 2, 0) + 1), atol=0.6)
