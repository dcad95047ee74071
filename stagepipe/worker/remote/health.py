"""Serves an outside worker's own health routes, for whoever supervises it."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stagepipe.errors import StartupError
from stagepipe.protocol.addresses import Address

_SLOWEST_CLIENT_S = 5


def serve_probe(address: Address, is_ready: Callable[[], bool]) -> None:
    """`/liveness` does not depend on the front process, whose restart must not have the weights loaded again."""

    class Handler(BaseHTTPRequestHandler):
        """Answers the two probes."""

        timeout = _SLOWEST_CLIENT_S

        def do_GET(self) -> None:
            routes = {"/liveness": HTTPStatus.OK, "/ready": HTTPStatus.OK if is_ready() else HTTPStatus(503)}
            self.send_response(routes.get(self.path, HTTPStatus.NOT_FOUND))
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        """Listens on the address's own family."""

        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}; see --probe") from None
    threading.Thread(target=server.serve_forever, name="probe", daemon=True).start()
