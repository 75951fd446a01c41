"""Every error that tensord raises. The server raises the same classes that the client sees."""

from typing import ClassVar

from grpc import StatusCode


class Error(Exception):
    """The base of all tensord errors. `code` is the gRPC status."""

    code: ClassVar[StatusCode] = StatusCode.INTERNAL
    # Tells apart on the wire the classes that share a code.
    reason: ClassVar[str] = ""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return self.message


class InvalidArgumentError(Error, ValueError):
    """A shape, dtype, name or value is wrong."""

    code = StatusCode.INVALID_ARGUMENT


class OutOfBoundsError(InvalidArgumentError, IndexError):
    """An index lies outside its axis."""

    reason = "OUT_OF_BOUNDS"


class UninitializedVariableError(Error, KeyError):
    """The variable is unset."""

    code = StatusCode.NOT_FOUND
    reason = "UNINITIALIZED_VARIABLE"


class FailedPreconditionError(Error):
    """The call is valid, but not in the present state."""

    code = StatusCode.FAILED_PRECONDITION


class StaleError(FailedPreconditionError):
    """The session's variables are no longer those that the step was traced with."""

    reason = "STALE"


class NotFoundError(Error):
    """The session or handle is unknown, closed or expired."""

    code = StatusCode.NOT_FOUND


class ResourceExhaustedError(Error):
    """The call would pass a limit."""

    code = StatusCode.RESOURCE_EXHAUSTED


class UnauthenticatedError(Error):
    """The token is missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


class PermissionDeniedError(Error):
    """The call is for administrators."""

    code = StatusCode.PERMISSION_DENIED


class UnavailableError(Error):
    """The server cannot be reached. The step may have applied."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceededError(Error):
    """No reply came in time. The step may have applied."""

    code = StatusCode.DEADLINE_EXCEEDED


class DataLossError(Error):
    """A stored value is damaged or gone."""

    code = StatusCode.DATA_LOSS
