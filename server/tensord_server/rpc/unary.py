"""The unary calls of the Runtime service, each a thin way to one action."""

import asyncio
import contextlib
import re
from typing import Any, TypeVar

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from tensord.ir.errors import InvalidArgumentError
from tensord.v1 import runtime_pb2 as pb
from tensord_server.engine.demand import Demand
from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import NEED_NO_VARIABLES, Actions
from tensord_server.rpc.census import parsed_bytes
from tensord_server.rpc.context import Context
from tensord_server.rpc.gate import Gate, Handler, Rpc
from tensord_server.rpc.span import Span
from tensord_server.sessions.conflicts import despite_conflicts
from tensord_server.sessions.registry import Registry

T = TypeVar("T")

SERVICE = pb.DESCRIPTOR.services_by_name["Runtime"]
# Even under overload, since they free something or show what is going on.
_NEVER_REFUSED = (*NEED_NO_VARIABLES, "list_sessions", "list_cache", "list_models", "get_stats")


class UnaryCalls:
    def __init__(self, actions: Actions, registry: Registry, engine: Engine, gate: Gate) -> None:
        self._actions, self._registry, self._engine, self._gate = actions, registry, engine, gate

    def handlers(self) -> dict[str, Handler]:
        unary = [method for method in SERVICE.methods if not method.client_streaming]
        return {method.name: self._handler(method) for method in unary}

    def _handler(self, method: MethodDescriptor) -> Handler:
        action = re.sub("(?<!^)(?=[A-Z])", "_", method.name).lower()
        request_type = getattr(pb, method.input_type.name)
        is_counted = action not in _NEVER_REFUSED
        start = self._start_on_replica if self._registry.replica else self._start

        async def answer(rpc: Rpc, span: Span, data: bytes) -> bytes:
            demand = self._engine.demand(span.caller.tenant, rpc.time_remaining())
            size = parsed_bytes(request_type.DESCRIPTOR, data)
            context = Context(span, demand, demand.hold(size))
            with demand if is_counted else contextlib.nullcontext():
                future = start(action, context, parse(request_type, data))
                return (await outcome_of(future, demand)).SerializeToString()

        return self._gate.unary("unary", action, answer)

    def _start_on_replica(
        self, action: str, context: Context, request: Any
    ) -> asyncio.Future[Message]:
        async def attempt() -> Message:
            sessions = [getattr(request, "session", "")]
            await self._actions.get_ready(context.tenant, action, request, sessions)
            return await self._start(action, context, request)

        return asyncio.ensure_future(despite_conflicts(attempt))

    def _start(self, action: str, context: Context, request: Any) -> asyncio.Future[Message]:
        if server_action := self._actions.for_server(action, getattr(request, "session", "")):
            context.charge = None
            return asyncio.ensure_future(server_action(context, request))
        session = self._registry.find(context.tenant, request.session)
        self._actions.bind_model(action, context, session, request)

        async def work() -> Any:
            context.demand.check()
            context.charge = None
            return await getattr(self._actions, action)(context, session, request)

        needs_variables = action not in NEED_NO_VARIABLES
        return self._registry.in_turn(session, work, needs_variables=needs_variables)


async def outcome_of(future: asyncio.Future[T], demand: Demand) -> T:
    """Waits for a unary call's work. Cancelling it drops the work, unless that has started."""
    try:
        return future.result() if future.done() else await asyncio.shield(future)
    except asyncio.CancelledError:
        demand.withdraw()
        # The call stays in the backlog for as long as it stays in a queue.
        await asyncio.gather(asyncio.shield(future), return_exceptions=True)
        raise


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {message_type.__name__}") from None
