"""Cosmos 3 as a policy, against stock Diffusers: frames and actions."""

import io
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from stagepipe.config.plan import load_plan
from stagepipe.errors import RequestError
from stagepipe.worker.stage_runner import build_stages
from tests.support.checkpoints import edit_json
from tests.support.families import check_family, read_npy
from tests.support.omni_checkpoints import tiny
from tests.support.omni_stock import StockOmni, assert_weights_are_foretold, made_by
from tests.support.server import Server
from tests.support.stock import Ours, levels_apart


def picture(width, height):
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 10, 3), np.uint8))
    colours.resize((width, height)).save(file := io.BytesIO(), "png")
    return {"image": file.getvalue(), "size": f"{width}x{height}"}


TIER = {"resolution_tier": 256}
CASE = {"prompt": "pick up the cup", "seed": 1, "num_frames": 5, "num_inference_steps": 5, "output_format": "npy"}
CASE |= picture(80, 48) | {"extra_params": TIER}
OTHER_ROBOT = {"domain_name": "av", "view_point": "wrist_view", "use_system_prompt": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny(tmp_path_factory, "cosmos")


@pytest.fixture(scope="module")
def ours(folder):
    return Ours(folder, "cosmos_policy")


@pytest.fixture
def run(tmp_path):
    def run(ours, image, **fields):
        (tmp_path / "image").write_bytes(image)
        return made_by(ours, "media.frames", "action", image=tmp_path / "image", **fields)

    return run


@pytest.mark.slow
def test_real_pools_equal_stock_whatever_interrupts_them(folder, tmp_path):
    def read(result):
        return read_npy(result), np.array(result.action.data, result.action.dtype)

    async def has_previews(pools):
        events = [event async for event in pools.stream(**CASE)]
        assert {(event.output.width, event.output.height) for event in events if event.type == "preview"} == {(5, 3)}

    unguided = CASE | {"guidance_scale": 1, "num_frames": 9, "fps": 5, "extra_params": TIER | OTHER_ROBOT}
    check_family(tmp_path, "cosmos_policy", folder, StockOmni(folder).policy, CASE, [unguided], read, then=has_previews)


@pytest.mark.slow
def test_a_job_carries_its_action(folder, tmp_path):
    form = {key: CASE[key] for key in ("prompt", "seed", "size", "num_frames", "num_inference_steps")}
    form["extra_params[resolution_tier]"] = 256
    with Server(tmp_path, "cosmos_policy", flags=["--model", str(folder)]) as server:

        def post(**changes):
            return server.post("/v1/videos", data=form | changes, files={"input_reference": CASE["image"]})

        action = server.finish(post().json()["id"])["action"]
        assert (action["shape"], action["dtype"]) == ([4, 10], "float32")
        np.testing.assert_allclose(action["data"], StockOmni(folder).policy(**CASE)[1], atol=1e-3)

        too_wide = post(**{"extra_params[domain_name]": "hand_pose"})
        assert (too_wide.status_code, "droid_lerobot" in too_wide.text) == (400, True)
        blind = server.post("/v1/videos", data=form)
        assert (blind.status_code, "needs a reference image" in blind.text) == (400, True)


@pytest.mark.parametrize(("name", "dtype"), [("cosmos_karras", "float32"), ("cosmos_native", "bfloat16")])
def test_other_schedules_and_bfloat16_equal_stock(tmp_path_factory, run, name, dtype):
    folder, case = tiny(tmp_path_factory, name), CASE | {"negative_prompt": "drop it"}
    ours = Ours(folder, "cosmos_policy", dtype=dtype)
    np.testing.assert_equal(run(ours, **case)[:2], StockOmni(folder, getattr(torch, dtype)).policy(**case))
    assert_weights_are_foretold(ours)


@pytest.mark.slow
def test_flow_shift_needs_karras_sigmas_turned_off(tmp_path_factory, run):
    folder = tiny(tmp_path_factory, "cosmos_karras")
    with pytest.raises(RequestError, match="flow_shift"):
        run(Ours(folder, "cosmos_policy"), **CASE, flow_shift=10)
    ours = Ours(folder, "cosmos_policy", **{"stages.denoiser.options.use_karras_sigmas": False})
    stock, changes = StockOmni(folder), {"flow_shift": 10.0, "use_karras_sigmas": False}
    stock.pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(stock.pipeline.scheduler.config, **changes)
    np.testing.assert_equal(run(ours, **CASE, flow_shift=10)[:2], stock.policy(**CASE))


@pytest.mark.slow
def test_a_picture_larger_than_its_tier_shrinks_as_in_stock_with_a_warning(folder, ours, run):
    case = CASE | picture(480, 160) | {"num_inference_steps": 2}
    frames, actions, warnings = run(ours, **case)
    np.testing.assert_equal((frames, actions), StockOmni(folder).policy(**case))
    assert warnings == ["size 480x160 was changed to 320x96 by the pipeline"]


@pytest.mark.slow
def test_below_guidance_1_the_negative_prompt_counts_as_in_stock(folder, ours, run):
    case = CASE | {"guidance_scale": 0.5, "negative_prompt": "drop it", "num_inference_steps": 2}
    np.testing.assert_equal(run(ours, **case), (*StockOmni(folder).policy(**case), []))


@pytest.mark.slow
def test_fast_changes_only_the_rounding(folder, run):
    frames, actions, _ = run(Ours(folder, "cosmos_policy", "fast"), **CASE)
    expected = StockOmni(folder).policy(**CASE)
    assert levels_apart(frames, expected[0]) <= 2
    np.testing.assert_allclose(actions, expected[1], atol=1e-3)


def test_a_clip_with_no_room_for_an_action_is_refused(ours, run):
    with pytest.raises(RequestError, match=r"num_frames: .* 5 or more"):
        run(ours, **CASE | {"num_frames": 1})


@pytest.mark.slow
def test_a_checkpoint_without_actions_makes_video(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "transformer/config.json", action_gen=False)
    rules = build_stages(load_plan("diffusers", str(copy)).pools[1].settings)[0].stage.rules()
    assert "text-to-video" in rules.tasks and "domain_name" not in rules.arguments
