"""An HTTP server on loopback that keeps what is posted to it: a webhook's receiver, or a collector of spans."""

import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Post:
    path: str
    headers: dict
    body: bytes
    at: float


class Receiver:
    """`answers` has what to do with the next posts: a status, a URL to redirect to, or "hang". The rest get 200."""

    def __init__(self):
        self.posts, self.answers, self._closing = [], [], threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                answer = receiver.answers.pop(0) if receiver.answers else 200
                receiver.posts.append(Post(self.path, dict(self.headers), body, time.monotonic()))
                if answer == "hang":
                    receiver._closing.wait()
                    return
                self.send_response(307 if isinstance(answer, str) else answer)
                self.send_header("Location", str(answer))
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128})(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def about(self, job):
        return [post for post in self.posts if job.encode() in post.body]
