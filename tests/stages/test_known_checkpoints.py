"""Which checkpoints get their authors' settings, and what ranks above those."""

import pytest

from stagepipe.config.plan import load_plan
from stagepipe.protocol.request import Settings
from stagepipe.stages.model_files import ModelFiles
from stagepipe.stages.wan import family as wan
from stagepipe.worker.stage_runner import build_stages
from tests.admission.test_admission import admission, resolve
from tests.support.checkpoints import edit_json
from tests.support.hub_checkpoints import write_configs

SMALL, T2V, I2V, TI2V = (
    f"Wan-AI/Wan{name}-Diffusers" for name in ("2.1-T2V-1.3B", "2.2-T2V-A14B", "2.2-I2V-A14B", "2.2-TI2V-5B")
)
TURBO, FASTWAN = "Tongyi-MAI/Z-Image-Turbo", "FastVideo/FastWan2.1-T2V-1.3B-Diffusers"
WAN_1_3B = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
WAN_14B = {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824}
REAL_SHAPES = {
    SMALL: WAN_1_3B,
    FASTWAN: WAN_1_3B,
    TI2V: {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336},
    TURBO: {"n_layers": 30, "dim": 3840},
}
AUTHORS = {
    SMALL: (50, 6, None, 8, True),
    T2V: (40, 4, 3, 12, True),
    I2V: (40, 3.5, 3.5, 5, True),
    TI2V: (50, 5, None, 5, True),
    TURBO: (8, 0, None, 3, False),
}
"""Steps, both guidance scales, the shift, and whether there is a negative prompt."""
FAMILYS = (50, 5, None, 3, False)


def copy_of(hub_id, folder):
    edit_json(write_configs(folder, hub_id) / "transformer/config.json", **REAL_SHAPES.get(hub_id, WAN_14B))
    return folder


def admitting(folder, **defaults):
    if "ZImage" in (folder / "model_index.json").read_text():
        rules = build_stages(load_plan("z_image", str(folder)).pools[1].settings)[0].stage.rules()
    else:
        rules = wan.read_family(ModelFiles(str(folder), None)).rules
    return admission(rules, Settings(**defaults))


def sampling(job):
    return job.num_inference_steps, job.guidance_scale, job.guidance_scale_2, job.flow_shift, bool(job.negative_prompt)


def usual(folder, **defaults):
    return sampling(admitting(folder, **defaults).default_job)


@pytest.mark.parametrize("hub_id", AUTHORS)
def test_a_copy_is_known_by_its_shapes_or_by_its_name(tmp_path, hub_id):
    assert usual(copy_of(hub_id, tmp_path / "model")) == AUTHORS[hub_id]
    for name in (hub_id, f"models--{hub_id.replace('/', '--')}/snapshots/abc"):
        assert usual(write_configs(tmp_path / name, hub_id)) == AUTHORS[hub_id]
    assert usual(write_configs(tmp_path / "shrunk", hub_id))[:2] == FAMILYS[:2]


def test_other_checkpoints_of_the_same_shapes_keep_the_familys_settings(tmp_path):
    assert usual(copy_of(SMALL, tmp_path / "models--acme--tuned/snapshots/abc")) == FAMILYS
    assert usual(copy_of("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", tmp_path / "i2v")) == FAMILYS
    assert usual(copy_of(FASTWAN, tmp_path / SMALL)) == (3, None, None, None, False)
    for hub_id, key in ((SMALL, "flow_shift"), (TURBO, "shift")):
        edit_json(copy_of(hub_id, tmp_path / key) / "scheduler/scheduler_config.json", **{key: 6.0})
        assert usual(tmp_path / key) == (50, 5, None, 6, False)


def test_one_expert_in_a_folder_of_the_pairs_name_still_starts(tmp_path):
    assert usual(write_configs(tmp_path / T2V, SMALL)) == (40, 4, None, 12, True)


def test_the_checkpoints_file_the_config_and_the_request_rank_above_the_authors(tmp_path):
    folder = copy_of(T2V, tmp_path)
    (folder / "stagepipe.json").write_text('{"num_inference_steps": 30, "flow_shift": 7, "negative_prompt": ""}')
    assert usual(folder) == (30, 4, 3, 7, False)
    assert usual(folder, flow_shift=9) == (30, 4, 3, 9, False)
    for fields, scales in (({"guidance_scale": 6}, (6, 6)), ({"guidance_scale_2": 2}, (4, 2))):
        assert usual(folder, **fields)[1:3] == sampling(resolve(admitting(folder), **fields)[0])[1:3] == scales
    served = admitting(folder)
    assert sampling(resolve(served, **served.defaults)[0]) == usual(folder)
