"""Tensors, variants and attributes."""

import numpy as np

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import KINDS, NAMES
from tensord.ir.types import TensorType
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.values import as_numbers, encode_tensor

# A tensor above this size has its type sent, but not its elements.
MAX_SENT_BYTES = 1 << 16


def can_send(type_):
    return type_.footprint <= MAX_SENT_BYTES


def array(dice, type_):
    """Mostly small numbers, which make good indices, among the extremes of the dtype."""
    dtype, shape = type_
    match KINDS[dtype]:
        case "s":
            items = np.array([dice.randbytes(dice.size(0)) for _ in range(3)], dtype)
        case "b":
            items = np.array([dice.chance(0.5) for _ in range(3)])
        case "i" | "u":
            draw = dice.integer if dice.chance(0.3) else lambda: dice.randint(0, 1)
            items = np.array([draw() for _ in range(3)]).astype(dtype)
        case _:
            draw = dice.real if dice.chance(0.3) else dice.random
            with np.errstate(all="ignore"):
                items = np.array([draw() for _ in range(5)]).astype(dtype)
    return items[np.arange(type_.size) % len(items)].reshape(shape)


def tensor(dice, type_=None, hostility=0.3):
    type_ = type_ or TensorType(dice.dtype(), dice.shape(hostility=hostility / 2))
    message = encode_tensor(type_)
    if can_send(type_) and dice.chance(0.3):
        message.MergeFrom(pb.Tensor(**as_numbers(array(dice, type_))))
    elif can_send(type_):
        message.data = to_bytes(array(dice, type_))
    if dice.chance(hostility):
        _spoil(dice, message)
    return message


def _spoil(dice, message):
    match dice.choice(["dtype", "shape", "rank", "data", "attachment", "numbers", "field"]):
        case "dtype":
            message.dtype = dice.text(*NAMES.values())
        case "shape":
            message.shape.insert(dice.randint(0, len(message.shape)), dice.integer())
        case "rank":
            message.shape.extend([1] * dice.choice([30, 33, 65]))
        case "data":
            message.data = dice.garbled(message.data)
        case "attachment":
            message.data, message.attachment = b"", dice.size() % 2**32
        case "numbers":
            count = len(message.ints) + len(message.floats) or 1
            for field in ("data", "ints", "floats"):
                message.ClearField(field)
            field, number = dice.choice(
                [("ints", dice.integer()), ("uints", 2**64 - 1), ("floats", dice.real())]
            )
            getattr(message, field).extend([number] * count)
        case "field":
            message.MergeFrom(dice.choice([pb.Tensor(bools=[True]), pb.Tensor(strings=[b""])]))


def value(dice, hostility=0.3, depth=0):
    if depth > 2 or not dice.chance(0.25):
        return pb.Value(tensor=tensor(dice, hostility=hostility))
    items = [value(dice, hostility / 2, depth + 1) for _ in dice.few()]
    match dice.choice(["list", "alike", "optional", "dict", "unset", "nothing", "deep"]):
        case "list":
            return pb.Value(list={"items": items, "dtype": dice.text("", "", "float32")})
        case "alike":
            return pb.Value(list={"items": items[:1] * len(items)})
        case "optional":
            return pb.Value(optional={"items": items})
        case "dict":
            entries = [{"name": dice.text(*"abcdefg"), "value": item} for item in items]
            return pb.Value(dict={"entries": entries})
        case "unset":
            return pb.Value(unset={})
        case "deep" if not depth:
            nested = pb.Value(unset={})
            for _ in range(dice.choice([15, 16, 17, 40])):
                nested = pb.Value(optional={"items": [nested]})
            return nested
    return pb.Value()


def setting(dice, depth=0):
    """Anything that an attribute can be, but a body."""
    match dice.choice(["integer", "integer", "real", "flag", "text", "list", "tensor", "none"]):
        case "integer":
            return dice.integer()
        case "real":
            return dice.real()
        case "flag":
            return dice.chance(0.5)
        case "text":
            return dice.text()
        case "list" if depth < 3:
            return tuple(setting(dice, depth + 1) for _ in dice.few())
        case "tensor":
            return array(dice, TensorType(dice.dtype(), dice.shape(dice.randint(0, 2), 0)))
    return None


def look_alike(dice, original):
    """A setting that differs in one place, often by a type alone: 1.0 and True both equal 1."""
    if type(original) is tuple and original and dice.chance(0.8):
        place = dice.randrange(len(original))
        changed = look_alike(dice, original[place])
        return (*original[:place], changed, *original[place + 1 :])
    if type(original) in (int, bool) and dice.chance(0.6):
        kind = dice.choice([float, bool, int, np.array, lambda n: n // 2, lambda n: (n,)])
        return kind(original)
    return setting(dice)
