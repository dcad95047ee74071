from types import SimpleNamespace

import diffusers
import pytest
import torch

from stagepipe.config.plan import load_plan
from stagepipe.payload.flat import flatten
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.worker.io import checkpoint_file
from stagepipe.worker.io.checkpoints import Checkpointer
from stagepipe.worker.stage_runner import ResumePoint, StageRunner, build_stages
from tests.support.checkpoints import build_lora, build_wan21, folders_in, tiny
from tests.support.stock import SMALL, START, Ours, save_picture

SHAPE = {"width": 32, "height": 32, "num_frames": 5, "fps": 16}
REQUEST = ResolvedRequest(prompt="fox", **SHAPE, num_inference_steps=5, seed=3, guidance_scale=3, flow_shift=3)


def checkpoints_in(folder, interval_s=0.0):
    setup = SimpleNamespace(pool=SimpleNamespace(name="pool"), checkpoint_interval_s=interval_s)
    return Checkpointer("worker", setup, folders_in(folder), "fingerprint", "", report=lambda message: None)


def test_a_checkpoint_that_can_be_neither_read_nor_deleted_is_passed_over(tmp_path):
    folders_in(tmp_path).layout.checkpoint("job", "pool").mkdir(parents=True)
    assert checkpoints_in(tmp_path).load("job") is None


@pytest.mark.parametrize(
    "scheduler", [None, diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)], ids=["UniPC", "Euler"]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resuming_after_any_step_gives_the_same_latents(tmp_path, scheduler, dtype):
    stages = [{"name": "pool", "uses": ["wan.encoder", "wan.denoiser"], "dtype": dtype, "devices": "cpu"}]
    plan = load_plan("demo", str(build_wan21(tmp_path / "model", scheduler=scheduler)), {"stages": stages})
    runner, checkpoints = StageRunner(build_stages(plan.pools[0].settings)), checkpoints_in(tmp_path)
    runner.load()

    def run(start):
        return runner.run(runner.jobs_per_stage(Job("job", REQUEST)), start)

    resumed = []
    for stepped in run(ResumePoint(0, 0, {})):
        if stepped.output is None:
            checkpoints.save(
                Job("job", REQUEST, ["kept"]), ResumePoint(stepped.stage_index, stepped.step, flatten(stepped.state))
            )
            checkpoints.flush()
            position, warnings = checkpoints.load("job")
            assert warnings == ("kept",)
            resumed.append([*run(position)][-1].output["latent"])
    assert len(resumed) == 4
    assert all(torch.equal(latent, stepped.output["latent"]) for latent in resumed)


@pytest.mark.parametrize(
    ("name", "preset", "fields"),
    [
        ("wan22", "wan22_t2v", {"guidance_scale_2": 2.0}),
        ("wan22", "wan22_t2v_experts", {"sampler": "euler_stochastic", "boundary_ratio": 0.7}),
        ("wan22_i2v", "wan22_t2v_experts", {"image": True, "lora": [{"name": "a", "expert": "low_noise"}]}),
        ("wan_i2v", "wan_i2v", {"image": True, "lora": [{"name": "a"}]}),
        ("wan_ti2v", "wan_ti2v", {"sampler": "euler_stochastic"}),
        ("wan_ti2v", "wan_ti2v", {"image": True}),
        ("fastwan_ti2v", "fastwan", {"num_inference_steps": 3, "image": True}),
    ],
)
@pytest.mark.parametrize("numerics", ["reference", "fast"])
def test_the_whole_wan_family_resumes_after_any_step(tmp_path_factory, tmp_path, name, preset, fields, numerics):
    adapters = {"lora.adapters.a": str(build_lora(tmp_path / "a.safetensors"))}
    ours, checkpoints = Ours(tiny(tmp_path_factory, name), preset, numerics, **adapters), checkpoints_in(tmp_path)
    fields = SMALL | fields | {"image": fields.get("image") and save_picture(tmp_path / "first.png")}
    ours.runner = StageRunner(ours.runner.stages[:-1])
    resumed, jobs = [], ours.jobs(**fields)
    for stepped in ours.runner.run(jobs, START):
        if stepped.output is None:
            checkpoints.save(jobs[0], ResumePoint(stepped.stage_index, stepped.step, flatten(stepped.state)))
            checkpoints.flush()
            resumed.append(
                (stepped.stage_index, [*ours.runner.run(ours.jobs(**fields), checkpoints.load("job")[0])][-1])
            )
    denoisers = range(1, len(ours.runner.stages))
    assert len(resumed) == fields["num_inference_steps"] - len(denoisers)
    assert {bound for bound, _ in resumed} == set(denoisers)
    assert all(torch.equal(end.output["latent"], stepped.output["latent"]) for _, end in resumed)


def test_any_damage_to_a_file_is_noticed(tmp_path):
    checkpoints, path = checkpoints_in(tmp_path), tmp_path / "checkpoints/job.pool"
    checkpoints.save(Job("job", REQUEST), ResumePoint(0, 1, {"latents": torch.ones(8)}))
    checkpoints.flush()
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\0"]:
        path.write_bytes(damaged)
        assert checkpoints.load("job") is None and not path.exists()


def test_the_interval_stretches_to_keep_the_cost_under_two_percent(tmp_path, monkeypatch):
    checkpoints = checkpoints_in(tmp_path, interval_s=2)
    assert not checkpoints.is_due(1.9) and checkpoints.is_due(2)
    monkeypatch.setattr(checkpoint_file, "write", lambda *arguments: None)
    monkeypatch.setattr("time.thread_time", iter([0.0, 0.5]).__next__)
    checkpoints.save(Job("job", REQUEST), ResumePoint(0, 1, {}))
    checkpoints.flush()
    assert not checkpoints.is_due(0.5 / 0.02) and checkpoints.is_due(60)
