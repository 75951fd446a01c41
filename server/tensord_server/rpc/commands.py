"""Applies a stream's commands in order, each at most once."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import cachetools

from tensord.ir.errors import (
    Error,
    FailedPreconditionError,
    NotFoundError,
    StaleError,
    UnavailableError,
)
from tensord.ir.types import parse_name
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.errors import failure
from tensord.wire.framing import Packet, alone_in_message
from tensord.wire.values import encode_types
from tensord_server.engine.demand import DroppedError
from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import NEED_NO_VARIABLES, STEPS, Actions
from tensord_server.rpc.calls import Call, Definition
from tensord_server.rpc.context import Context
from tensord_server.sessions.conflicts import despite_conflicts
from tensord_server.sessions.registry import Registry, check_mode
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import NO_CHANGE, Visitor
from tensord_server.store.changes import ConflictError

Deliver: TypeAlias = Callable[[Packet], None]

# In place of a reply: another replica has changed the session, so the command did not count. Its
# inputs may have been overwritten by now, so the stream ends and the client sends it again.
RESEND = Packet(b"")

_REMEMBERED_CHAINS = 16
_WAIT_FOR_COMMITS = ("list_variables", "get_stats", *NEED_NO_VARIABLES)


class Commands:
    def __init__(self, actions: Actions, registry: Registry, engine: Engine) -> None:
        self._actions, self._registry, self._engine = actions, registry, engine
        self._durability = registry.durability
        # These have no session to keep their replies in.
        self._remembered: cachetools.LRUCache[tuple[str, int], asyncio.Future[Packet]] = (
            cachetools.LRUCache(1024)
        )
        self._deletions: collections.deque[tuple[str, int]] = collections.deque(maxlen=1024)

    def submit(
        self,
        command: pb.Command,
        context: Context,
        definition: Definition | Error | None,
        send: Deliver,
    ) -> None:
        """Calls `send` exactly once, maybe before returning.

        `definition` is a call's program. An error in its place fails the command in its turn.
        """
        span, is_in_backlog = context.span, False

        def deliver(packet: Packet) -> None:
            if is_in_backlog:
                context.demand.leave()
            span.end()
            send(packet)

        action = None if span.action == "none" else span.action
        if action != "call" and (
            perform := self._actions.for_server(action or "", command.session)
        ):
            if isinstance(definition, Error):
                return deliver(failure(command.sequence, span.fail(definition)))
            key = context.client, command.sequence
            task = self._remembered.get(key) or asyncio.ensure_future(
                self._for_server(command, context, perform)
            )
            if action in ("create_session", "unload_model"):
                self._remembered[key] = task
            task.add_done_callback(lambda done: deliver(done.result()))
        elif action is None and not command.session:
            reply = pb.Reply(sequence=command.sequence)
            reply.replica = self._registry.replica
            deliver(_packet(reply, context))
        else:
            try:
                session = self._registry.find(context.demand.tenant, command.session)
            except Error as error:
                cause = definition if isinstance(definition, UnavailableError) else error
                return deliver(self._not_run(command, context, cause))
            work: Call | Error | None = definition if isinstance(definition, Error) else None
            try:
                # Behind others, a command could not be refused both quickly and in order.
                if action in STEPS and session.queue.is_idle:
                    context.demand.enter()
                    is_in_backlog = True
                if isinstance(definition, Definition):
                    work = Call(command.call, definition, context, self._registry)
                elif action is not None and work is None:
                    self._actions.bind_model(action, context, session, getattr(command, action))
            except Error as error:
                work = error.with_traceback(None)
            session.queue.submit(self._job(command, action, context, session, work, deliver))
        return None

    async def _for_server(self, command: pb.Command, context: Context, perform: Any) -> Packet:
        action = command.WhichOneof("action") or ""
        reply = pb.Reply(sequence=command.sequence)
        request, reply.replica = getattr(command, action), self._registry.replica
        context.charge = None
        try:
            with context.demand if action in STEPS else contextlib.nullcontext():
                response = await despite_conflicts(lambda: perform(context, request))
            _set_response(reply, action, response)
        except Exception as error:
            return failure(command.sequence, context.span.fail(error))
        return _packet(reply, context)

    async def _job(
        self,
        command: pb.Command,
        action: str | None,
        context: Context,
        session: Session,
        work: Call | Error | None,
        deliver: Deliver,
    ) -> None:
        sequence, client = command.sequence, context.client
        needs_variables = action not in NEED_NO_VARIABLES and bool(action or command.pins)
        if session.name or session.fate is not None:
            try:
                await self._catch_up(sequence, action, context, session, needs_variables)
            except Exception as error:
                return deliver(self._not_run(command, context, error))
        visitor = session.visitors.get(client) or self._registry.clients.visitor(session, client)
        context.visitor = visitor
        if (packet := _reply_without_running(command, action, context, visitor)) is not None:
            return deliver(packet)
        # Until a session is loaded, we don't know which commands it has applied.
        is_recorded = session.is_resident
        undo = None
        if session.journal is not None and self._registry.replica:
            # For when the session is unloaded, as later commands may be running until then.
            undo = functools.partial(session.journal.undo.append, visitor.checkpoint())
        try:
            _prepare(command, session, visitor)
            packet = await self._perform(command, action, context, session, work)
        except DroppedError as error:
            return deliver(failure(sequence, context.span.fail(error)))
        except ConflictError:
            return deliver(RESEND)
        except Exception as error:
            packet = _refusal(command, context.span.fail(error), session, visitor)
            if undo and context.is_resent:
                # Else a paused replica that has it too could still wake up and apply it.
                session.change = session.change or NO_CHANGE
        if action == "delete_session" and session.fate is not None:
            self._deletions.append((client, sequence))
        if is_recorded:
            packet = visitor.record(sequence, packet, context.demand.memory)
        session.last_used = time.monotonic()
        if session.journal is None or not is_recorded:
            return deliver(packet)
        answer = functools.partial(self._answer, command, context, packet, deliver, undo)
        if commit := self._durability.end_job(session, answer, client, reveals=needs_variables):
            await commit
        return None

    async def _catch_up(
        self,
        sequence: int,
        action: str | None,
        context: Context,
        session: Session,
        needs_variables: bool,
    ) -> None:
        """Brings a session as far up to date as this command needs. It raises if that is gone."""

        def is_repeat() -> bool:
            visitor = session.visitors.get(context.client)
            return visitor is not None and sequence <= visitor.sequence

        if (journal := session.journal) is not None:
            if is_repeat() or action in _WAIT_FOR_COMMITS or journal.log.error:
                # These must not fail with a commit that they have no part in.
                await self._durability.settle(session)
            elif context.is_resent:
                # It may have applied on another replica.
                await self._durability.verify(session)
        must_load = needs_variables and not session.is_resident and not is_repeat()
        if must_load or session.fate is not None:
            await self._registry.wake(session)

    async def _perform(
        self,
        command: pb.Command,
        action: str | None,
        context: Context,
        session: Session,
        work: Call | Error | None,
    ) -> Packet:
        reply = pb.Reply()
        reply.sequence = command.sequence
        context.mode = check_mode(command.compile)
        context.charge = None
        if type(work) is Call:
            await work.perform(self._engine, context, session, reply)
        elif isinstance(work, Error):
            raise work
        elif action is None:
            assert context.visitor is not None
            context.visitor.opens = context.visitor.opens or 1
        else:
            request = getattr(command, action)
            response = await getattr(self._actions, action)(context, session, request)
            _set_response(reply, action, response)
        return _packet(reply, context)

    def _answer(
        self,
        command: pb.Command,
        context: Context,
        packet: Packet,
        deliver: Deliver,
        undo: Callable[[], None] | None,
        error: Error | None,
    ) -> None:
        """Delivers a reply that was held for its commit, or the commit's error in its place."""
        if error is not None:
            packet = self._not_run(command, context, error)
            if undo is not None:
                undo()
            elif context.visitor is not None and command.sequence in context.visitor.replies:
                context.visitor.replies[command.sequence] = packet
        deliver(packet)

    def _not_run(self, command: pb.Command, context: Context, error: Exception) -> Packet:
        """The reply to a command whose session is gone, or cannot be loaded or written."""
        if isinstance(error, ConflictError):
            return RESEND
        if not isinstance(error, NotFoundError):
            if context.is_resent:
                cause = context.span.fail(error)
                error = UnavailableError(f"the step may have applied before it was resent: {cause}")
        elif command.HasField("delete_session") and (
            context.is_resent or (context.client, command.sequence) in self._deletions
        ):
            reply = pb.Reply(sequence=command.sequence)
            reply.delete_session.SetInParent()
            return _packet(reply, context)
        return failure(command.sequence, context.span.fail(error))


