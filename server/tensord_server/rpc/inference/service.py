"""The protocol's service, under the name that its clients call."""

import asyncio
import importlib.metadata
import re
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from tensord.ir.errors import Error, FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensord.wire.errors import encode_error
from tensord_server.engine.memory import Memory
from tensord_server.rpc.auth import Caller, Tokens
from tensord_server.rpc.failures import public_error
from tensord_server.rpc.inference import descriptions
from tensord_server.rpc.inference.calls import Answer, Calls
from tensord_server.rpc.inference.stream import Stream
from tensord_server.rpc.inference.v1 import inference_pb2 as pb
from tensord_server.rpc.unary import parse
from tensord_server.serving.library import Library
from tensord_server.sessions.registry import Registry

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
PUBLIC_PACKAGE = "inference"
PUBLIC_NAME = f"{PUBLIC_PACKAGE}.{SERVICE.name}"

_EXTENSIONS = ("model_configuration", "model_repository", "sequence", "sequence(string_id)")
_NEED_NO_TOKEN = ("ServerLive", "ServerReady")


class Inference:
    """Each unary call goes to the method of its name."""

    def __init__(
        self, registry: Registry, library: Library, memory: Memory, tokens: Tokens
    ) -> None:
        self._library, self._tokens = library, tokens
        self._calls = Calls(registry, library, memory)
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = {m.name: self._handler(m) for m in SERVICE.methods if not m.client_streaming}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(PUBLIC_NAME, handlers)]
        )

    def drain(self) -> None:
        """Makes each stream end once the requests that it has brought are answered."""
        self._stopping.set_result(None)

    def _handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        perform = getattr(self, re.sub("(?=[A-Z])", "_", method.name).lower())
        request_type = getattr(pb, method.input_type.name)
        is_open = method.name in _NEED_NO_TOKEN

        async def handle(data: bytes, rpc: grpc.aio.ServicerContext[bytes, bytes]) -> Any:
            try:
                if is_open:
                    return perform().SerializeToString()
                caller = self._tokens.caller_of(rpc.invocation_metadata() or ())
                return (await perform(caller, parse(request_type, data))).SerializeToString()
            except Exception as exception:
                error = public_error(exception)
            return await rpc.abort(error.code, encode_error(error).message)

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _stream(self, _: object, rpc: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        try:
            caller = self._tokens.caller_of(rpc.invocation_metadata() or ())
            await Stream(rpc, caller.tenant, self._calls).serve(self._stopping)
        except Error as error:
            await rpc.abort(error.code, encode_error(error).message)

    # The server

    def _server_live(self) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def _server_ready(self) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=not self._stopping.done())

    async def _server_metadata(self, caller: Caller, _: object) -> pb.ServerMetadataResponse:
        version = importlib.metadata.version("tensord")
        return pb.ServerMetadataResponse(name="tensord", version=version, extensions=_EXTENSIONS)

    # Models

    async def _model_ready(
        self, caller: Caller, request: pb.ModelReadyRequest
    ) -> pb.ModelReadyResponse:
        try:
            descriptions.find(self._library, caller.tenant, request.name, request.version)
        except Error:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def _model_metadata(
        self, caller: Caller, request: pb.ModelMetadataRequest
    ) -> pb.ModelMetadataResponse:
        model = descriptions.find(self._library, caller.tenant, request.name, request.version)
        return descriptions.metadata(model)

    async def _model_config(
        self, caller: Caller, request: pb.ModelConfigRequest
    ) -> pb.ModelConfigResponse:
        model = descriptions.find(self._library, caller.tenant, request.name, request.version)
        return pb.ModelConfigResponse(config=descriptions.config(model))

    async def _model_infer(
        self, caller: Caller, request: pb.ModelInferRequest
    ) -> pb.ModelInferResponse:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()

        def deliver(answer: Answer) -> None:
            if not future.cancelled():
                future.set_result(answer)

        self._calls.submit(caller.tenant, request, deliver)
        answer = await future
        if answer.error is not None:
            raise answer.error
        answer.fill(response := pb.ModelInferResponse())
        return response

    # The repository

    async def _repository_index(
        self, caller: Caller, request: pb.RepositoryIndexRequest
    ) -> pb.RepositoryIndexResponse:
        _check_repository(request.repository_name)
        entries = [e for e in self._library.entries(caller.tenant) if e.model or not request.ready]
        return pb.RepositoryIndexResponse(models=map(descriptions.index_entry, entries))

    async def _repository_model_load(
        self, caller: Caller, request: pb.RepositoryModelLoadRequest
    ) -> pb.RepositoryModelLoadResponse:
        caller.check_admin("load a model")
        self._check_is_the_operators(caller, request)
        if request.parameters:
            raise InvalidArgumentError(
                f"a load takes only a name, not {min(request.parameters)!r:.60}; "
                "files and configurations come from the operator"
            )
        await asyncio.shield(self._library.load(request.model_name))
        return pb.RepositoryModelLoadResponse()

    async def _repository_model_unload(
        self, caller: Caller, request: pb.RepositoryModelUnloadRequest
    ) -> pb.RepositoryModelUnloadResponse:
        caller.check_admin("unload a model")
        self._check_is_the_operators(caller, request)
        await asyncio.shield(self._library.unload(request.model_name))
        return pb.RepositoryModelUnloadResponse()

    def _check_is_the_operators(
        self,
        caller: Caller,
        request: pb.RepositoryModelLoadRequest | pb.RepositoryModelUnloadRequest,
    ) -> None:
        _check_repository(request.repository_name)
        # This protocol's users expect that a load undoes an unload, but a function has no file.
        if self._library.is_published(caller.tenant, request.model_name):
            raise FailedPreconditionError(
                f"{request.model_name!r} is a published function; "
                "replace or withdraw it with tensord's own client"
            )


def _check_repository(name: str) -> None:
    if name:
        raise NotFoundError(f"there is no repository {name!r:.60}; leave the name empty")
