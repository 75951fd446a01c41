"""A connection to PostgreSQL that the event loop drives through libpq itself.

A small step's client waits for its one statement. A cursor, and watching the socket anew for each
answer, would cost more time than the database takes.
"""

import asyncio
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import adapt
from psycopg.abc import Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from tensord_server.store.postgres import SILENCE_SECONDS, AsyncConnection

_PARAMETER = re.compile(r"%b::(\w+(?:\[\])?)")
_SUCCESSES = ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK


class QuickConnection:
    """It runs one statement at a time."""

    def __init__(self, connection: AsyncConnection) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self._loop = asyncio.get_running_loop()
        self.is_closed = False
        # By statement: its name in the database, and what encodes its arguments.
        self._prepared: dict[str, tuple[bytes, Transformer]] = {}
        self._answer: asyncio.Future[PGresult] | None = None
        self._result: PGresult | None = None
        self._silence: asyncio.TimerHandle | None = None
        # Our own, since libpq closes its descriptor when the connection breaks.
        self._socket = os.dup(self._libpq.socket)
        self._loop.add_reader(self._socket, self._on_ready, self._receive)

    async def texts(self, statement: str, arguments: Sequence[Any]) -> set[str]:
        """Those in its result's one column. Each parameter must have a type, as in `%b::int8`."""
        name, encoder = self._prepared.get(statement) or await self._prepare(statement)
        values = encoder.dump_sequence(arguments, [adapt.PyFormat.BINARY] * len(arguments))
        formats = [Format.BINARY] * len(arguments)
        result = await self._exchange(self._libpq.send_query_prepared, name, values, formats)
        return {(result.get_value(row, 0) or b"").decode() for row in range(result.ntuples)}

    async def _prepare(self, statement: str) -> tuple[bytes, Transformer]:
        name, encoder = b"quick%d" % len(self._prepared), adapt.Transformer(self._connection)
        types = [psycopg.postgres.types.get_oid(t) for t in _PARAMETER.findall(statement)]
        encoder.set_dumper_types(types, Format.BINARY)
        numbers = itertools.count(1)
        numbered = _PARAMETER.sub(lambda _: f"${next(numbers)}", statement)
        await self._exchange(self._libpq.send_prepare, name, numbered.encode(), types)
        self._prepared[statement] = name, encoder
        return name, encoder

    async def _exchange(self, send: Callable[..., None], *arguments: Any) -> PGresult:
        try:
            send(*arguments)
            if self._libpq.flush():
                self._loop.add_writer(self._socket, self._on_ready, self._send_rest)
        except psycopg.Error:
            self.close()
            raise
        self._answer = self._loop.create_future()
        self._count_silence(0)
        result = await self._answer
        if result.status not in _SUCCESSES:
            raise psycopg.errors.error_from_result(result)
        return result

    def _on_ready(self, go_on: Callable[[], None]) -> None:
        try:
            go_on()
        except psycopg.Error as error:
            self.close(str(error))

    def _send_rest(self) -> None:
        self._count_silence(0)
        if not self._libpq.flush():
            self._loop.remove_writer(self._socket)

    def _receive(self) -> None:
        self._libpq.consume_input()
        while self._answer is not None and not self._libpq.is_busy():
            if (result := self._libpq.get_result()) is not None:
                self._result = result
            else:
                assert self._result is not None
                self._stop_waiting().set_result(self._result)

    def _count_silence(self, seconds: int) -> None:
        """A second at a time, so that a pause of this process counts for only one."""
        if self._silence is not None:
            self._silence.cancel()
        if seconds < SILENCE_SECONDS:
            self._silence = self._loop.call_later(1, self._count_silence, seconds + 1)
        else:
            self.close(f"no answer for {SILENCE_SECONDS} s")

    def _stop_waiting(self) -> asyncio.Future[PGresult]:
        assert self._answer is not None
        assert self._silence is not None
        self._silence.cancel()
        answer, self._answer = self._answer, None
        return answer

    def close(self, reason: str = "the connection is closed") -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        os.close(self._socket)
        self._libpq.finish()
        if self._answer is not None:
            self._stop_waiting().set_exception(psycopg.OperationalError(reason))
