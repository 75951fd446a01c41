"""From a request to a call of a model, and from its outputs to a reply."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tensord.ir.dtypes import NAMES
from tensord.ir.errors import Error, InvalidArgumentError, ResourceExhaustedError
from tensord.ir.ports import Port
from tensord.ir.types import TensorType
from tensord.wire.framing import MAX_MESSAGE_BYTES
from tensord_server.engine.budget import Charge, Memory
from tensord_server.engine.demand import Demand
from tensord_server.engine.memory import Buffer
from tensord_server.rpc.census import parsed_bytes
from tensord_server.rpc.inference import descriptions, parameters, tensors
from tensord_server.rpc.inference.sequences import Sequences
from tensord_server.rpc.inference.v1 import inference_pb2 as pb
from tensord_server.rpc.span import Span
from tensord_server.rpc.unary import parse
from tensord_server.serving.library import Library
from tensord_server.serving.model import Model, Tensors
from tensord_server.sessions.registry import Registry
from tensord_server.sessions.serial import SerialQueue
from tensord_server.sizes import format_bytes

_UNREAD = pb.ModelInferRequest()


class Answer(NamedTuple):
    """Not yet encoded, so that its outputs count against the memory budget while it waits."""

    request: pb.ModelInferRequest
    outputs: Tensors
    error: Error | None = None

    def fill(self, response: pb.ModelInferResponse) -> None:
        response.model_name, response.id = self.request.model_name, self.request.id
        response.model_version = descriptions.VERSION
        for name, tensor in self.outputs.items():
            dtype, shape = tensor.type
            response.outputs.add(name=name, datatype=tensors.DATATYPES[dtype], shape=shape)
            response.raw_output_contents.append(tensors.encode_raw(tensor.host()))


class Calls:
    def __init__(self, registry: Registry, library: Library) -> None:
        self._library = library
        self._sequences = Sequences(registry)

    def submit(
        self, span: Span, demand: Demand, data: bytes, deliver: Callable[[Answer], None]
    ) -> None:
        """Calls `deliver` exactly once, maybe before returning, and in order within a sequence."""

        async def job() -> None:
            request = _UNREAD
            try:
                size = parsed_bytes(pb.ModelInferRequest.DESCRIPTOR, data, demand.memory)
                request = parse(pb.ModelInferRequest, data)
                answer = Answer(request, await self._run(demand, request, size))
            except Exception as error:
                # The traceback would keep the inputs in a cycle, and so on the memory budget.
                answer = Answer(request, {}, span.fail(error).with_traceback(None))
            deliver(answer)

        # Unlike a task it starts at once, and it goes on if the RPC is cancelled.
        SerialQueue().submit(job())

    async def _run(self, demand: Demand, request: pb.ModelInferRequest, size: int) -> Tensors:
        step, name, tenant = parameters.step_of(request), request.model_name, demand.tenant
        if (renewal := self._library.renewal(tenant, name)) is not None:
            await renewal
        with contextlib.ExitStack() as admission:
            # Found now, so that an unload cannot fail a step that waits for its turn. A refusal
            # waits for that turn too, since a start that fails must still end the old sequence.
            found: Model | Error
            waiting: list[Charge | None] = []
            try:
                admission.enter_context(demand)
                found = descriptions.find(self._library, tenant, name, request.model_version)
                waiting.append(demand.hold(size))
            except Error as error:
                found = error

            def prepare() -> tuple[Model, Tensors]:
                waiting.clear()
                return _prepare(found, request, demand.memory, in_sequence=step is not None)

            if step is None:
                model, inputs = prepare()
                outputs = await model.bind(None, demand).run(inputs, vet=_check_reply_size)
            else:
                outputs = await self._sequences.run(demand, name, step, prepare, _check_reply_size)
        types = {output: tensor.type for output, tensor in outputs.items()}
        return {output: outputs[output] for output in _wanted(request, types)}


def _prepare(
    model: Model | Error, request: pb.ModelInferRequest, memory: Memory, *, in_sequence: bool
) -> tuple[Model, Tensors]:
    if isinstance(model, Error):
        raise model
    parameters.check_parameters(request)
    # A step must not fail after it has written. Other calls may ask for state outputs too.
    if in_sequence:
        _wanted(request, model.outputs)
    try:
        return model, _inputs(request, memory)
    except InvalidArgumentError as error:
        expected = ", ".join(map(str, model.inputs.values())) or "no input"
        raise InvalidArgumentError(f"{error}; model {model.name!r} expects {expected}") from None


def _inputs(request: pb.ModelInferRequest, memory: Memory) -> Tensors:
    entries, raw = request.inputs, request.raw_input_contents
    # First, since an input in shared memory has no raw contents.
    for entry in entries:
        if entry.parameters:
            refusal = parameters.refusal_of(entry.parameters)
            raise InvalidArgumentError(f"input {entry.name!r:.60}: {refusal}")
    if raw and len(raw) != len(entries):
        raise InvalidArgumentError(
            f"there are {len(raw)} raw_input_contents for {len(entries)} inputs"
        )
    inputs: Tensors = {}
    for position, entry in enumerate(entries):
        try:
            inputs[entry.name] = _input(entry, raw[position] if raw else None, memory)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {entry.name!r:.60}: {error}") from None
        if len(inputs) <= position:
            raise InvalidArgumentError(f"input {entry.name!r:.60} is given twice")
    return inputs


def _input(entry: pb.ModelInferRequest.Input, data: bytes | None, memory: Memory) -> Buffer:
    type_ = tensors.decode_type(entry.datatype, tuple(entry.shape))
    if data is None:
        array = tensors.decode_contents(type_, entry.contents)
    elif entry.HasField("contents") and entry.contents.ListFields():
        raise InvalidArgumentError("it has both contents and raw_input_contents")
    else:
        array = tensors.decode_raw(type_, data)
    memory.check(array.nbytes, "the call")
    return Buffer.of(type_, array, memory)


def _wanted(request: pb.ModelInferRequest, outputs: Mapping[str, Port | TensorType]) -> list[str]:
    """The names of the outputs to send."""
    names = []
    for entry in request.outputs:
        if entry.name not in outputs:
            raise InvalidArgumentError(
                f"model {request.model_name!r} has no output {entry.name!r:.60}; "
                f"it gives {', '.join(map(repr, outputs))}"
            )
        if entry.parameters:
            refusal = parameters.refusal_of(entry.parameters)
            raise InvalidArgumentError(f"output {entry.name!r}: {refusal}")
        names.append(entry.name)
    names = names or list(outputs)
    for name in names:
        if (dtype := outputs[name].dtype) not in tensors.DATATYPES:
            raise InvalidArgumentError(
                f"output {name!r} is {NAMES[dtype]}, which this protocol lacks; "
                "ask for the other outputs, or call it through tensord's own"
            )
    return names


def _check_reply_size(types: Iterable[TensorType]) -> None:
    if (size := sum([type_.nbytes for type_ in types])) > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(
            f"the outputs take {format_bytes(size)}, above a message's limit of "
            f"{format_bytes(MAX_MESSAGE_BYTES)}; tensord's own client has none"
        )
