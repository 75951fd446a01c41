"""On a replica, a command may have to ask the store before it can take its place in a queue."""

from dataclasses import dataclass, field

from tensord.ir.errors import Error
from tensord.v1 import runtime_pb2 as pb
from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import Actions
from tensord_server.rpc.calls import Definition
from tensord_server.rpc.commands import Commands, Deliver
from tensord_server.rpc.context import Context
from tensord_server.sessions.registry import Registry
from tensord_server.sessions.serial import SerialQueue


@dataclass
class _Line:
    """A client's commands that wait for the store, or behind one that does."""

    queue: SerialQueue = field(default_factory=SerialQueue)
    sessions: set[str] = field(default_factory=set)


class ReplicaCommands(Commands):
    def __init__(self, actions: Actions, registry: Registry, engine: Engine) -> None:
        super().__init__(actions, registry, engine)
        self._lines: dict[str, _Line] = {}

    def submit(
        self,
        command: pb.Command,
        context: Context,
        definition: Definition | Error | None,
        send: Deliver,
    ) -> None:
        action, tenant, sessions = context.span.action, context.tenant, [command.session]
        if command.call.references:
            sessions += [lent.session for lent in command.call.references if lent.session]
        request = None if action in ("call", "none") else getattr(command, action)
        line = self._lines.get(context.client)
        if (line is None or self._may_pass(line, tenant, sessions)) and self._actions.is_ready(
            tenant, action, request, sessions
        ):
            return super().submit(command, context, definition, send)

        async def job(line: _Line) -> None:
            outcome = definition
            try:
                await self._actions.get_ready(tenant, action, request, sessions)
            except Exception as error:
                outcome = context.span.fail(error)
            if len(line.queue) == 1:
                del self._lines[context.client]
            Commands.submit(self, command, context, outcome, send)

        line = self._lines.setdefault(context.client, _Line())
        line.sessions.update(sessions)
        return line.queue.submit(job(line))

    def _may_pass(self, line: _Line, tenant: str, sessions: list[str]) -> bool:
        """Scratch sessions don't wait for the store, and have no second name to lose order by."""
        found = (self._registry.lookup(tenant, reference) for reference in sessions if reference)
        return line.sessions.isdisjoint(sessions) and all(s and not s.name for s in found)
