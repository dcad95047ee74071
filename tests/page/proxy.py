"""A reverse proxy that puts a server under a path prefix."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`edits` change replies by their path, and so stand in for hardware that the machine may lack."""

    def __init__(self, server, added_headers=None, edits=None):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.added_headers, self.edits = server, added_headers or {}, edits or {}
        self.url = f"http://127.0.0.1:{self.server_port}/prefix"
        self.paths, self.posts = [], []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        proxy, path = self.server, self.path.removeprefix("/prefix")
        if path == self.path:
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.paths.append(path)
        if self.command == "POST":
            proxy.posts.append((path, body.decode(errors="replace")))
        reply = proxy.upstream.request(
            self.command, path, {"Authorization": None} | dict(self.headers) | proxy.added_headers, data=body
        )
        self.send_response(reply.status_code)
        for name in {"Content-Type", "Content-Security-Policy"} & set(reply.headers):
            self.send_header(name, reply.headers[name])
        self.end_headers()
        edit = proxy.edits.get(path.partition("?")[0], bytes)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(edit(reply.content))
        return None

    do_GET = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass
