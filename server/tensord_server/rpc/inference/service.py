"""The protocol's service, under the name that its clients call."""

import asyncio
import importlib.metadata
import re
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from tensord.ir.errors import Error, FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensord_server.engine.engine import Engine
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.census import parsed_bytes
from tensord_server.rpc.gate import Ending, Gate, Handler, Rpc, add_service
from tensord_server.rpc.inference import descriptions
from tensord_server.rpc.inference.calls import Answer, Calls
from tensord_server.rpc.inference.stream import Stream
from tensord_server.rpc.inference.v1 import inference_pb2 as pb
from tensord_server.rpc.span import Span
from tensord_server.rpc.unary import outcome_of, parse
from tensord_server.serving.library import Library
from tensord_server.sessions.registry import Registry

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
PUBLIC_PACKAGE = "inference"
PUBLIC_NAME = f"{PUBLIC_PACKAGE}.{SERVICE.name}"

_EXTENSIONS = ("model_configuration", "model_repository", "sequence", "sequence(string_id)")
_NEED_NO_TOKEN = ("ServerLive", "ServerReady")


class Inference:
    """Each unary call goes to the method of its name."""

    def __init__(self, registry: Registry, library: Library, engine: Engine, gate: Gate) -> None:
        self._library, self._engine, self._gate = library, engine, gate
        self._calls = Calls(registry, library)

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = {m.name: self._handler(m) for m in SERVICE.methods if not m.client_streaming}
        handlers["ModelStreamInfer"] = self._gate.stream("inference", self._stream)
        add_service(server, PUBLIC_NAME, handlers)

    def _handler(self, method: MethodDescriptor) -> Handler:
        name = re.sub("(?=[A-Z])", "_", method.name).lower()
        perform, request_type = getattr(self, name), getattr(pb, method.input_type.name)

        async def answer_anyone(data: bytes, rpc: Rpc) -> Any:
            return perform().SerializeToString()

        async def answer(rpc: Rpc, span: Span, data: bytes) -> Any:
            if (renewal := self._library.renewal(span.caller.tenant)) is not None:
                await asyncio.shield(renewal)
            parsed_bytes(request_type.DESCRIPTOR, data)
            return (await perform(span, parse(request_type, data))).SerializeToString()

        if method.name in _NEED_NO_TOKEN:
            return grpc.unary_unary_rpc_method_handler(answer_anyone)
        return self._gate.unary(
            "inference", name.lstrip("_"), perform if name == "_model_infer" else answer
        )

    async def _stream(self, rpc: Rpc, caller: Caller, ending: Ending) -> None:
        await Stream(rpc, caller, self._engine.demand(caller.tenant), self._calls).serve(ending)

    # The server

    def _server_live(self) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def _server_ready(self) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=not self._gate.is_draining)

    async def _server_metadata(self, span: Span, _: object) -> pb.ServerMetadataResponse:
        version = importlib.metadata.version("tensord")
        return pb.ServerMetadataResponse(name="tensord", version=version, extensions=_EXTENSIONS)

    # Models

    async def _model_ready(
        self, span: Span, request: pb.ModelReadyRequest
    ) -> pb.ModelReadyResponse:
        try:
            descriptions.find(self._library, span.caller.tenant, request.name, request.version)
        except Error:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def _model_metadata(
        self, span: Span, request: pb.ModelMetadataRequest
    ) -> pb.ModelMetadataResponse:
        model = descriptions.find(self._library, span.caller.tenant, request.name, request.version)
        return descriptions.metadata(model)

    async def _model_config(
        self, span: Span, request: pb.ModelConfigRequest
    ) -> pb.ModelConfigResponse:
        model = descriptions.find(self._library, span.caller.tenant, request.name, request.version)
        return pb.ModelConfigResponse(config=descriptions.config(model))

    async def _model_infer(self, rpc: Rpc, span: Span, data: bytes) -> bytes:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        demand = self._engine.demand(span.caller.tenant, rpc.time_remaining())
        self._calls.submit(span, demand, data, future.set_result)
        answer = await outcome_of(future, demand)
        if answer.error is not None:
            raise answer.error
        answer.fill(response := pb.ModelInferResponse())
        return response.SerializeToString()

    # The repository

    async def _repository_index(
        self, span: Span, request: pb.RepositoryIndexRequest
    ) -> pb.RepositoryIndexResponse:
        _check_repository(request.repository_name)
        entries = [
            e for e in self._library.entries(span.caller.tenant) if e.model or not request.ready
        ]
        return pb.RepositoryIndexResponse(models=map(descriptions.index_entry, entries))

    async def _repository_model_load(
        self, span: Span, request: pb.RepositoryModelLoadRequest
    ) -> pb.RepositoryModelLoadResponse:
        span.caller.check_admin("load a model")
        self._check_is_the_operators(span, request)
        if request.parameters:
            raise InvalidArgumentError(
                f"a load takes only a name, not {min(request.parameters)!r:.60}; "
                "files and configurations come from the operator"
            )
        await asyncio.shield(self._library.load(request.model_name))
        return pb.RepositoryModelLoadResponse()

    async def _repository_model_unload(
        self, span: Span, request: pb.RepositoryModelUnloadRequest
    ) -> pb.RepositoryModelUnloadResponse:
        span.caller.check_admin("unload a model")
        self._check_is_the_operators(span, request)
        await asyncio.shield(self._library.unload(request.model_name))
        return pb.RepositoryModelUnloadResponse()

    def _check_is_the_operators(
        self,
        span: Span,
        request: pb.RepositoryModelLoadRequest | pb.RepositoryModelUnloadRequest,
    ) -> None:
        _check_repository(request.repository_name)
        # This protocol's users expect that a load undoes an unload, but a function has no file.
        if self._library.is_published(span.caller.tenant, request.model_name):
            raise FailedPreconditionError(
                f"{request.model_name!r} is a published function; "
                "replace or withdraw it with tensord's own client"
            )


def _check_repository(name: str) -> None:
    if name:
        raise NotFoundError(f"there is no repository {name!r:.60}; leave the name empty")
