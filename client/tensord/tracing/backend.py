"""What tracing needs from a session on a server."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensord.ir.dtypes import HostArray
from tensord.ir.graph import Node, Program
from tensord.ir.types import Name, Type
from tensord.tracing.future import Future

# Results up to this size come back with the reply. Larger ones stay on the server until read.
SMALL_BYTES = 64 << 10

HostValue: TypeAlias = tuple[Type, list[HostArray]]


class Handle:
    """Keeps a tensor on the server for as long as this object lives."""

    __slots__ = ("backend", "id", "nbytes")

    def __init__(self, backend: "Backend", nbytes: int, id_: int = 0) -> None:
        self.backend, self.id, self.nbytes = backend, id_ or backend.new_handle_id(), nbytes

    def __del__(self) -> None:
        self.backend.release(self.id, self.nbytes)


class Shared(NamedTuple):
    """A tensor of another session's variable."""

    backend: "Backend"
    variable: Name
    leaf: int


class Pin(NamedTuple):
    """Keeps a tensor of a variable as it is before the step."""

    variable: Name
    leaf: int
    handle: Handle


class Call(NamedTuple):
    program: Program
    arguments: Sequence[HostArray | Handle | Shared]
    # Empty, or for each result the handle to keep it under, if any.
    keep: Sequence[Handle | None] = ()
    # The positions of the results that the reply leaves out.
    withhold: Sequence[int] = ()
    pins: Sequence[Pin] = ()


class Backend(Protocol):
    # The session's variables as last seen. Programs carry what they assume of it, so a wrong
    # entry can fail a step but never corrupt one. None when it has to be fetched again.
    types: dict[Name, Type] | None

    def call(self, call: Call) -> list[HostArray]:
        """Runs the program, and returns the results that aren't withheld."""

    def submit(self, call: Call, finish: Callable[[list[HostArray]], Any]) -> Future[Any]:
        """The same without waiting. The future's result is what `finish` makes of them."""

    def run_graph(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        inputs: Sequence[HostValue],
        pins: Sequence[Pin],
    ) -> list[HostValue]:
        """Has the server lower a graph of named ops and run it."""

    def list_variables(self, names: Sequence[Name] = ()) -> dict[Name, Type]: ...

    def read_variable(self, name: Name) -> HostValue: ...

    def can_share(self, source: "Backend", *, is_variable: bool) -> bool:
        """Whether a call here may now take a Shared, or else a Handle, of `source`."""

    def new_handle_id(self) -> int:
        """An unused id. So are the next few thousand, for results whose number is unknown."""

    def release(self, handle_id: int, nbytes: int) -> None:
        """Runs from finalizers, so it must not block or take a lock."""
