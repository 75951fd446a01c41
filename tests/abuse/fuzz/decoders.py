"""Targets that run in this process, for volume and for coverage. Each may raise only our errors."""

import numpy as np
from google.protobuf.message import DecodeError

from abuse.fuzz import named_ops, programs, requests, values
from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import int32
from tensord.ir.errors import Error
from tensord.ir.types import TensorType, leaves, parse_name
from tensord.tracing.lowering import lower
from tensord.wire import graphs
from tensord.wire.values import decode_type, decode_value, encode_value
from tensord_server.engine.runnable import Runnable
from tensord_server.rpc.inference import tensors


def sometimes_garbled(dice, message):
    """Unless protobuf, which is not ours to test, would refuse the result."""
    try:
        if dice.chance(0.15):
            return message.FromString(dice.garbled(message.SerializeToString()))
    except DecodeError:
        pass
    return message


def decode_values(dice):
    attachments = [np.frombuffer(dice.randbytes(dice.size(0) * 4), np.uint8)]
    type_, arrays = decode_value(sometimes_garbled(dice, values.value(dice)), attachments)
    assert [(x.dtype, x.shape) for x in arrays] == list(leaves(type_))
    again = decode_value(encode_value(type_, ({"data": to_bytes(x)} for x in arrays)))
    assert (again[0], *map(to_bytes, again[1])) == (type_, *map(to_bytes, arrays))


def decode_inference(dice):
    entry, raw = requests.inference_input(dice, dice.choice(requests.MODELS))
    entry = sometimes_garbled(dice, entry)
    type_ = tensors.decode_type(entry.datatype, tuple(entry.shape))
    if raw is None:
        array = tensors.decode_contents(type_, entry.contents)
    else:
        array = tensors.decode_raw(type_, raw)
        assert tensors.encode_raw(array) == raw
    assert (array.dtype, array.shape) == type_


def decode_programs(dice):
    message = sometimes_garbled(dice, graphs.encode_program(programs.program(dice, 0.6)))
    _plan(graphs.decode_program(message))


def lower_graphs(dice):
    graph, operands = named_ops.graph(dice)
    nodes = graphs.decode_nodes(sometimes_garbled(dice, graph).nodes)
    inputs = [parse_name(x.variable) if x.variable else decode_type(x.value) for x in operands]
    variables = {"a": TensorType(int32, ())}
    program, _ = lower(nodes, graph.outputs, inputs, variables, lambda _: np.array(7))
    program.check()
    _plan(program)


def _plan(program):
    """All that the server does with a program before it admits a step."""
    runnable = Runnable(program, "")
    if runnable.plan.output_types:
        assert runnable.plan.peak_bytes >= 0
        assert str(runnable.signature)


def outcome_of(target, dice):
    try:
        with np.errstate(all="ignore"):  # As in the server's threads.
            target(dice)
    except Error as error:
        if type(error) is Error:
            raise
        return error.code.name
    return "OK"


# Each with its number of inputs in a full run.
TARGETS = {
    decode_values: 400_000,
    decode_inference: 300_000,
    decode_programs: 50_000,
    lower_graphs: 50_000,
}
