"""A client made of the generated stubs alone, as one in another language would be."""

import collections
import contextlib
import itertools
import queue
import secrets

import grpc
import numpy as np
import pytest

from servers import PATIENCE_SECONDS
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

INVALID = grpc.StatusCode.INVALID_ARGUMENT
NOT_FOUND = grpc.StatusCode.NOT_FOUND
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
PRECONDITION = grpc.StatusCode.FAILED_PRECONDITION


def tensor(dtype, shape=(), **elements):
    return pb.Value(tensor=pb.Tensor(dtype=dtype, shape=shape, **elements))


def packed(array):
    return tensor(array.dtype.name, array.shape, data=array.tobytes())


def unpacked(value):
    return np.frombuffer(value.tensor.data, value.tensor.dtype).reshape(value.tensor.shape)


def floats(*numbers):
    return packed(np.array(numbers, np.float32))


def attribute(setting):
    if isinstance(setting, pb.Value):
        return pb.Attribute(tensor=setting.tensor)
    if isinstance(setting, tuple):
        return pb.Attribute(list={"items": map(attribute, setting)})
    field = {bool: "flag", int: "integer", float: "real", str: "text"}[type(setting)]
    return pb.Attribute(**{field: setting})


def node(op, *inputs, **settings):
    return pb.Node(op=op, inputs=inputs, attributes={k: attribute(v) for k, v in settings.items()})


def operand(source):
    """A variable by its name, or a value."""
    return pb.Operand(variable=source) if isinstance(source, str) else pb.Operand(value=source)


@contextlib.contextmanager
def refused(code, cause):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    assert cause in caught.value.details(), caught.value.details()


def assert_failed(reply, code, cause):
    assert reply.error.code == code.value[0], reply
    assert cause in reply.error.message, reply


class Runtime(contextlib.AbstractContextManager):
    def __init__(self, address, token=None):
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._stub = RuntimeStub(self.channel)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def call(self, method, **fields):
        request = getattr(pb, f"{method}Request")(**fields)
        rpc = getattr(self._stub, method)
        return rpc(request, metadata=self._metadata, timeout=PATIENCE_SECONDS)

    def session(self, **fields):
        return Session(self, self.call("CreateSession", **fields).session)

    def session_ids(self):
        return [session.id for session in self.call("ListSessions").sessions]

    def stream(self, client=None):
        identity = ("tensord-client", client or secrets.token_hex(8))
        return Stream(self._stub, [*self._metadata, identity])

    def __exit__(self, *_):
        self.channel.close()


class Session(contextlib.AbstractContextManager):
    def __init__(self, runtime, id_):
        self._runtime, self.id = runtime, id_

    def call(self, method, **fields):
        return self._runtime.call(method, session=self.id, **fields)

    def assign(self, name, value):
        self.call("AssignVariable", name=name, value=value)

    def read(self, name, **fields):
        return self.call("ReadVariable", name=name, **fields).value

    def run_op(self, op, *operands, **fields):
        return self.call("RunOp", op=op, operands=map(operand, operands), **fields).value

    def run(self, nodes, outputs=(), inputs=(), **fields):
        graph = pb.Graph(nodes=nodes, outputs=outputs)
        return list(self.call("Run", graph=graph, inputs=map(operand, inputs), **fields).outputs)

    def contents(self):
        return {v.name: self.read(v.name) for v in self.call("ListVariables").variables}

    def __exit__(self, *_):
        self.call("DeleteSession")


class Stream(contextlib.AbstractContextManager):
    def __init__(self, stub, metadata):
        self._outbox, self._replies = queue.SimpleQueue(), collections.deque()
        self._sequences = itertools.count(1)
        requests = iter(self._outbox.get, None)
        self.responses = stub.Execute(requests, metadata=metadata, timeout=PATIENCE_SECONDS)
        assert next(self.responses) == pb.ExecuteResponse()

    def command(self, session, **fields):
        return pb.Command(sequence=next(self._sequences), session=session.id, **fields)

    def send(self, *commands, **fields):
        self._outbox.put(pb.ExecuteRequest(commands=commands, **fields))

    def upload(self, data, chunk_bytes=1 << 20):
        for start in range(0, len(data), chunk_bytes):
            self.send(chunk=data[start : start + chunk_bytes])

    def receive(self):
        if not self._replies:
            self._replies.extend(next(self.responses).replies)
        return self._replies.popleft()

    def download(self, size):
        data = bytearray()
        while len(data) < size:
            data += next(self.responses).chunk
        return bytes(data)

    def ask(self, session, **fields):
        self.send(self.command(session, **fields))
        return self.receive()

    def call(self, session, program, *arguments, **fields):
        """Defines a program and calls it with these arguments: bytes, or references."""
        call = pb.Call(program=1)
        for position, argument in enumerate(arguments):
            if isinstance(argument, bytes):
                call.arguments.append(argument)
            else:
                call.references.add(parameter=position, **argument)
        self.send(self.command(session, call=call, **fields), define={1: program})
        return self.receive()

    def finish(self):
        """Ends this side, and returns the responses that were still to come."""
        self._outbox.put(None)
        return list(self.responses)

    def __exit__(self, *_):
        self.responses.cancel()
        self._outbox.put(None)
