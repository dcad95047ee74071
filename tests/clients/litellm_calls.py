"""Calls the server at argv[1] through LiteLLM, and prints what each call got as JSON."""

import base64
import json
import sys
import time


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"this test stays on loopback, but {arguments[0]} was looked up")


sys.addaudithook(refuse_other_hosts)

import litellm  # noqa: E402

SERVER = {"api_base": sys.argv[1], "api_key": sys.argv[2]}
MODEL = {"model": "openai/synthetic", **SERVER}
CHAT = {"messages": [{"role": "user", "content": "a cat"}], "seed": 1, "modalities": ["image"], **MODEL}


def image():
    return litellm.image_generation(prompt="a cat", size="32x32", extra_body={"seed": 1}, **MODEL).data[0].b64_json


def video():
    job = litellm.video_generation(prompt="a cat", size="32x32", seconds="1", extra_body={"seed": 1}, **MODEL)
    while job.status in ("queued", "in_progress"):
        time.sleep(0.05)
        job = litellm.video_status(video_id=job.id, **SERVER)
    return base64.b64encode(litellm.video_content(video_id=job.id, **SERVER)).decode()


def chat():
    return litellm.completion(**CHAT).choices[0].message.content


def chat_stream():
    return "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(stream=True, **CHAT))


def outcome(call):
    try:
        return call()
    except Exception as error:  # noqa: BLE001
        return f"failed: {error!r}"


print(json.dumps({call.__name__: outcome(call) for call in (image, video, chat, chat_stream)}))
