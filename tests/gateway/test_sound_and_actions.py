"""Servers whose model makes only sound, only pictures, or clips with sound and actions."""

import base64
import io

import av
import numpy as np
import openai
import pytest

import stagepipe
from tests.support.events import joined_chunks, read_events
from tests.support.server import Server, run_cli
from tests.support.sounds import decode_sound

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "rain"}]


def stages(denoiser, decoder="synthetic.decoder"):
    uses = [name if "." in name else f"tests.support.omni_stages:{name}" for name in (denoiser, decoder)]
    return [{"name": "all", "uses": ["synthetic.encoder", *uses], "devices": "cpu"}]


def served(*uses):
    @pytest.fixture(scope="module")
    def server(tmp_path_factory):
        with Server(tmp_path_factory.mktemp("omni"), "synthetic", f"stages={stages(*uses)}") as server:
            server.sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)
            yield server
            server.assert_at_rest()

    return server


sound, pictures, robot = (
    served("SoundDenoiser", "SoundDecoder"),
    served("PictureDenoiser"),
    served("RobotDenoiser", "RobotDecoder"),
)


def generate(server, **fields):
    return server.post("/v1/audio/generate", json={"input": "rain", "seed": 1, **fields})


@pytest.mark.parametrize(
    ("output_format", "media_type"),
    [(None, "wav"), ("flac", "flac"), ("mp3", "mpeg"), ("opus", "ogg"), ("pcm", "pcm")],
)
def test_sound_comes_in_each_format(sound, output_format, media_type):
    exact = decode_sound(generate(sound, response_format="npy", audio_length=2).content, "npy")
    reply = generate(sound, response_format=output_format, audio_length=2)
    every = 2 if output_format == "opus" else 1
    headers = [reply.headers.get(name) for name in ("Content-Type", "X-Sample-Rate", "X-Channels", "X-Warnings")]
    assert headers == [f"audio/{media_type}", str(24000 * every), "2", None]
    assert exact.shape == (2, 48000)
    assert abs(decode_sound(reply.content, output_format)[:, ::every] - exact).mean() < 0.02


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"input": None}, "input", "input: is required"),
        ({"input": " "}, "input", "input: is blank"),
        ({"response_format": "aac"}, "response_format", "'flac'"),
        ({"audio_length": 11}, "audio_length", "the limit is 10"),
        ({"size": "64x64"}, "size", "sound has no frames"),
        ({"n": 2}, "n", "one file cannot hold 2"),
    ],
)
def test_a_bad_request_for_sound_is_named(sound, fields, param, problem):
    reply = generate(sound, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert problem in reply.json()["error"]["message"]


def test_chat_answers_with_message_audio(sound):
    asked = {"model": "synthetic", "messages": MESSAGES, "seed": 1}
    message = sound.sdk.chat.completions.create(**asked).choices[0].message
    openai.types.chat.ChatCompletionAudio.model_validate(message.audio.model_dump())
    assert (message.content, base64.b64decode(message.audio.data)) == (None, generate(sound).content)

    asked |= {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}, "n": 2}
    expected = [generate(sound, response_format="pcm", seed=seed).content for seed in (1, 2)]
    with sound.sdk.chat.completions.stream(**asked) as stream:
        for completion in (stream.get_final_completion(), sound.sdk.chat.completions.create(**asked)):
            assert [base64.b64decode(choice.message.audio.data) for choice in completion.choices] == expected


def test_an_image_model_answers_images_and_chat(pictures):
    image = pictures.sdk.images.generate(prompt="rain", extra_body={"seed": 1, "cfg_scale": 2})
    assert (image.size, image.output_format, image.warnings) == ("32x32", "png", [])
    (part,) = (
        pictures.sdk.chat.completions.create(model="synthetic", messages=MESSAGES, seed=1).choices[0].message.content
    )
    assert part["image_url"]["url"] == f"data:image/png;base64,{image.data[0].b64_json}"


def test_a_clip_carries_its_sound_and_action(robot):
    action = {"data": [[7.0] * 3] * 3, "shape": [3, 3], "dtype": "float32"}
    form = {"prompt": "reach", "seed": 7, "extra_params[joints]": 3}
    events = list(read_events(robot.post("/v1/videos", data=form | {"stream": True}, stream=True)))
    job = robot.job(events[-1]["id"])
    assert (job["action"], job["extra_params"], job["sample_rate"], job["warnings"]) == (
        action,
        {"joints": 3},
        24000,
        [],
    )
    for clip in (robot.content(job["id"]), joined_chunks(events)):
        with av.open(io.BytesIO(clip)) as container:
            assert [stream.type for stream in container.streams] == ["video", "audio"]
        assert decode_sound(clip).shape[1] >= 24000 * 9 / 8
    assert robot.get(f"/v1/videos/{job['id']}/content?variant=thumbnail").status_code == 200
    remix = robot.post(f"/v1/videos/{job['id']}/remix", json={"prompt": "grasp"}).json()
    assert robot.finish(remix["id"])["action"] == action

    reply = robot.post("/v1/videos/sync", data=form | {"response_format": "b64_json", "n": 2}).json()
    assert reply["action"] == reply["data"][0]["action"] == action
    assert reply["data"][1]["action"]["data"][0][0] == 8
    chat = {"messages": MESSAGES, "modalities": ["video", "audio"], "seed": 7, "joints": 3}
    assert robot.post("/v1/chat/completions", json=chat).json()["action"] == action
    assert robot.sync(extra_params={"joints": 9}).json()["error"]["param"] == "extra_params.joints"


@pytest.mark.parametrize(("name", "made"), [("sound", "audio"), ("pictures", "image"), ("robot", "video")])
def test_every_route_lists_what_can_be_made_instead(request, name, made):
    server = request.getfixturevalue(name)
    routes = {
        "video": ["videos", "videos/sync"],
        "image": ["images/generations"],
        "audio": ["audio/generate"],
        "text": [],
    }
    for modality in routes.keys() - {made}:
        replies = [server.post(f"/v1/{path}", json={"prompt": "rain"}) for path in routes[modality]]
        replies += [server.post("/v1/chat/completions", json={"messages": MESSAGES, "modalities": [modality]})]
        for reply in replies:
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_parameter")
            assert f"; it makes {made} (" in reply.json()["error"]["message"]
    for path in ("/v1/models", "/admin/status", "/admin/profile", "/metrics"):
        assert server.get(path).status_code == 200


def test_the_command_line_and_python_write_the_same_wav(sound, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEPIPE_TEST_FOLDER", str(tmp_path))
    uses = stages("SoundDenoiser", "SoundDecoder")
    done = run_cli(
        "generate", "synthetic", "rain", "--seed", 1, "--inline", "--set", f"stages={uses}", "-o", tmp_path / "x.wav"
    )
    assert done.stdout.endswith("x.wav: stereo at 24000 Hz, seed 1\n"), done.stderr
    with stagepipe.Pipeline("synthetic", overrides={"stages": uses}) as pipe:
        result = pipe.generate("rain", seed=1)
        assert np.load(io.BytesIO(pipe.generate("rain", output_format="npy", audio_length=1).data)).shape == (2, 24000)
    assert (result.modality, result.sample_rate, result.channels, result.width) == ("audio", 24000, 2, None)
    assert result.data == (tmp_path / "x.wav").read_bytes() == generate(sound).content
