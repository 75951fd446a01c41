"""One request as the operator sees it: its id, its time, its status, and its line in the log."""

import logging
import secrets
from time import perf_counter

from grpc import StatusCode

from tensord.ir.errors import Error, ResourceExhaustedError
from tensord_server.rpc.auth import Caller
from tensord_server.telemetry.metrics import CALL_SECONDS, EVENTS

# These are the operator's concern. Other failures are a caller's own mistakes, and their messages
# can quote its indices and constants.
_LOGGED = {
    StatusCode.DATA_LOSS: logging.ERROR,
    StatusCode.INTERNAL: logging.ERROR,
    StatusCode.PERMISSION_DENIED: logging.WARNING,
    StatusCode.RESOURCE_EXHAUSTED: logging.WARNING,
    StatusCode.UNAUTHENTICATED: logging.WARNING,
    StatusCode.UNAVAILABLE: logging.WARNING,
}

_log = logging.getLogger(__name__)


class Span:
    """Make it as the request arrives, and `end` it once. `sequence` is its number in a stream."""

    __slots__ = ("_arrived", "_interface", "_sequence", "action", "caller", "code")

    def __init__(self, interface: str, action: str, caller: Caller, sequence: int = 0) -> None:
        self._interface = interface
        self.action = action
        self._sequence = sequence
        self._arrived = perf_counter()
        self.caller = caller
        self.code = "OK"

    @property
    def id(self) -> str:
        if not self.caller.request_id:  # Most requests never need one.
            self.caller = self.caller._replace(request_id=secrets.token_hex(8))
        return self.caller.request_id + (f"-{self._sequence}" if self._sequence else "")

    def fail(self, exception: Exception, **fields: object) -> Error:
        """Notes the failure, and returns what the client is told.

        An unexpected exception is a bug, whose details go to the log and not to the client.
        """
        if isinstance(exception, Error):
            error = exception
        elif isinstance(exception, MemoryError):
            error = ResourceExhaustedError("the machine ran out of memory")
        else:
            self.code = Error.code.name
            _log.error("a call failed unexpectedly", exc_info=exception, extra=self._extra())
            return Error(
                f"internal error ({type(exception).__name__}); "
                f"the server's log has the details under the request id {self.id}"
            )
        # Its frames hold the request and its tensors, often in a cycle with the error itself. They
        # would stay on the memory budget until the next full collection.
        error.__traceback__ = error.__context__ = None
        if self.code != error.code.name:
            self.code = error.code.name
            if error.code is StatusCode.RESOURCE_EXHAUSTED:
                EVENTS[self.caller.tenant]["refusals"] += 1
            if level := _LOGGED.get(error.code):
                _log.log(level, "refused a call: %.600s", error, extra=self._extra(**fields))
        return error

    def end(self) -> None:
        seconds = perf_counter() - self._arrived
        CALL_SECONDS[self._interface, self.action, self.code].observe(seconds)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("answered a call", extra=self._extra(seconds=round(seconds, 6)))

    def _extra(self, **more: object) -> dict[str, object]:
        known = {"interface": self._interface, "action": self.action, "code": self.code}
        return {"fields": {"request_id": self.id, "tenant": self.caller.tenant, **known, **more}}
