"""Stable Audio 3 against stock Diffusers, and through the routes that return sound."""

import base64
import io
import wave

import numpy as np
import openai
import pytest
import torch

from stagepipe.errors import RequestError
from tests.support.families import check_family
from tests.support.omni_checkpoints import tiny
from tests.support.omni_stock import StockOmni, assert_weights_are_foretold, made_by
from tests.support.server import Server
from tests.support.stock import Ours

CASE = {"prompt": "rain on a roof", "seed": 1, "audio_length": 0.5, "num_inference_steps": 4, "output_format": "npy"}
GUIDED = CASE | {"guidance_scale": 4.0, "negative_prompt": "hiss", "extra_params": {"logsnr_min": -4.0}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny(tmp_path_factory, "stable_audio")


@pytest.mark.slow
def test_real_pools_equal_stock_whatever_interrupts_them(folder, tmp_path):
    """The sampler draws noise at every step, so a resumed job needs its generator too."""
    defaults = {"prompt": "rain on a roof", "seed": 2, "output_format": "npy"}
    check_family(tmp_path, "stable_audio", folder, StockOmni(folder).sound, GUIDED, [CASE, defaults])


@pytest.mark.slow
def test_the_audio_route_and_chat_return_the_sound(folder, tmp_path):
    expected = StockOmni(folder).sound(**CASE)
    fields = {key: CASE[key] for key in ("seed", "audio_length", "num_inference_steps")}
    with (
        Server(tmp_path, "stable_audio", flags=["--model", str(folder)]) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client,
    ):
        reply = server.post("/v1/audio/generate", json={"input": CASE["prompt"], **fields})
        assert reply.status_code == 200, reply.text
        with wave.open(io.BytesIO(reply.content)) as file:
            assert (file.getframerate(), file.getnchannels()) == (44100, 2)
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, 2).T
        np.testing.assert_allclose(samples / 2**15, expected, atol=2**-14)

        chat = client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": CASE["prompt"]}],
            extra_body=fields,
        )
        assert base64.b64decode(chat.choices[0].message.audio.data) == reply.content
        assert server.workers("encoder")[0]["steps_run"] == 1, "the second job's prompt was in the cache"

        several_windows = fields | {"input": CASE["prompt"], "audio_length": 13.0, "response_format": "npy"}
        samples = np.load(io.BytesIO(server.post("/v1/audio/generate", data=several_windows).content))
        np.testing.assert_allclose(samples, StockOmni(folder).sound(**CASE | {"audio_length": 13.0}), atol=1e-4)

        refusal = server.sync()
        assert refusal.status_code == 400
        assert "audio" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(("name", "dtype"), [("stable_audio_base", "float32"), ("stable_audio", "float16")])
def test_the_base_model_and_float16_equal_stock(tmp_path_factory, name, dtype):
    folder = tiny(tmp_path_factory, name)
    ours, stock = Ours(folder, "stable_audio", dtype=dtype), StockOmni(folder, getattr(torch, dtype))
    ours.warm_up()
    for case in (GUIDED, CASE | {"audio_length": 0.01, "num_inference_steps": 1, "prompt": "long " * 99}):
        np.testing.assert_equal(made_by(ours, "media.audio", **case)[0], stock.sound(**case))
    assert ours.jobs(prompt="rain")[0].request.num_inference_steps == (8 if name == "stable_audio" else 100)
    assert_weights_are_foretold(ours)


@pytest.mark.parametrize(("name", "numerics"), [("stable_audio", "reference"), ("stable_audio_base", "fast")])
@pytest.mark.slow
def test_decoding_in_windows_changes_only_the_rounding(tmp_path_factory, name, numerics):
    """Reference mode does it only for a job that ran out of memory, and then says so."""
    folder, case = tiny(tmp_path_factory, name), CASE | {"audio_length": 25.0}
    ours, is_rescue = Ours(folder, "stable_audio", numerics), numerics == "reference"
    lengths = []
    ours.stages["decoder"].models.models["vae"].decoder.register_forward_pre_hook(
        lambda _, given: lengths.append(given[0].shape[2])
    )
    samples, warnings = made_by(ours, "media.audio", low_memory=is_rescue, **case)
    np.testing.assert_allclose(samples, StockOmni(folder).sound(**case), atol=1e-4)
    assert len(lengths) == 3
    assert max(lengths) <= 140
    assert ["in windows" in warning for warning in warnings] == [True] * is_rescue


@pytest.mark.slow
def test_a_length_that_the_model_cannot_be_told_is_refused(folder):
    with pytest.raises(RequestError, match=r"audio_length: 385 seconds .* 384"):
        Ours(folder, "stable_audio").jobs(prompt="rain", audio_length=385)
