"""Looking at lazy tensors, and forcing them."""

from tensord.array.expr import CURRENT, HOST, Expr, common_device
from tensord.array.variants import Value, flatten
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.graph import Graph
from tensord.tracing.tracer import Tracer
from tensord.tracing.workspace import OPEN, Workspace


def _exprs(values: tuple[Value, ...]) -> list[Expr]:
    return [expr for value in values for expr in flatten(value)[1]]


def sync(*tensors: Value) -> None:
    """Computes these, by default all that are live, and keeps them on the server."""
    current = CURRENT.get()
    exprs = _exprs(tensors)
    if not tensors:
        exprs = [expr for workspace in list(OPEN) for expr in list(workspace.held)]
        exprs += [] if current is HOST else list(HOST.held)
    groups: dict[object, list[Expr]] = {}
    for expr in exprs:
        groups.setdefault(current if expr.device is HOST else expr.device, []).append(expr)
    for group in groups.values():
        common_device(group).compute(group)


def trace(*tensors: Value) -> Graph:
    """The graph that reading these would run."""
    exprs = _exprs(tensors)
    device = common_device(exprs)
    device = CURRENT.get() if device is HOST else device
    if device is HOST:
        return Tracer(HOST).trace(exprs).program.graph
    if not isinstance(device, Workspace):
        raise InvalidArgumentError("td.trace cannot be used inside a td.function")
    with device.lock:
        return device.trace(exprs).program.graph
