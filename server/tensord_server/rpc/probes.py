"""The HTTP port, served from threads so that it answers while the server is busy.

It needs no token, so a caller gets little of anything: connections, bytes, or time for scrapes.
"""

import contextlib
import io
import logging
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from tensord_server.telemetry.exposition import CONTENT_TYPE

# One more ends the oldest, so that idle connections cannot keep a probe out.
MAX_CONNECTIONS = 64
_MAX_REQUEST_BYTES = 16 << 10
_MAX_WAITING_SCRAPES = 8
# Scrapes hold the GIL, so they take at most this much of the time.
_SCRAPE_SHARE = 0.1

_log = logging.getLogger(__name__)


class Probes(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128
    is_ready = False
    # Gives the metrics, for the request's `authorization`. None until the server has its parts.
    scrape: Callable[[str], bytes] | None = None

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.port = self.server_address[1]
        # Oldest first.
        self._connections: dict[socket.socket, None] = {}
        self._lock, self._scraping = threading.Lock(), threading.Lock()
        self._scrapers = threading.Semaphore(_MAX_WAITING_SCRAPES)
        self._next_scrape = 0.0
        threading.Thread(
            target=self.serve_forever, args=(3600,), name="probes", daemon=True
        ).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._connections[request] = None
            if len(self._connections) > MAX_CONNECTIONS:
                del self._connections[oldest := next(iter(self._connections))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._connections.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A prober that hangs up early is not worth a traceback in the log."""
        if not isinstance(sys.exception(), OSError):
            _log.exception("cannot answer on the HTTP port")

    def metrics(self, authorization: str) -> bytes | None:
        if self.scrape is None or not self._scrapers.acquire(blocking=False):
            return None
        try:
            with self._scraping:
                time.sleep(max(self._next_scrape - time.monotonic(), 0))
                start, spent = time.monotonic(), time.thread_time()
                text = self.scrape(authorization)
                self._next_scrape = start + (time.thread_time() - spent) / _SCRAPE_SHARE
                return text
        finally:
            self._scrapers.release()


class _Handler(BaseHTTPRequestHandler):
    server: Probes
    timeout = 5
    server_version, sys_version = "tensord", ""

    def handle(self) -> None:
        # Left alone, the library would take megabytes of headers.
        head = io.BytesIO()
        while (line := self.rfile.readline(_MAX_REQUEST_BYTES - head.tell())).strip():
            head.write(line)
        head.seek(0)
        self.rfile.close()
        self.rfile = head
        super().handle()

    def do_HEAD(self) -> bytes:
        status, body = self._answer(self.path.partition("?")[0])
        body = body or f"{status.phrase}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self) -> None:
        self.wfile.write(self.do_HEAD())

    def _answer(self, path: str) -> tuple[HTTPStatus, bytes | None]:
        if path == "/metrics":
            text = self.server.metrics(self.headers.get("authorization", ""))
            return HTTPStatus.OK if text else HTTPStatus.SERVICE_UNAVAILABLE, text
        ready = HTTPStatus.OK if self.server.is_ready else HTTPStatus.SERVICE_UNAVAILABLE
        return {"/healthz": HTTPStatus.OK, "/readyz": ready}.get(path, HTTPStatus.NOT_FOUND), None

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""
