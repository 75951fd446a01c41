"""Adding 1 to the variable n, by the Python client and by a unary call."""

import tensord as td
from tensord.v1 import runtime_pb2 as pb


@td.function
def count(s):
    s["n"] += 1
    return s["n"]


def adding_one(session):
    one = pb.Operand(value=pb.Value(tensor=pb.Tensor(dtype="int64", ints=[1])))
    operands = [pb.Operand(variable="n"), one]
    return pb.RunOpRequest(session=session, op="add", operands=operands, assign_to="n")
