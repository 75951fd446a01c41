"""A session's commands as protobuf."""

import collections
import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import FailedPreconditionError, NotFoundError, StaleError
from tensord.ir.graph import Node
from tensord.ir.types import Name, Type, spell
from tensord.remote.connection import Connection
from tensord.remote.request import Request, Traffic, definition_of
from tensord.tracing.backend import SMALL_BYTES, Backend, Call, Handle, HostValue, Pin
from tensord.tracing.future import Future
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import routes, values
from tensord.wire.errors import decode_error
from tensord.wire.graphs import encode_graph

# Both must be unique within a client, and so within a process is enough.
_handle_ids = itertools.count(1 << 16, 1 << 16)
_chains = itertools.count(1)
_RELEASE_SECONDS = 0.002


class RemoteBackend:
    """With an empty `session`, it serves for the commands that concern none."""

    # On the class, since finalizers can run after the module's globals have been cleared.
    _SMALL_BYTES = SMALL_BYTES

    def __init__(self, connection: Connection, session: str = "", compile: str = "") -> None:
        self.connection, self.session = connection, session
        # Parsing this is quicker than building it for each command.
        blank = pb.Command(session=session, compile=compile)
        self._blank = pb.ExecuteRequest(commands=[blank]).SerializeToString()
        self.types: dict[Name, Type] | None = None
        self.traffic = Traffic()
        self.is_closed = False
        self._released: collections.deque[int] = collections.deque()
        self._will_release = False
        self._chain = next(_chains)

    def ask(self, *, counts: bool = True, **action: Any) -> pb.Reply:
        """Sends one action of a Command, and returns its reply."""
        message, _ = self.command((), **action)
        return self.exchange(Request(self.traffic if counts else Traffic()), message)

    def call(self, call: Call) -> list[HostArray]:
        request = Request(self.traffic, definition_of(call.program))
        message, _, attachments = self._encode(call, request)
        return _results(call, self.exchange(request, message, attachments), request)

    def submit(self, call: Call, finish: Callable[[list[HostArray]], Any]) -> Future[Any]:
        request = Request(self.traffic, definition_of(call.program))
        message, _, attachments = self._encode(call, request)
        return self.send_later(
            request, message, attachments, lambda reply, sent: finish(_results(call, reply, sent))
        )

    def send_later(
        self,
        request: Request,
        message: pb.ExecuteRequest,
        attachments: Sequence[HostArray],
        finish: Callable[[pb.Reply, Request], Any],
    ) -> Future[Any]:
        future: Future[Any] = Future()
        chain = message.commands[0].chain = self._chain

        def on_done(request: Request) -> None:
            if future.done():
                return
            try:
                future.set_result(finish(self._reply(request), request))
            except Exception as error:
                # The types were updated as if it had applied.
                self.types = None
                if isinstance(error, StaleError) and self._chain == chain:
                    self._chain = next(_chains)
                # A traceback would tie the future into a cycle, and delay its log.
                future.set_exception(error.with_traceback(None))

        request.on_done = on_done
        self.connection.wait_for_room()
        self.connection.send(request, message, [array.copy() for array in attachments])
        return future

    def run_graph(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        inputs: Sequence[HostValue],
        pins: Sequence[Pin],
    ) -> list[HostValue]:
        attachments = self.connection.new_attachments()
        operands = [
            pb.Operand(value=values.encode_value(type_, map(attachments.add, arrays)))
            for type_, arrays in inputs
        ]
        run = pb.RunRequest(graph=encode_graph(nodes, outputs), inputs=operands)
        message, _ = self.command(pins, run=run, attachments=attachments.sizes)
        request = Request(self.traffic)
        reply = self.exchange(request, message, attachments.arrays)
        return [values.decode_value(value, request.attachments) for value in reply.run.outputs]

    def list_variables(self, names: Sequence[Name] = ()) -> dict[Name, Type]:
        reply = self.ask(list_variables=pb.ListVariablesRequest(names=map(spell, names)))
        return values.decode_types(reply.list_variables.variables)

    def read_variable(self, name: Name) -> HostValue:
        message, _ = self.command((), read_variable=pb.ReadVariableRequest(name=spell(name)))
        request = Request(self.traffic)
        reply = self.exchange(request, message)
        return values.decode_value(reply.read_variable.value, request.attachments)

    def close(self) -> None:
        """Waits for the commands sent so far, then frees the session unless it is durable."""
        self.connection.attended -= collections.Counter([self.session])
        try:
            # If the session or the client is gone already, there is nothing left to free.
            with contextlib.suppress(NotFoundError, FailedPreconditionError):
                self.ask(close_session=pb.CloseSessionRequest())
        finally:
            self.is_closed = True
            self.connection.let_go()

    def can_share(self, source: Backend, *, is_variable: bool) -> bool:
        assert isinstance(source, RemoteBackend)
        ours, theirs = self.connection, source.connection
        if theirs is ours:
            return True
        # Handles are a connection's own, but any can name a variable that its server can reach.
        is_in_reach = theirs.key == ours.key or routes.is_for_names(theirs.key)
        if is_variable and is_in_reach and theirs.identity == ours.identity:
            theirs.drain(source.session)
            return True
        return False

    def new_handle_id(self) -> int:
        return next(_handle_ids)

    def release(self, handle_id: int, nbytes: int) -> None:
        self._released.append(handle_id)
        # A large one may share a variable's memory, and so make other clients' writes copy it.
        if nbytes > self._SMALL_BYTES and not self._will_release:
            self._will_release = True
            self.connection.defer(self._send_releases)

    def _send_releases(self) -> None:
        # In a loop the next command is about to take them along, which is far cheaper.
        time.sleep(_RELEASE_SECONDS)
        self._will_release = False
        if self._released and not self.is_closed:
            message, _ = self.command(())
            self.connection.send(Request(Traffic(), on_done=lambda _: None), message)

    def command(self, pins: Sequence[Pin], **fields: Any) -> tuple[pb.ExecuteRequest, pb.Command]:
        if self.is_closed:
            raise NotFoundError(f"session {self.session} is closed")
        message = pb.ExecuteRequest.FromString(self._blank)
        command = message.commands[0]
        if fields:
            command.MergeFrom(pb.Command(**fields))
        if self._released:
            with contextlib.suppress(IndexError):
                while True:
                    command.release.append(self._released.popleft())
        for name, leaf, handle in pins:
            command.pins.add(variable=spell(name), leaf=leaf, handle=handle.id)
        return message, command

    def _encode(
        self, call: Call, request: Request
    ) -> tuple[pb.ExecuteRequest, pb.Command, list[HostArray]]:
        assert request.definition is not None
        message, command = self.command(call.pins)
        encoded = command.call
        encoded.program = request.definition.id
        attachments = self.connection.new_attachments()
        for position, argument in enumerate(call.arguments):
            if isinstance(argument, np.ndarray):
                encoded.arguments.append(attachments.inline(argument))
                continue
            source = argument.backend
            assert isinstance(source, RemoteBackend)
            reference = encoded.references.add(parameter=position)
            if source is not self:
                reference.session = source.session
            if isinstance(argument, Handle):
                reference.handle = argument.id
            else:
                reference.variable, reference.leaf = spell(argument.variable), argument.leaf
        if call.keep:
            encoded.keep.extend([handle.id if handle else 0 for handle in call.keep])
            encoded.withhold.extend(call.withhold)
        if attachments.arrays:
            command.attachments.extend(attachments.sizes)
        return message, command, attachments.arrays

    def exchange(
        self, request: Request, message: pb.ExecuteRequest, attachments: Sequence[HostArray] = ()
    ) -> pb.Reply:
        self.connection.send(request, message, attachments)
        if request.attachments:
            # The server holds a reply's tensors until the next command acknowledges it.
            self.release(0, SMALL_BYTES + 1)
        return self._reply(request)

    def _reply(self, request: Request) -> pb.Reply:
        # No name may hold the error that is raised: the cycle with its traceback would keep the
        # caller's tensors, and so their handles, until the next garbage collection.
        if (reply := request.reply) is None:
            assert request.error is not None
            self.types = None
            raise copy.copy(request.error)
        if reply.HasField("error"):
            if reply.error.reason == StaleError.reason:
                self.types = values.decode_types(reply.list_variables.variables)
            raise decode_error(reply.error)
        return reply


def _results(call: Call, reply: pb.Reply, request: Request) -> list[HostArray]:
    types = call.program.result_types
    if call.withhold:
        withheld = set(call.withhold)
        types = tuple(type_ for position, type_ in enumerate(types) if position not in withheld)
    return values.decode_elements(types, reply.results, request.attachments)