def _reply_without_running(
    command: pb.Command, action: str | None, context: Context, visitor: Visitor
) -> Packet | None:
    """A repeat's first reply, or a refusal that is not recorded, so that a resend may still run."""
    sequence, demand = command.sequence, context.demand
    if sequence <= visitor.sequence:
        used = FailedPreconditionError(f"sequence {sequence} is not above {visitor.sequence}")
        return visitor.replies.get(sequence) or failure(sequence, context.span.fail(used))
    try:
        demand.check()
        _let_go(command, visitor)
        if demand.memory.is_overdrawn and action not in NEED_NO_VARIABLES:
            demand.memory.check_overdraft("keeping the reply")
    except Error as error:
        return failure(sequence, context.span.fail(error))
    return None


def _let_go(command: pb.Command, visitor: Visitor) -> None:
    visitor.acknowledge(command.acknowledged)
    for handle in command.release[:]:
        visitor.handles.pop(handle, None)


def _prepare(command: pb.Command, session: Session, visitor: Visitor) -> None:
    for pin in command.pins[:]:
        value = session.variables.get(parse_name(pin.variable))
        if value is not None and pin.leaf < len(value.tensors):
            visitor.handles[pin.handle] = value.tensors[pin.leaf].share()
    if visitor.broken_chains and command.chain in visitor.broken_chains:
        raise StaleError(
            "it was submitted behind a call that failed because a variable's type changed"
        )


def _refusal(command: pb.Command, error: Error, session: Session, visitor: Visitor) -> Packet:
    if not isinstance(error, StaleError):
        return failure(command.sequence, error)
    if command.chain and command.chain not in visitor.broken_chains:
        visitor.broken_chains = (command.chain, *visitor.broken_chains[:_REMEMBERED_CHAINS])
    listing = pb.ListVariablesResponse(variables=encode_types(session.types))
    return failure(command.sequence, error, list_variables=listing)


def _set_response(reply: pb.Reply, action: str, response: Any) -> None:
    getattr(reply, action).CopyFrom(response)
    getattr(reply, action).SetInParent()


def _packet(reply: pb.Reply, context: Context) -> Packet:
    if context.attachments is None or not context.attachments.arrays:
        return Packet(alone_in_message(reply.SerializeToString()))
    reply.attachments.extend(context.attachments.sizes)
    message = alone_in_message(reply.SerializeToString())
    return Packet(message, context.attachments.arrays, context.keeps)
