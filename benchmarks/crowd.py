"""Many users who call for a heavy step, at a cost that leaves the cores to the server.

They speak the `Execute` stream by hand, with many commands in a message. Each call is from a user
who is not yet waiting, since one behind others of its session is held back rather than refused.
"""

import collections
import itertools
import queue
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np

import tensord as td
from benchmarks.interfaces import array
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

SIDE = 768  # A product of this size takes a core about ten milliseconds.
STREAMS, BURST = 16, 32
REFUSED = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]


@td.function
def heavy(s: td.Session) -> td.Tensor:
    return td.max(s["w"] @ s["w"])


class Stream:
    def __init__(self, users: list[str]) -> None:
        # How many calls to send next, or None at the end.
        self.wanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.calls_again = False
        self.sent = self.served = self.refused = 0
        self._idle = collections.deque(users)
        self._waiting: dict[int, str] = {}

    def run(self, address: str, token: str | None) -> None:
        metadata = [("tensord-client", secrets.token_hex(16))]
        metadata += [("authorization", f"Bearer {token}")] if token else []
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            messages = map(self._message, iter(self.wanted.get, None))
            for response in RuntimeStub(channel).Execute(messages, metadata=metadata):
                for reply in response.replies:
                    self._count(reply)

    def _message(self, calls: int) -> pb.ExecuteRequest:
        message = pb.ExecuteRequest()
        for _ in range(min(calls, len(self._idle))):
            self.sent += 1
            self._waiting[self.sent] = user = self._idle.popleft()
            # Strict, so that nothing is batched.
            command = message.commands.add(sequence=self.sent, session=user, compile="strict")
            command.acknowledged, command.run.model = self.sent, "heavy"
        return message

    def _count(self, reply: pb.Reply) -> None:
        if reply.error.code == REFUSED:
            self.refused += 1
        else:
            assert not reply.HasField("error"), reply.error
            assert array(reply.run.named_outputs["output"]) == SIDE
            self.served += 1
        self._idle.append(self._waiting.pop(reply.sequence))
        if self.calls_again:
            self.wanted.put(1)


class Crowd:
    def __init__(self, streams: list[Stream]) -> None:
        self._streams = streams

    def total(self, count: str) -> int:
        return sum(getattr(stream, count) for stream in self._streams)

    @contextmanager
    def closed_loop(self, callers: int) -> Iterator[None]:
        """That many users each call again as soon as they are answered."""
        for stream in itertools.islice(itertools.cycle(self._streams), callers):
            stream.calls_again = True
            stream.wanted.put(1)
        yield
        for stream in self._streams:
            stream.calls_again = False

    def open_loop(self, rate: float, seconds: float) -> None:
        """Sends by the clock, whatever comes back."""
        start, streams = time.perf_counter(), itertools.cycle(self._streams)
        for due in np.arange(0, seconds, BURST / rate):
            time.sleep(max(0, start + due - time.perf_counter()))
            next(streams).wanted.put(BURST)
        time.sleep(max(0, start + seconds - time.perf_counter()))


@contextmanager
def crowd(address: str, users: int, token: str | None = None) -> Iterator[Crowd]:
    """Its end waits for every answer."""
    with td.connect(address, token=token) as client, ExitStack() as opened:
        weights = opened.enter_context(client.session(compile="strict"))
        weights["w"] = np.ones((SIDE, SIDE), np.float32)
        client.publish("heavy", heavy, weights)(weights)  # The call compiles it.
        forks = [client.session(parent=weights) for _ in range(users)]
        streams = [Stream([s.id for s in forks[i::STREAMS]]) for i in range(STREAMS)]
        pool = opened.enter_context(ThreadPoolExecutor(STREAMS))
        for stream in streams:
            opened.callback(pool.submit(stream.run, address, token).result)
        for stream in streams:
            opened.callback(stream.wanted.put, None)
        yield Crowd(streams)
