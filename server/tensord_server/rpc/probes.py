"""`/healthz` and `/readyz`, served from threads so that they answer while the server is busy."""

import logging
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

_log = logging.getLogger(__name__)


class Probes(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    is_ready = False

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.port = self.server_address[1]
        threading.Thread(
            target=self.serve_forever, args=(3600,), name="probes", daemon=True
        ).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A prober that hangs up early is not worth a traceback in the log."""
        _log.debug("a probe from %s failed", client_address, exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: Probes
    timeout = 5

    def do_HEAD(self) -> HTTPStatus:
        ready = HTTPStatus.OK if self.server.is_ready else HTTPStatus.SERVICE_UNAVAILABLE
        routes = {"/healthz": HTTPStatus.OK, "/readyz": ready}
        status = routes.get(self.path.partition("?")[0], HTTPStatus.NOT_FOUND)
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        return status

    def do_GET(self) -> None:
        self.wfile.write(f"{self.do_HEAD().phrase}\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""
