import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.checkpoints import tiny
from tests.support.stock import SMALL, START, Ours, Stock, frames_of, levels_apart, save_picture

CASE = SMALL | {"guidance_scale": 4.0}


def record(ours, folder, **fields):
    jobs = ours.jobs(**fields, trajectory=folder / "steps", return_trajectory_latents=True)
    frames = frames_of(ours.runner.run(jobs, START))
    jobs[0].trajectory.write_to(folder / "trajectory")
    return frames, safetensors.torch.load((folder / "trajectory").read_bytes())


@pytest.mark.parametrize(("name", "preset"), [("wan22_i2v", "wan22_t2v_experts"), ("wan_ti2v", "wan_ti2v")])
def test_it_holds_what_stocks_callback_sees(tmp_path_factory, tmp_path, name, preset):
    model, case, seen = tiny(tmp_path_factory, name), CASE | {"image": save_picture(tmp_path / "first.png")}, []
    stock = Stock(model, kind=diffusers.WanImageToVideoPipeline)
    expected = stock.frames(**case, callback_on_step_end=lambda _, i, t, values: seen.append(values["latents"]) or {})
    frames, tensors = record(Ours(model, preset), tmp_path, **case, return_trajectory_decoded=True)
    assert levels_apart(frames, expected) == 0
    assert tensors.keys() == {"latents", "timesteps", "initial_latents", "decoded"}
    assert torch.equal(tensors["latents"], torch.cat(seen))
    assert tensors["timesteps"].tolist() == stock.pipeline.scheduler.timesteps.tolist()
    assert torch.equal(tensors["initial_latents"], torch.randn(seen[0].shape, generator=torch.manual_seed(1)))
    assert len({clip.numpy().tobytes() for clip in tensors["decoded"]}) == 4
    assert levels_apart(tensors["decoded"][-1].numpy(), frames) == 0


def test_log_probabilities_are_those_of_each_steps_gaussian(wan21, tmp_path):
    case, stock, velocities = SMALL | {"guidance_scale": 1.0, "sampler": "euler_stochastic"}, Stock(wan21), []
    stock.pipeline.transformer.register_forward_hook(lambda _, inputs, output: velocities.append(output[0][0]))
    expected_frames, sigmas = stock.frames(**case), stock.pipeline.scheduler.sigmas
    frames, tensors = record(Ours(wan21), tmp_path, **case, return_trajectory_log_probs=True)
    path = torch.cat([tensors["initial_latents"], tensors["latents"]])
    means = [(1 - sigmas[i + 1]) * (path[i] - sigmas[i] * velocities[i]) for i in range(3)]
    expected = [torch.distributions.Normal(means[i], sigmas[i + 1]).log_prob(path[i + 1]).mean() for i in range(3)]
    np.testing.assert_allclose(tensors["log_probs"], [*expected, 0], rtol=1e-4)
    assert levels_apart(frames, expected_frames) == 0


def test_fastwans_log_probabilities_are_those_of_the_noise_it_drew(tmp_path_factory, tmp_path):
    ours, case = Ours(tiny(tmp_path_factory, "fastwan")), SMALL | {"num_inference_steps": 3}
    _, tensors = record(ours, tmp_path, **case, return_trajectory_log_probs=True)
    generator = torch.Generator().manual_seed(1)
    _, *draws = (torch.randn(tensors["latents"][0].numel(), generator=generator) for _ in range(3))
    steps = zip((0.757, 0.522), draws, strict=True)
    expected = [torch.distributions.Normal(0, sigma).log_prob(sigma * noise).mean() for sigma, noise in steps]
    np.testing.assert_allclose(tensors["log_probs"], [*expected, 0], atol=3e-3)
    assert tensors["timesteps"].tolist() == [1000, 757, 522]
