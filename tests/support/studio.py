"""One server of three models with no weights, which between them take every input and make every kind of output."""

import contextlib
import json

import msgspec
import torch

from stagepipe import Argument, Settings
from stagepipe.config.tenants import add_tenant
from tests.support import editing, omni_stages, stages
from tests.support.server import Server, wait_for
from tests.support.steering import Steering

API_KEY, ADMIN_KEY, TENANT = "api-kéy", "admin-key", "alice"
EDITOR, SOUND, ANIMATOR = "editor", "acme/sound one", "animator"


class _Previewing(stages.SyntheticDenoiser):
    def preview(self, job, state):
        return torch.full((4, 4, 3), 128, dtype=torch.uint8)


class EditorDenoiser(_Previewing):
    def rules(self):
        defaults = msgspec.structs.replace(editing.RULES.defaults, guidance_scale=4.0, negative_prompt="")
        arguments = {"tiled": False, "look": Argument("plain", choices=("plain", "warm")), "gain": 0.5}
        return msgspec.structs.replace(
            editing.RULES, defaults=defaults, arguments=arguments, takes_lora=True, optional=("sigmas",)
        )


class AnimatorDenoiser(_Previewing):
    """Like Wan's image-to-video checkpoints, it cannot do without an image."""

    def rules(self):
        defaults = Settings(size="32x32", num_frames=5, fps=8, num_inference_steps=4)
        return msgspec.structs.replace(super().rules(), defaults=defaults, tasks=("image-to-video",))


def _pool(name, *uses):
    found = [use if isinstance(use, str) else f"{use.__module__}:{use.__name__}" for use in uses]
    return {"name": name, "uses": found, "devices": "cpu", "threads": 1}


@contextlib.contextmanager
def studio_server(folder):
    for name in ("ink", "oil"):
        (folder / f"{name}.safetensors").touch()  # These stages never open an adapter.
    encoder, decoder = "synthetic.encoder", editing.EditingDecoder
    configs = {
        EDITOR: {
            "stages": [_pool("encoder", encoder), _pool("denoiser", EditorDenoiser, decoder)],
            "lora": {"folders": [str(folder)]},
        },
        SOUND: {"stages": [_pool("denoiser", encoder, omni_stages.SoundDenoiser, omni_stages.SoundDecoder)]},
        ANIMATOR: {"stages": [_pool("denoiser", encoder, AnimatorDenoiser, decoder)], "limits": {"max_queued_jobs": 1}},
    }
    paths = [folder / f"{index}.yaml" for index in range(len(configs))]
    for path, (name, config) in zip(paths, configs.items(), strict=True):
        path.write_text(json.dumps({"model": "synthetic", "served_name": name, **config}))
    keys = {"STAGEPIPE_API_KEY": API_KEY, "STAGEPIPE_ADMIN_KEY": ADMIN_KEY}
    tenant_key, tenants = add_tenant(folder / "tenants.yaml", TENANT), f"access.tenants_file={folder}/tenants.yaml"
    with Server(folder, paths[0], tenants, flags=map(str, paths[1:]), env=keys, key=ADMIN_KEY) as server:
        server.steering, server.tenant_key = Steering(folder), tenant_key
        yield server


def store(server, files=None, **fields):
    reply = server.post("/v1/jobs", data={"prompt": "a", **fields}, files=files)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def look(server, job):
    return server.get(f"/v1/jobs/{job}").json()


def finished(server, job):
    wait_for(lambda: look(server, job)["status"] in ("completed", "failed"), what=f"the end of {job}")
    return look(server, job)


def listed(server, **query):
    return server.get("/v1/jobs", params={"limit": 100} | query).json()["data"]


def empty(server):
    server.steering.clear()
    for job in listed(server):
        server.delete(f"/v1/jobs/{job['id']}")
