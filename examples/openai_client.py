"""A video, an image and a chat answer through the official SDK. Start `stagepipe launch demo` first."""

import base64
import sys
from pathlib import Path

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="any")

video = client.videos.create_and_poll(prompt="a red circle moving left", extra_body={"seed": 1})
client.videos.download_content(video.id).write_to_file("video.mp4")

image = client.images.generate(prompt="a green triangle moving up")
Path("image.png").write_bytes(base64.b64decode(image.data[0].b64_json))

messages = [{"role": "user", "content": "a blue square moving down"}]
(part,) = client.chat.completions.create(model=video.model, messages=messages).choices[0].message.content
Path("chat.mp4").write_bytes(base64.b64decode(part["video_url"]["url"].partition(",")[2]))
