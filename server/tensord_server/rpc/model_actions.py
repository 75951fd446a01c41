"""The commands that concern models."""

import asyncio
import functools
from typing import Any

from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import TensorType, parse_name
from tensord.tracing.backend import SMALL_BYTES
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values
from tensord.wire.ports import encode_port
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer
from tensord_server.rpc.context import Context
from tensord_server.serving.library import Entry, Library
from tensord_server.serving.model import ModelCall
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value


class ModelActions:
    def __init__(self, engine: Engine, library: Library) -> None:
        self._engine, self._library = engine, library

    def renewal(self, tenant: str, action: str, request: Any) -> asyncio.Future[None] | None:
        """What a command that concerns models must wait for before it arrives, if anything."""
        if action in ("list_models", "unload_model", "publish"):
            return self._library.renewal(tenant)
        return (
            self._library.renewal(tenant, request.model) if _calls_model(action, request) else None
        )

    def bind_model(
        self, action: str, context: Context, session: Session | None, request: Any
    ) -> None:
        """Call it as a command arrives."""
        if _calls_model(action, request):
            model = self._library.find(context.tenant, request.model)
            context.model = model.bind(session, context.demand, resets=action == "reset_model")

    # The server

    async def list_models(
        self, context: Context, request: pb.ListModelsRequest
    ) -> pb.ListModelsResponse:
        library, tenant = self._library, context.tenant
        entries = [library.entry(tenant, request.name)] if request.name else library.entries(tenant)
        return pb.ListModelsResponse(models=map(_describe, entries))

    async def load_model(
        self, context: Context, request: pb.LoadModelRequest
    ) -> pb.LoadModelResponse:
        context.caller.check_admin("load a model")
        await self._library.load(request.name)
        return pb.LoadModelResponse()

    async def unload_model(
        self, context: Context, request: pb.UnloadModelRequest
    ) -> pb.UnloadModelResponse:
        if self._library.is_published(context.tenant, request.name):
            await self._library.withdraw(context.tenant, request.name)
        else:
            context.caller.check_admin("unload a model")
            await self._library.unload(request.name)
        return pb.UnloadModelResponse()

    async def publish(self, context: Context, request: pb.PublishRequest) -> pb.PublishResponse:
        await self._library.publish(context.tenant, request)
        return pb.PublishResponse()

    async def run_alone(self, context: Context, request: pb.RunRequest) -> pb.RunResponse:
        if not request.model:
            raise InvalidArgumentError("the call names no session; get one from CreateSession")
        self.bind_model("run", context, None, request)
        return await self.run_model(context, None, request)

    async def call_model_alone(self, context: Context, request: pb.ModelCall) -> pb.ModelResults:
        self.bind_model("call_model", context, None, request)
        return await self.call_model(context, None, request)

    # Sessions

    async def reset_model(
        self, context: Context, session: Session, _: object
    ) -> pb.ResetModelResponse:
        await _bound(context).reset()
        return pb.ResetModelResponse()

    async def run_model(
        self, context: Context, session: Session | None, request: pb.RunRequest
    ) -> pb.RunResponse:
        if request.HasField("graph") or request.inputs:
            raise InvalidArgumentError(
                "a model takes `named_inputs`, and neither `graph` nor `inputs`"
            )
        inputs = {}
        for name, operand in request.named_inputs.items():
            if session is not None and operand.HasField("variable"):
                value = session.read(parse_name(operand.variable)).share()
            else:
                value = context.decode(operand.value)
            if not isinstance(value.type, TensorType):
                raise InvalidArgumentError(f"input {name!r:.60} must be a tensor, not {value.type}")
            inputs[name] = value.tensors[0]
        vet = functools.partial(context.check_reply_size, as_numbers=request.as_numbers)
        outputs = await _bound(context).run(inputs, context.mode, vet)
        return pb.RunResponse(
            named_outputs={
                name: context.encode(Value(tensor.type, (tensor,)), request.as_numbers)
                for name, tensor in outputs.items()
            }
        )

    async def call_model(
        self, context: Context, session: Session | None, request: pb.ModelCall
    ) -> pb.ModelResults:
        visitor, memory = context.visitor, context.demand.memory
        inputs = {}
        for entry in request.inputs:
            if visitor is not None and entry.handle:
                inputs[entry.name] = visitor.handle(entry.handle)
            else:
                array = values.decode_tensor(entry.tensor, context.received)
                memory.check(array.nbytes, "the call")
                inputs[entry.name] = Buffer.of(TensorType(array.dtype, array.shape), array, memory)
        layout = session and session.layout
        outputs = await _bound(context).run(inputs, context.mode)

        results = pb.ModelResults(types_changed=layout != (session and session.layout))
        for position, (name, tensor) in enumerate(outputs.items()):
            entry = results.outputs.add(name=name)
            if tensor.storage.nbytes > SMALL_BYTES and visitor is not None and request.first_handle:
                entry.handle = (request.first_handle + position) % 2**64
                visitor.handles[entry.handle] = tensor
            values.fill_tensor(
                entry.tensor, tensor.type, {} if entry.handle else context.elements(tensor)
            )
        return results


def _calls_model(action: str, request: Any) -> bool:
    return action in ("call_model", "reset_model") or bool(action == "run" and request.model)


def _bound(context: Context) -> ModelCall:
    call, context.model = context.model, None
    assert call is not None
    return call


def _describe(entry: Entry) -> pb.Model:
    message = pb.Model(name=entry.name, status=entry.status, error=entry.error)
    if (model := entry.model) is not None:
        message.platform, message.batches = model.platform, model.batches
        message.hidden_state = model.hidden_state
        message.inputs.extend(map(encode_port, model.inputs.values()))
        message.outputs.extend(map(encode_port, model.outputs.values()))
        message.state.extend(map(encode_port, model.state.values()))
    return message
