"""A model on the server, whose state lives in the session that it is called with."""

import contextlib
from typing import TYPE_CHECKING, Any

from tensord.array.expr import CURRENT, HOST, READ, Expr, common_device, value
from tensord.array.tensor import Tensor, as_expr
from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError
from tensord.ir.ports import Port
from tensord.ir.types import Name
from tensord.remote.backend import RemoteBackend
from tensord.remote.request import Request
from tensord.tracing.backend import Handle, Pin
from tensord.tracing.future import Future
from tensord.tracing.variables import Variables
from tensord.tracing.workspace import Workspace
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values
from tensord.wire.ports import decode_port

if TYPE_CHECKING:
    from tensord.remote.client import Client

PUBLISHED = "tensord_function"


class Ports(dict[str, Port]):
    """A model's inputs, outputs or state, by name."""

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.values()))})"


class Model:
    """Get one from `Client.model`, and call it as `model(session, name=value, ...)`."""

    def __init__(self, client: "Client", message: pb.Model) -> None:
        self.name, self.platform, self.batches = message.name, message.platform, message.batches
        # "ready", "failed" or "unloaded", and why its last load failed.
        self.status, self.error = message.status, message.error
        self.inputs, self.outputs, self.state = (
            Ports({port.name: decode_port(port) for port in ports})
            for ports in (message.inputs, message.outputs, message.state)
        )
        self._client = client

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.inputs} -> {self.outputs})"

    def __call__(self, session: Variables | None = None, /, **inputs: Any) -> dict[str, Tensor]:
        """Runs one step, as one transaction. Python numbers take their input's dtype.

        The session defaults to that of the inputs, then to the current one. A model that keeps no
        state needs none.
        """
        return self._call(session, inputs, True)  # type: ignore[no-any-return]

    def submit(
        self, session: Variables | None = None, /, **inputs: Any
    ) -> Future[dict[str, Tensor]]:
        """The same without waiting. It copies its inputs. A session's calls keep their order."""
        return self._call(session, inputs, False)  # type: ignore[no-any-return]

    def reset(self, session: Variables) -> None:
        """Sets the model's state to what a new session starts with."""
        if (workspace := _workspace(session, [])) is None:
            raise FailedPreconditionError("reset needs a session")
        backend = _backend(workspace)
        with workspace.lock:
            pins = workspace.pins_of(self._may_write, ())
            request = pb.ResetModelRequest(model=self.name)
            message, _ = backend.command([*pins.values()], reset_model=request)
            backend.types = None
            workspace.pinning(pins, backend.exchange, Request(backend.traffic), message)

    def _may_write(self, variable: Name) -> bool:
        return self.platform == PUBLISHED or str(variable).startswith(f"{self.name}/")

    def _call(self, session: Variables | None, inputs: dict[str, Any], wait: bool) -> Any:
        ports = self.inputs
        exprs = [
            as_expr(x, ports[name].dtype if name in ports else None, copy=False)
            for name, x in inputs.items()
        ]
        workspace = _workspace(session, exprs)
        backend = _backend(workspace) if workspace else RemoteBackend(self._client._connection)
        pins: dict[Expr, Pin] = {}
        is_plain = not (workspace and workspace.has_reads) and not any(e.is_pending for e in exprs)
        with contextlib.nullcontext() if is_plain or workspace is None else workspace.lock:
            if not is_plain:
                if computed := [expr for expr in exprs if expr.depth]:
                    (workspace or HOST).compute(computed)
                if workspace is not None:
                    pins = workspace.pins_of(self._may_write, (e for e in exprs if e.op is READ))

            message, command = backend.command([*pins.values()])
            call, attachments = command.call_model, backend.connection.new_attachments()
            call.model, call.first_handle = self.name, backend.new_handle_id() if workspace else 0
            for name, expr in zip(inputs, exprs, strict=True):
                entry = call.inputs.add(name=name)
                if expr.data is None:
                    entry.handle = (pins[expr].handle if expr in pins else expr.handle).id
                else:
                    values.fill_tensor(entry.tensor, expr.type, attachments.add(expr.data))
            if attachments.arrays:
                command.attachments.extend(attachments.sizes)

            def finish(reply: pb.Reply, request: Request) -> dict[str, Tensor]:
                if reply.call_model.types_changed:
                    backend.types = None
                outputs = reply.call_model.outputs
                return {e.name: Tensor(_output(e, request, workspace)) for e in outputs}

            request = Request(backend.traffic)
            if not wait:
                future = backend.send_later(request, message, attachments.arrays, finish)
                if workspace and pins:
                    workspace.assume_pinned(pins)
                return future
            if workspace and pins:
                reply = workspace.pinning(
                    pins, backend.exchange, request, message, attachments.arrays
                )
            else:
                reply = backend.exchange(request, message, attachments.arrays)
            return finish(reply, request)


def _workspace(session: Variables | None, exprs: list[Expr]) -> Workspace | None:
    if session is not None and Variables not in type(session).__mro__:
        raise InvalidArgumentError("a model takes a session, then its inputs by name")
    device = common_device(exprs, HOST if session is None else session._device)
    device = CURRENT.get() if device is HOST else device
    if CURRENT.get().is_tracing or (device is not HOST and type(device) is not Workspace):
        raise InvalidArgumentError(
            "a model cannot be called inside a td.function, cond, scan, while_loop or grad"
        )
    return device if type(device) is Workspace else None


def _backend(workspace: Workspace) -> RemoteBackend:
    assert isinstance(workspace.backend, RemoteBackend)
    return workspace.backend


def _output(entry: pb.ModelCall.Entry, request: Request, workspace: Workspace | None) -> Expr:
    type_ = values.decode_tensor_type(entry.tensor)
    if workspace is not None and entry.handle:
        return value(type_, workspace, None, Handle(workspace.backend, type_.nbytes, entry.handle))
    return value(type_, workspace or HOST, values.decode_tensor(entry.tensor, request.attachments))
