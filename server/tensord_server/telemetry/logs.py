"""The log: one line an event on stderr, as text or JSON.

Nothing that a client does may fill a disk or hold up the server through it. So each kind of line
has a bounded rate, and a thread of its own writes them, which drops lines when stderr stalls.
A record's `extra={"fields": {...}}` become its fields.
"""

import contextlib
import json
import logging
import os
import queue
import re
import threading
import time
import traceback
from datetime import UTC, datetime

import cachetools

from tensord_server.telemetry.metrics import UNLOGGED
from tensord_server.terminal import printable

# Of each kind of warning or error: this many at once, and then this many a second.
_BURST, _RATE = 20, 1.0
_WAITING_LINES = 4096
_MAX_MESSAGE = 2000
_FLUSH_SECONDS = 2.0
_BARE = re.compile(r"[\w.:/+\[\]%-]+", re.ASCII)


def start(format_: str, level: str) -> None:
    handler = _Stderr()
    handler.setFormatter(_Formatter(format_ == "json", quotes_exceptions=level == "debug"))
    handler.addFilter(_Throttle())
    # The level is for our own lines. At `debug`, JAX and SQLAlchemy would print tensors.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_hang_up)
    for name in ("tensord", "tensord_server"):
        logging.getLogger(name).setLevel(level.upper())


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs it as an error when a caller goes away just as its answer is sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def announce(message: str, **fields: object) -> None:
    """Logs at any level, and waits a moment for the line to be written."""
    logger = logging.getLogger("tensord")
    extra = {"fields": fields}
    logger.handle(logger.makeRecord("tensord", logging.INFO, "", 0, message, (), None, extra=extra))
    flush()


def flush() -> None:
    for handler in logging.root.handlers:
        handler.flush()


class _Throttle(logging.Filter):
    """A token bucket for each kind of line. The next that passes says how many were left out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The lines that may pass, as of when, and those left out since the last.
        self._kinds: cachetools.LRUCache[object, tuple[float, float, int]] = cachetools.LRUCache(
            1024
        )

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        fields, now = getattr(record, "fields", {}), time.monotonic()
        kind = record.pathname, record.lineno, fields.get("code"), fields.get("tenant")
        with self._lock:
            allowance, then, skipped = self._kinds.get(kind, (_BURST, now, 0))
            allowance = min(allowance + (now - then) * _RATE, _BURST)
            if allowance < 1:
                self._kinds[kind] = allowance, now, skipped + 1
                UNLOGGED["rate"] += 1
                return False
            self._kinds[kind] = allowance - 1, now, 0
        if skipped:
            record.fields = {**fields, "skipped": skipped}
        return True


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, quotes_exceptions: bool) -> None:
        self._as_json, self._quotes_exceptions = as_json, quotes_exceptions

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        when, message = when.replace("+00:00", "Z"), record.getMessage()[:_MAX_MESSAGE]
        fields = {k: v for k, v in getattr(record, "fields", {}).items() if v != ""}
        error = record.exc_info[1] if record.exc_info else None
        trace = self._trace(error) if error else []
        if self._as_json:
            head = {"time": when, "level": record.levelname.lower(), "message": message}
            tail = {"traceback": "\n".join(trace)} if trace else {}
            return json.dumps(head | fields | tail, default=str)
        pairs = (f"{name}={_quoted(str(value))}" for name, value in fields.items())
        # Only a traceback's lines are indented, so no text can pass for another event.
        lines = " ".join([when, record.levelname, message, *pairs]), *trace
        return "\n  ".join(map(printable, lines))

    def _trace(self, error: BaseException) -> list[str]:
        """Where it was raised. Its message can quote tensors, so that needs the level `debug`."""
        if self._quotes_exceptions:
            return "".join(traceback.format_exception(error)).splitlines()
        frames = "".join(traceback.format_tb(error.__traceback__)).splitlines()
        return ["Traceback (most recent call last):", *frames, type(error).__qualname__]


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


class _Stderr(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(_WAITING_LINES)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(f"{self.format(record)}\n".encode())
        except queue.Full:
            UNLOGGED["stderr"] += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            try:
                # Not through sys.stderr, whose lock a stalled write would keep from other threads.
                while line:
                    line = line[os.write(2, line) :]
            except OSError:
                UNLOGGED["stderr"] += 1
