"""Follows a job's events and writes the clip while it is being decoded. Start `stagepipe launch demo` first."""

import base64
import json
import sys
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
form = urlencode({"prompt": "a yellow circle moving right", "stream": "true"}).encode()

with urlopen(f"{url}/v1/videos", form) as events, Path("live.mp4").open("ab") as clip:
    clip.truncate(0)
    for line in events:
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if event.get("error"):
            sys.exit(event["error"]["message"])
        if event["type"] == "progress":
            print(f"{event['progress']:3}%  {event['stage']}")
        elif event["type"] == "chunk":
            clip.write(base64.b64decode(event["b64_json"]))
            clip.flush()
        elif event["type"] == "reset":
            clip.truncate(0)
