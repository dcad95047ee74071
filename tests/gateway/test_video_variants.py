"""Several outputs, remixes, posters and trajectories."""

import base64
import io

import openai
import pytest
import safetensors.numpy
from PIL import Image

from tests.support import clips

QUICK = {"num_inference_steps": 2, "num_frames": 5}


def test_output_i_uses_seed_plus_i(synthetic):
    expected = [synthetic.generate(seed=seed) for seed in (7, 8, 9)]
    job = synthetic.submit(seed=7, num_outputs_per_prompt=3)
    assert synthetic.finish(job)["metrics"]["image_num"] == 3
    assert [synthetic.get(f"/v1/videos/{job}/content?variant={index}").content for index in range(3)] == expected
    assert synthetic.get(f"/v1/videos/{job}/content?variant=2").headers["X-Seed"] == "9"
    assert synthetic.get(f"/v1/videos/{job}/content?variant=3").status_code == 400
    data = synthetic.sync(seed=7, n=3, response_format="b64_json").json()["data"]
    assert [(item["seed"], base64.b64decode(item["b64_json"])) for item in data] == list(
        zip((7, 8, 9), expected, strict=True)
    )
    assert synthetic.sync(n=3).json()["error"]["param"] == "n"
    synthetic.delete(f"/v1/videos/{job}")
    assert not any(synthetic.state.glob(f"results/{job}*"))


def test_one_failed_output_fails_the_job_and_leaves_no_file(synthetic):
    synthetic.steering.plant("raise", "decoder", seed=2)
    video = synthetic.finish(synthetic.submit(seed=1, n=4))
    assert video["error"]["code"] == "stage_error"
    assert not any(synthetic.state.glob(f"results/{video['id']}*"))


def test_a_remix_keeps_the_settings_and_the_seed(demo, sdk):
    source = sdk.videos.create(prompt="a red circle moving left", size="48x32", extra_body=QUICK | {"flow_shift": 2})
    remix = sdk.videos.poll(sdk.videos.remix(source.id, prompt="a blue square moving up").id)
    assert (remix.remixed_from_video_id, remix.seed) == (source.id, source.seed)
    assert remix.warnings == []
    same = demo.generate(remix.prompt, **QUICK, size="48x32", flow_shift=2, seed=source.seed, output_format="mp4")
    assert sdk.videos.download_content(remix.id).read() == same


@pytest.mark.parametrize("output_format", ["mp4", "npy"])
def test_thumbnail_and_spritesheet(demo, sdk, output_format):
    job = demo.finish(demo.submit("a green circle moving left", num_inference_steps=4, output_format=output_format))[
        "id"
    ]
    thumbnail, sheet = (sdk.videos.download_content(job, variant=name).read() for name in ("thumbnail", "spritesheet"))
    assert [Image.open(io.BytesIO(data)).format for data in (thumbnail, sheet)] == ["WEBP", "JPEG"]
    assert clips.colour_of(clips.decode_picture(thumbnail)) == "green"
    grid = clips.decode_picture(sheet)
    assert grid.shape == (4 * 64, 5 * 64, 3)
    assert clips.direction_of([grid[:64, :64], grid[192:, 64:128]]) == "left"


def test_a_trajectory_is_fetched_as_safetensors(demo, sdk):
    asked = {f"return_trajectory_{part}": True for part in ("latents", "decoded", "log_probs")}
    job = demo.submit(**QUICK, **asked, sampler="euler_stochastic")
    assert demo.content(job) == demo.generate(**QUICK, sampler="euler_stochastic")
    tensors = safetensors.numpy.load(demo.get(f"/v1/videos/{job}/content?variant=trajectory").content)
    assert {name: tensor.shape for name, tensor in tensors.items()} == {
        "initial_latents": (1, 8, 2, 8, 8),
        "latents": (2, 8, 2, 8, 8),
        "timesteps": (2,),
        "log_probs": (2,),
        "decoded": (2, 5, 64, 64, 3),
    }
    assert (tensors["decoded"][-1] == clips.load_npy(demo.content(job))).all()

    with pytest.raises(openai.BadRequestError, match="euler_stochastic"):
        sdk.videos.create(prompt="a", extra_body=asked)
    with pytest.raises(openai.BadRequestError, match="the limit is"):
        sdk.videos.create(prompt="a", size="1024x1024", extra_body={"return_trajectory_decoded": True, "n": 10})
    assert demo.sync(return_trajectory_latents=True).status_code == 400


def test_a_cancelled_trajectory_leaves_nothing(demo):
    demo.steering.hold("denoiser", seed=1, step=2)
    job = demo.submit(return_trajectory_latents=True)
    demo.steering.wait_until_at("denoiser", job, 2)
    assert any(demo.state.glob("trajectories/*/latents.*"))
    assert demo.delete(f"/v1/videos/{job}").ok
    demo.steering.clear()
    demo.assert_at_rest()
