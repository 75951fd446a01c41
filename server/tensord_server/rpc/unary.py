"""The unary calls of the Runtime service, each a thin way to one action."""

import asyncio
import functools
import re
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from tensord.ir.errors import InvalidArgumentError
from tensord.v1 import runtime_pb2 as pb
from tensord_server.rpc.actions import NEED_NO_VARIABLES, Actions
from tensord_server.rpc.context import Context
from tensord_server.rpc.gate import Gate, Handler, Rpc
from tensord_server.rpc.span import Span
from tensord_server.sessions.registry import Registry

SERVICE = pb.DESCRIPTOR.services_by_name["Runtime"]


class UnaryCalls:
    def __init__(self, actions: Actions, registry: Registry, gate: Gate) -> None:
        self._actions, self._registry, self._gate = actions, registry, gate

    def handlers(self) -> dict[str, Handler]:
        unary = [method for method in SERVICE.methods if not method.client_streaming]
        return {method.name: self._handler(method) for method in unary}

    def _handler(self, method: MethodDescriptor) -> Handler:
        action = re.sub("(?<!^)(?=[A-Z])", "_", method.name).lower()
        request_type = getattr(pb, method.input_type.name)

        async def answer(rpc: Rpc, span: Span, data: bytes) -> bytes:
            response = await self._perform(action, Context(span), parse(request_type, data))
            return response.SerializeToString()

        return self._gate.unary("unary", action, answer)

    def _perform(self, action: str, context: Context, request: Any) -> asyncio.Future[Message]:
        """Shielded, since the command must go on if its caller goes away."""
        if server_action := self._actions.for_server(action, getattr(request, "session", "")):
            return asyncio.shield(server_action(context, request))
        session = self._registry.find(context.tenant, request.session)
        self._actions.bind_model(action, context, session, request)
        work = functools.partial(getattr(self._actions, action), context, session, request)
        needs_variables = action not in NEED_NO_VARIABLES
        future = self._registry.in_turn(session, work, needs_variables=needs_variables)
        return future if future.done() else asyncio.shield(future)


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {message_type.__name__}") from None
