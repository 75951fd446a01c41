"""Sequences. Each is a scratch session, whose id says which model and sequence it belongs to."""

import asyncio
import contextlib
import functools
import time
import urllib.parse
from collections.abc import Callable

from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensord.ir.types import spell
from tensord_server.engine.demand import Demand
from tensord_server.rpc.inference.parameters import Step
from tensord_server.serving.model import Model, ModelCall, Tensors, Vet
from tensord_server.sessions.registry import SCRATCH_TTL_SECONDS, Registry
from tensord_server.sessions.session import MAX_NAME_LENGTH, Session
from tensord_server.store.changes import Description

IDLE_SECONDS = SCRATCH_TTL_SECONDS


def session_id(model: str, sequence: int | str) -> str:
    """Such as `sequence/vad/#7` for the number 7, and `sequence/vad/7` for the text."""
    id_ = f"sequence/{urllib.parse.quote(model, safe='')}/{spell(sequence)}"
    if len(id_) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(
            f"the sequence_id is too long: its session's id may have {MAX_NAME_LENGTH} characters"
        )
    return id_


class Sequences:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # The end of the latest step of each sequence that has one under way. A session's own queue
        # cannot order steps, since an end and the start behind it belong to different sessions.
        self._latest: dict[tuple[str, str], asyncio.Future[None]] = {}

    async def run(
        self,
        demand: Demand,
        model_name: str,
        step: Step,
        prepare: Callable[[], tuple[Model, Tensors]],
        vet: Vet,
    ) -> Tensors:
        """Runs a step after those that came before it. If `prepare` raises, that waits too."""
        key = demand.tenant, session_id(model_name, step.sequence)
        previous = self._latest.get(key)
        finished = self._latest[key] = asyncio.get_running_loop().create_future()
        try:
            if previous is not None:
                await previous
            # Even if the start then fails, or the steps behind it would go on from the old state.
            if step.starts and (old := self._registry.lookup(*key)) is not None:
                await self._discard(old, "was started again")
            demand.check()
            model, inputs = prepare()
            session = self._start(*key) if step.starts else self._find(*key, model, step)
            return await self._advance(session, model.bind(session, demand), inputs, step, vet)
        finally:
            finished.set_result(None)
            if self._latest[key] is finished:
                del self._latest[key]

    def _start(self, tenant: str, id_: str) -> Session:
        description = Description(id_, tenant, "", "", IDLE_SECONDS, "auto", time.time())
        return self._registry.create(description)

    def _find(self, tenant: str, id_: str, model: Model, step: Step) -> Session:
        try:
            return _scratch(self._registry.find(tenant, id_))
        except NotFoundError as error:
            raise InvalidArgumentError(
                f"sequence {step.sequence!r:.60} of model {model.name!r} is not under way, so the "
                f"request needs sequence_start: {error}"
            ) from None

    async def _advance(
        self, session: Session, call: ModelCall, inputs: Tensors, step: Step, vet: Vet
    ) -> Tensors:
        async def work() -> Tensors:
            try:
                outputs = await call.run(inputs, vet=vet)
            except Exception:
                if step.starts:
                    await self._registry.end(session, "failed to start")
                raise
            if step.ends:
                await self._registry.end(session, "was ended")
            return outputs

        return await self._registry.in_turn(session, work)

    async def _discard(self, session: Session, how: str) -> None:
        end = functools.partial(self._registry.end, _scratch(session), how)
        with contextlib.suppress(NotFoundError):  # A job ahead of this one has ended it.
            await self._registry.in_turn(session, end)


def _scratch(session: Session) -> Session:
    if session.name:
        raise FailedPreconditionError(
            f"the durable {session} has this sequence's id as its name; "
            "delete it, or use another sequence_id"
        )
    return session
