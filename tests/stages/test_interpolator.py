import numpy as np
import pytest
import torch

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.protocol.request import GenerationRequest, ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.worker.inline import InlinePipeline
from stagepipe.worker.stage_runner import ResumePoint, StageRunner, build_stages
from tests.support import clips


def interpolate(frames, chunk_sizes, exp=1, model=None):
    runner = StageRunner(build_stages(load_plan("wan_t2v_interpolated").pools[-1].settings))
    shape = {"width": frames.shape[2], "height": frames.shape[1], "num_frames": len(frames), "fps": 16}
    fields = {
        "enable_frame_interpolation": True,
        "frame_interpolation_exp": exp,
        "frame_interpolation_model_path": model,
    }
    jobs = runner.jobs_per_stage(
        Job("job", ResolvedRequest(prompt="a", **shape, num_inference_steps=1, seed=0, **fields))
    )
    chunks, made = torch.from_numpy(frames).split(chunk_sizes), []
    for chunk in chunks:
        values = {"media.frames": chunk, "meta.last_chunk": chunk is chunks[-1]}
        made += [stepped.output for stepped in runner.run(jobs, ResumePoint(0, 0, values)) if stepped.output]
    assert {output["media.fps"] for output in made} == {16 * 2**exp}
    return torch.cat([output["media.frames"] for output in made]).numpy()


def moving_disc(count, height=64, width=96):
    rows, columns = np.mgrid[:height, :width]
    discs = [np.hypot(rows - height / 2, columns - 12 - 4 * index) < 8 for index in range(count)]
    return (np.stack(discs)[..., None] * np.array([230, 200, 40]) + 16).astype(np.uint8)


@pytest.mark.parametrize("exp", [1, 2, 3])
@pytest.mark.parametrize(("count", "chunks"), [(1, [1]), (2, [1, 1]), (13, [1, 4, 4, 4]), (13, [1] * 13)])
def test_count_originals_and_seams(exp, count, chunks):
    frames = moving_disc(count)
    made = interpolate(frames, chunks, exp)
    assert len(made) == (count - 1) * 2**exp + 1
    np.testing.assert_equal(made[:: 2**exp], frames)
    np.testing.assert_equal(made, interpolate(frames, [count], exp))


def test_the_config_lists_the_methods_and_only_motion_avoids_ghosts():
    frames = moving_disc(9)
    half_lit = [
        ((made[3, ..., 0] > 80) & (made[3, ..., 0] < 180)).sum()
        for made in (interpolate(frames, [9], 1, name) for name in ("motion", "blend"))
    ]
    assert half_lit[0] < half_lit[1] / 2


def test_frames_smaller_than_the_filters_blocks():
    assert interpolate(moving_disc(5, 16, 16), [1, 4]).shape == (9, 16, 16, 3)


def test_sound_and_actions_pass_in_chunks_that_free_no_frame_or_bring_none():
    runner = StageRunner(build_stages(load_plan("wan_t2v_interpolated").pools[-1].settings))
    shape = {"width": 96, "height": 64, "num_frames": 3, "fps": 16, "enable_frame_interpolation": True}
    jobs = runner.jobs_per_stage(Job("job", ResolvedRequest(prompt="a", **shape, num_inference_steps=1, seed=0)))
    frames, sounds, action = torch.from_numpy(moving_disc(3)), torch.rand(3, 2, 100), torch.rand(2, 7)
    rate = {"media.sample_rate": 24000}
    chunks = [
        {"media.audio": sounds[0], **rate},
        {"media.frames": frames[:1], "media.audio": sounds[1], "action": action, **rate},
        {"media.frames": frames[1:]},
        {"media.audio": sounds[2], **rate},
    ]
    starts = [ResumePoint(0, 0, chunk | {"meta.last_chunk": chunk is chunks[-1]}) for chunk in chunks]
    made = [stepped.output for start in starts for stepped in runner.run(jobs, start) if stepped.output]

    def each(key):
        return [output[key] for output in made if key in output]

    assert torch.equal(torch.stack(each("media.audio")), sounds) and each("media.sample_rate") == [24000] * 3
    assert torch.equal(*each("action"), action) and not len(made[1]["media.frames"])
    np.testing.assert_equal(torch.cat(each("media.frames")).numpy(), interpolate(frames.numpy(), [3]))


def test_an_interpolated_clip_keeps_its_sound_track_and_action(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEPIPE_TEST_FOLDER", str(tmp_path))
    robot = [f"tests.support.omni_stages:Robot{part}" for part in ("Denoiser", "Decoder")]
    stages = [{"name": "all", "uses": ["synthetic.encoder", *robot, "video.interpolator"]}]
    pipeline = InlinePipeline(load_plan("synthetic", None, {"stages": stages}))
    result = pipeline.generate(GenerationRequest(prompt="a", enable_frame_interpolation=True))
    assert (result.num_frames, result.sample_rate, result.action.shape) == (17, 24000, (3, 2))


def test_a_request_that_does_not_ask_skips_the_last_pool():
    stages = [
        {"name": "model", "uses": ["synthetic.encoder", "synthetic.denoiser", "synthetic.decoder"]},
        {"name": "interpolator", "uses": "video.interpolator"},
    ]
    with stagepipe.Pipeline("synthetic", overrides={"stages": stages}) as pipe:
        plain, smooth = (
            pipe.generate("a"),
            pipe.generate("a", enable_frame_interpolation=True, frame_interpolation_exp=2),
        )
        with pytest.raises(stagepipe.RequestError, match="there is: motion"):
            pipe.generate("a", enable_frame_interpolation=True, frame_interpolation_model_path="/models/rife")
    assert (list(plain.stage_durations), list(smooth.stage_durations)) == (["model"], ["model", "interpolator"])
    frames, fps = clips.decode_mp4(smooth.data)
    assert (len(frames), fps) == (smooth.num_frames, smooth.fps) == (17, 64)
