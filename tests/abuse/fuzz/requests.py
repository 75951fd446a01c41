"""Requests of any kind. They follow the schema, so a new field is fuzzed as soon as it is added."""

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from abuse.fuzz import named_ops, programs, values
from tensord.ir.types import TensorType
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import encode_attribute, encode_program
from tensord_server.rpc.inference import tensors
from tensord_server.rpc.inference.v1 import inference_pb2

MODELS = "double", "sum", "echo"
DURABLE = "kept"
_NAMES = [*named_ops.VARIABLES * 3, DURABLE, *MODELS, "x"]
_WORDS = {
    "model": [*MODELS, "a"],
    "model_name": [*MODELS, "a"],
    "compile": ["", "never"],
    "op": ["add", "sum", "negative", "list"],
    "version": ["", "1"],
    "repository_name": [""],
    "key": ["x", "axis"],
}
_ROWS = TensorType(np.dtype(np.float32), (1, 3))


def rows(dice):
    """A value that the models take."""
    return pb.Value(tensor=values.tensor(dice, _ROWS, hostility=0))


def fill(dice, message, sessions):
    """Sets most of a message's fields, to values that mostly mean something to the server."""
    match message:
        case pb.Tensor():
            return message.CopyFrom(values.tensor(dice, dice.chance(0.5) and _ROWS))
        case pb.Value():
            return message.CopyFrom(rows(dice) if dice.chance(0.3) else values.value(dice))
        case pb.Attribute():
            return encode_attribute(values.setting(dice), message)
        case pb.Program():
            return message.CopyFrom(encode_program(programs.program(dice)))
        case pb.Graph():
            return message.CopyFrom(named_ops.graph(dice)[0])
        case inference_pb2.ModelInferRequest():
            return message.CopyFrom(inference(dice))
    message.SetInParent()
    fields = list(message.DESCRIPTOR.fields)
    for field in dice.sample(fields, len(fields)):  # Of a oneof's fields, the last one stays.
        if not dice.chance(0.05 if field.name in ("session", "name", "value") else 0.4):
            _fill_field(dice, message, field, sessions)
    return None


def _fill_field(dice, message, field, sessions):
    content = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        for _ in dice.few(1):
            key = _scalar(dice, field.message_type.fields_by_name["key"], sessions)
            fill(dice, content[key], sessions)
    elif field.message_type:
        for part in [content.add() for _ in dice.few(2)] if field.is_repeated else [content]:
            fill(dice, part, sessions)
    elif field.is_repeated:
        content.extend(_scalar(dice, field, sessions) for _ in dice.few(2))
    else:
        setattr(message, field.name, _scalar(dice, field, sessions))


def _scalar(dice, field, sessions):
    if field.type == Field.TYPE_BYTES:
        return dice.randbytes(dice.choice([0, 1, 4, 8, 12]))
    match field.cpp_type:
        case Field.CPPTYPE_STRING if field.name in ("session", "parent"):
            return dice.text(*sessions)
        case Field.CPPTYPE_STRING:
            return dice.text(*_WORDS.get(field.name, _NAMES))
        case Field.CPPTYPE_BOOL:
            return dice.chance(0.5)
        case Field.CPPTYPE_DOUBLE:
            return dice.real()
        case Field.CPPTYPE_UINT64:
            return dice.integer() % 2**64 if dice.chance(0.2) else dice.randint(0, 2)
        case _:
            return dice.integer() % 2**31 if dice.chance(0.2) else dice.randint(0, 2)


def inference(dice):
    """A call of one of the `MODELS`."""
    model = dice.text(*MODELS)
    request = inference_pb2.ModelInferRequest(model_name=model, id=dice.text(""))
    if dice.chance(0.05):
        request.model_version = dice.text("1", "2")
    for _ in range(dice.randint(0, 2) if dice.chance(0.05) else 1):
        entry, raw = inference_input(dice, model)
        request.inputs.append(entry)
        if raw is not None:
            request.raw_input_contents.append(raw)
    if dice.chance(0.8 if model == "sum" else 0.1):
        id_ = dice.choice([{"int64_param": dice.integer()}, {"string_param": dice.text("s")}])
        request.parameters["sequence_id"].CopyFrom(inference_pb2.Parameter(**id_))
        request.parameters["sequence_start"].bool_param = dice.chance(0.5)
        request.parameters["sequence_end"].bool_param = dice.chance(0.2)
    if dice.chance(0.2):
        request.outputs.add(name=dice.text("y", "y", "next_total"))
    if dice.chance(0.05):
        holder = dice.choice([request, *request.inputs, *request.outputs])
        fill(dice, holder.parameters[dice.text("sequence_id", "sequence_end", "timeout")], ())
    return request


def inference_input(dice, model="echo"):
    """An input, and its raw contents if it has those."""
    dtype = np.dtype(object) if model == "echo" else _ROWS.dtype
    dtype = dice.dtype("biufs") if dice.chance(0.2) else dtype
    shape = dice.shape() if model == "echo" or dice.chance(0.1) else (dice.size(), 3)
    type_ = TensorType(dtype, shape)
    entry = inference_pb2.ModelInferRequest.Input(
        name=dice.text("x") if dice.chance(0.3) else "x",
        datatype=dice.text("FP32", "INT8") if dice.chance(0.05) else tensors.DATATYPES[dtype],
        shape=[*shape, dice.integer()] if dice.chance(0.05) else shape,
    )
    if not values.can_send(type_):
        return entry, b""
    if not dice.chance(0.3):
        raw = tensors.encode_raw(values.array(dice, type_))
        return entry, dice.garbled(raw) if dice.chance(0.2) else raw
    field = dice.choice(inference_pb2.Contents.DESCRIPTOR.fields)
    if not dice.chance(0.5):
        field = field.containing_type.fields_by_name[
            f"{'bytes' if dtype.hasobject else 'fp32'}_contents"
        ]
    getattr(entry.contents, field.name).extend([_scalar(dice, field, ())] * type_.size)
    return entry, None
