"""The Runtime service."""

import asyncio
import secrets

import grpc

from tensord.ir.errors import Error, UnavailableError
from tensord.wire.errors import encode_error
from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import Actions
from tensord_server.rpc.auth import Caller, Tokens
from tensord_server.rpc.commands import Commands
from tensord_server.rpc.execute import Stream
from tensord_server.rpc.unary import SERVICE, UnaryCalls
from tensord_server.serving.library import Library
from tensord_server.sessions.registry import Registry


class Runtime:
    def __init__(
        self, registry: Registry, engine: Engine, library: Library, tokens: Tokens
    ) -> None:
        self._registry, self._engine, self._tokens = registry, engine, tokens
        actions = Actions(registry, engine, library)
        self._unary = UnaryCalls(actions, registry, tokens)
        self._commands = Commands(actions, registry, engine)
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = self._unary.handlers()
        handlers["Execute"] = grpc.stream_stream_rpc_method_handler(self._execute)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )

    def drain(self) -> None:
        """Makes each stream end once the commands that it has brought are answered."""
        self._stopping.set_result(None)

    async def _execute(self, _: object, rpc: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        metadata = tuple(rpc.invocation_metadata() or ())
        try:
            caller = self._tokens.caller_of(metadata)
            name = next((value for key, value in metadata if key == "tensord-client"), None)
            await self._serve(rpc, caller, f"{caller.tenant} {name or secrets.token_hex(16)!s}")
        except Error as error:
            await rpc.abort(error.code, encode_error(error).message)

    async def _serve(
        self, rpc: grpc.aio.ServicerContext[bytes, bytes], caller: Caller, client: str
    ) -> None:
        stream = Stream(rpc, caller, client, self._commands, self._engine.memory)
        self._registry.clients.connected(client)
        reading = asyncio.ensure_future(stream.read_commands())
        try:
            await asyncio.wait([reading, self._stopping], return_when=asyncio.FIRST_COMPLETED)
            stream.is_accepting = False
            await stream.wait_until_unanswered(0)
            if not reading.done():
                raise UnavailableError("the server is shutting down")
            reading.result()
        except grpc.aio.BaseError:
            pass  # The client went away.
        finally:
            reading.cancel()
            self._registry.clients.disconnected(client)
