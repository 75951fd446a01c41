"""What every call passes on its way in and out: its token, its span, and its status."""

import asyncio
import functools
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn, TypeAlias

import grpc

from tensord.ir.errors import Error, UnauthenticatedError, UnavailableError
from tensord.wire.errors import encode_error
from tensord_server.rpc.auth import Caller, Tokens
from tensord_server.rpc.span import Span
from tensord_server.telemetry.metrics import OPEN_STREAMS

Rpc: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
# Once it is done, a stream takes no more requests, answers those it has, and raises the result.
Ending: TypeAlias = asyncio.Future[Error]

_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_STRANGER = Caller("", is_admin=False)


class Gate:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.is_draining = False
        # For each open stream, its `authorization` and who that was when it opened.
        self._streams: dict[Ending, tuple[str, Caller]] = {}

    def unary(
        self, interface: str, action: str, answer: Callable[[Rpc, Span, bytes], Awaitable[bytes]]
    ) -> Handler:
        async def handle(data: bytes, rpc: Rpc) -> bytes:
            span, headers = Span(interface, action, _STRANGER), headers_of(rpc)
            try:
                self._admit(span, headers.get("authorization", ""), _request_id(headers))
                return await answer(rpc, span, data)
            except Exception as exception:
                error = span.fail(exception, peer=rpc.peer())
            except asyncio.CancelledError:
                span.code = grpc.StatusCode.CANCELLED.name
                raise
            finally:
                span.end()
            del data  # gRPC keeps an abort's traceback, and so this frame, in a cycle.
            return await _abort(rpc, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def stream(
        self, interface: str, serve: Callable[[Rpc, Caller, Ending], Awaitable[None]]
    ) -> Handler:
        async def handle(_: object, rpc: Rpc) -> None:
            work = functools.partial(serve, rpc)
            if error := await self.pass_stream(interface, headers_of(rpc), rpc.peer(), work):
                await _abort(rpc, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def pass_stream(
        self,
        interface: str,
        headers: Mapping[str, str],
        peer: str,
        serve: Callable[[Caller, Ending], Awaitable[None]],
    ) -> Error | None:
        """`serve` makes a span for each request. The stream's own counts only if it fails."""
        span, authorization = Span(interface, "stream", _STRANGER), headers.get("authorization", "")
        # Only a part of the client's name, since the whole gives access to its handles.
        client = headers.get("tensord-client", "")[:8]
        id_ = _request_id(headers) or (client if client.isalnum() else secrets.token_hex(4))
        ending: Ending = asyncio.get_running_loop().create_future()
        OPEN_STREAMS[interface] += 1
        try:
            self._streams[ending] = authorization, self._admit(span, authorization, id_)
            if self.is_draining:
                self.drain()
            await serve(span.caller, ending)
        except Exception as exception:
            if self.is_draining and isinstance(exception, UnavailableError):
                return exception
            error = span.fail(exception, peer=peer)
            span.end()
            return error
        finally:
            OPEN_STREAMS[interface] -= 1
            self._streams.pop(ending, None)
        return None

    def drain(self) -> None:
        """Makes each stream end once the requests that it has brought are answered."""
        self.is_draining = True
        while self._streams:
            self._streams.popitem()[0].set_result(UnavailableError("the server is shutting down"))

    def use(self, tokens: Tokens) -> None:
        """Takes these tokens from now on, and ends the streams of those that went or changed."""
        self._tokens = tokens
        for ending, (authorization, caller) in list(self._streams.items()):
            if (now := tokens.find(authorization)) != caller:
                del self._streams[ending]
                # A client that keeps its tenant may reconnect and resend, with its new rights.
                ending.set_result(
                    UnavailableError("the token's rights have changed")
                    if now is not None and now.tenant == caller.tenant
                    else UnauthenticatedError("the token was revoked, or given to another tenant")
                )

    def is_admin(self, authorization: str) -> bool:
        return (self._tokens.find(authorization) or _STRANGER).is_admin

    def _admit(self, span: Span, authorization: str, request_id: str) -> Caller:
        caller = _STRANGER
        try:
            return (caller := self._tokens.admit(authorization))
        finally:
            span.caller = caller._replace(request_id=request_id) if request_id else caller


def headers_of(rpc: Rpc) -> Mapping[str, str]:
    metadata: Any = rpc.invocation_metadata()
    return dict(metadata or ())


def _request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("x-request-id", "")
    return given if given and _REQUEST_ID.fullmatch(given) else ""


async def _abort(rpc: Rpc, error: Error) -> NoReturn:
    await rpc.abort(error.code, encode_error(error).message)


def add_service(server: grpc.aio.Server, name: str, handlers: dict[str, Handler]) -> None:
    # In gRPC, each registered method has its own line of new calls, so a flood of one leaves the
    # others open. Older versions ignore that, and use the generic handlers.
    server.add_registered_method_handlers(name, handlers)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
