"""What a client is told when a command raises."""

import logging

from tensord.ir.errors import Error, ResourceExhaustedError

_log = logging.getLogger(__name__)


def public_error(error: Exception) -> Error:
    """An unexpected exception is a bug, whose details go to the log and not to the client."""
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return ResourceExhaustedError("the machine ran out of memory")
    _log.error("a command failed unexpectedly", exc_info=error)
    return Error(f"internal error ({type(error).__name__}); the server's log has the details")
