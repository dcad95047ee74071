"""LTX-2 against stock Diffusers: frames and samples, and the MP4 that holds both."""

import io
import shutil

import av
import numpy as np
import pytest
import torch

from stagepipe.errors import RequestError, StartupError
from tests.support.checkpoints import edit_json
from tests.support.families import check_family, read_npy
from tests.support.omni_checkpoints import tiny
from tests.support.omni_stock import StockOmni, assert_weights_are_foretold, made_by
from tests.support.stock import Ours, levels_apart

CASE = {"prompt": "a red fox", "seed": 1, "size": "96x64", "num_frames": 9, "num_inference_steps": 4}
CASE |= {"negative_prompt": "blurry", "extra_params": {"stg_block": 1}, "output_format": "npy"}
KEYS = "media.frames", "media.audio"
NO_WEAKER_PASS = {"stg_scale": 0, "audio_stg_scale": 0, "modality_scale": 1, "audio_modality_scale": 1}
VARIANTS = {
    "only the sound is guided": {"guidance_scale": 1, "fps": 30, "num_frames": 17},
    "one pass": {"guidance_scale": 1, "extra_params": NO_WEAKER_PASS | {"audio_guidance_scale": 1}},
    "the sound follows the video's scales": {
        "extra_params": {"audio_guidance_scale": 0, "audio_guidance_rescale": 0, "guidance_rescale": 0}
        | {"stg_block": 0, "stg_scale": 2, "use_cross_timestep": False}
    },
    "one frame": {"num_frames": 1, "prompt": " long " * 300},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny(tmp_path_factory, "ltx2")


@pytest.fixture(scope="module")
def ours(folder):
    return Ours(folder, "ltx2")


@pytest.fixture(scope="module")
def stock(folder):
    return StockOmni(folder)


@pytest.mark.slow
def test_real_pools_equal_stock_whatever_interrupts_them_and_the_mp4_is_in_sync(folder, stock, tmp_path):
    def read(result):
        return read_npy(result), np.array(result.action.data, np.float32)

    async def then(pools):
        for fps, num_frames in ((24, 9), (60, 25), (5, 17), (240, 1)):
            case = CASE | {"fps": fps, "num_frames": num_frames, "output_format": "mp4"}
            result = await pools.generate(**case)
            assert result.stage_durations["encoder"] == 0, "the prompts were in the cache"
            heard = sound_of(result.data, fps, num_frames)
            if fps == 24:
                made = stock.clip(**case)[1][0]
                assert np.correlate(heard - heard.mean(), made - made.mean(), "full").argmax() == len(made) - 1
        for change in ({"negative_prompt": "dark"}, VARIANTS["one pass"]):
            *events, last = [event async for event in pools.stream(**CASE | change)]
            np.testing.assert_equal(read(last.result), stock.clip(**CASE | change))
            assert {(event.output.width, event.output.height) for event in events if event.type == "preview"} == {
                (3, 2)
            }

    tap = {"stages.decoder.uses": "tests.support.omni_stock:TappedLtx2Decoder"}
    check_family(tmp_path, "ltx2", folder, stock.clip, CASE, read=read, overrides=tap, then=then)


def sound_of(mp4, fps, num_frames):
    """The left channel of a clip whose two streams start together and end within a frame of each other."""
    with av.open(io.BytesIO(mp4)) as clip:
        video, audio = clip.streams
        assert (video.codec.name, video.frames) == ("h264", num_frames)
        assert (audio.codec.name, audio.rate, audio.channels) == ("aac", 24000, 2)
        assert abs(video.duration * video.time_base - audio.duration * audio.time_base) <= 1 / fps
        assert video.start_time == audio.start_time == 0
        return np.concatenate([frame.to_ndarray() for frame in clip.decode(audio)], axis=1)[0]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_each_kind_of_guidance_equals_stock(ours, stock, variant):
    case = CASE | VARIANTS[variant]
    frames, samples, warnings = made_by(ours, *KEYS, **case)
    np.testing.assert_equal((frames, samples), stock.clip(**case))
    expected = {
        "one pass": ["negative_prompt was ignored because no guidance scale is above 1"],
        "one frame": ["prompt was cut to the model's 1024 tokens"],
    }
    assert warnings == expected.get(variant, [])


@pytest.mark.parametrize(("name", "dtype"), [("ltx23", "float32"), ("ltx2", "bfloat16")])
def test_a_later_release_and_bfloat16_equal_stock(tmp_path_factory, name, dtype):
    folder = tiny(tmp_path_factory, name)
    ours = Ours(folder, "ltx2", dtype=dtype)
    ours.warm_up()
    expected = StockOmni(folder, getattr(torch, dtype)).clip(**CASE)
    np.testing.assert_equal(made_by(ours, *KEYS, **CASE)[:2], expected)


@pytest.mark.slow
def test_fast_changes_only_the_rounding(folder, stock):
    frames, samples, _ = made_by(Ours(folder, "ltx2", "fast"), *KEYS, **CASE)
    expected = stock.clip(**CASE)
    assert levels_apart(frames, expected[0]) <= 2
    np.testing.assert_allclose(samples, expected[1], atol=1e-3)


@pytest.mark.parametrize(("size", "low_memory"), [("32x64", False), ("224x128", True)])
@pytest.mark.slow
def test_a_picture_or_a_tile_may_be_one_latent_across(ours, size, low_memory):
    frames, warnings = made_by(ours, "media.frames", low_memory=low_memory, **CASE | {"size": size})
    assert f"{frames.shape[2]}x{frames.shape[1]}" == size
    assert frames.std() > 10
    assert ["tiles" in warning for warning in warnings] == [True] * low_memory


@pytest.mark.slow
def test_defaults_weights_and_refusals(ours):
    request = ours.jobs(prompt="a fox")[0].request
    assert (request.width, request.height, request.num_frames, request.fps) == (768, 512, 121, 24)
    assert (request.num_inference_steps, request.guidance_scale) == (30, 3.0)
    assert_weights_are_foretold(ours)
    with pytest.raises(RequestError, match=r"extra_params\.stg_block"):
        ours.jobs(prompt="a fox", extra_params={"stg_block": 99})


@pytest.mark.slow
def test_a_vae_with_unseeded_noise_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "vae/config.json", decoder_inject_noise=[False, True, False, False])
    with pytest.raises(StartupError, match="decoder_inject_noise"):
        Ours(copy, "ltx2")
