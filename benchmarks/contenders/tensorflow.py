"""TensorFlow's own gRPC server, with the state in its variables."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from benchmarks.contenders import Call, free_port, running
from benchmarks.drivers import DRIVERS, Steps
from benchmarks.workloads import WORKLOADS, Array, Workload

REMOTE = "/job:worker/replica:0/task:0/device:CPU:0"

Step = Callable[..., tf.Tensor]


def _add_rows(table: tf.Variable, ids: tf.Tensor, rows: tf.Tensor) -> tuple[Any, tf.Tensor]:
    # `scatter_add` and slicing would read the variable whole, which copies it.
    update = tf.raw_ops.ResourceScatterAdd(resource=table.handle, indices=ids, updates=rows)
    with tf.control_dependencies([update]):
        return table, tf.gather(table, ids[:1])


NAMESPACE = SimpleNamespace(
    add_rows=_add_rows,
    concat=tf.concat,
    exp=tf.exp,
    matrix_transpose=tf.linalg.matrix_transpose,
    mean=tf.reduce_mean,
    sqrt=tf.sqrt,
    tanh=tf.tanh,
)


@contextmanager
def serve() -> Iterator[str]:
    address = f"127.0.0.1:{free_port()}"
    with running([sys.executable, "-m", __name__, address]):
        tf.config.experimental_connect_to_host(address)
        yield f"grpc://{address}"


@contextmanager
def session(target: str, workload: str, xla: bool, driver: str = "blocking") -> Iterator[Call]:
    work, sessions = WORKLOADS[workload], DRIVERS[driver].pattern.sessions
    inputs, state = list(map(work.inputs, range(sessions))), work.initial_state()
    with tf.Graph().as_default() as graph:
        feeds = list(map(_placeholder, inputs[0]))
        # Fed, since as constants the values would travel with every graph.
        initial = {name: _placeholder(x) for name, x in state.items()}
        fetches = [step(*feeds) for step in _steps(work, initial, sessions, xla)]
        initialize = tf.compat.v1.global_variables_initializer()
    # By default, Sessions share the variables whose names agree.
    config = tf.compat.v1.ConfigProto(isolate_session_state=True)
    with closing(tf.compat.v1.Session(target, graph, config)) as remote:
        remote.run(initialize, {initial[name]: x for name, x in state.items()})
        # Given feeds, the public `make_callable` merely wraps `run`. This is the real callable.
        runs = [
            remote._make_callable_from_options(
                CallableOptions(feed=[feed.name for feed in feeds], fetch=[fetch.name])
            )
            for fetch in fetches
        ]
        with DRIVERS[driver].drive(Steps(lambda i: runs[i](*inputs[i])[0])) as call:
            yield call


@contextmanager
def function(_: str, workload: str, xla: bool, driver: str = "blocking") -> Iterator[Call]:
    work, sessions = WORKLOADS[workload], DRIVERS[driver].pattern.sessions
    with tf.device(REMOTE):
        # The server refuses a function that is compiled at its outermost level.
        steps = list(map(tf.function, _steps(work, work.initial_state(), sessions, xla)))
    with DRIVERS[driver].drive(_remotely(steps, work)) as call:
        yield call


@contextmanager
def op_by_op(_: str, workload: str) -> Iterator[Call]:
    work = WORKLOADS[workload]
    with tf.device(REMOTE):
        steps = _steps(work, work.initial_state(), sessions=1, xla=False)
    with DRIVERS["blocking"].drive(_remotely(steps, work)) as call:
        yield call


def _placeholder(like: Array) -> tf.Tensor:
    return tf.compat.v1.placeholder(like.dtype, like.shape)


def _steps(work: Workload, initial: Mapping[str, Array], sessions: int, xla: bool) -> list[Step]:
    weights = {name: tf.Variable(initial[name]) for name in work.weights}
    own = {name: x for name, x in initial.items() if name not in weights}
    states = [weights | {name: tf.Variable(x) for name, x in own.items()} for _ in range(sessions)]
    return [_stateful(work, variables, xla) for variables in states]


def _stateful(work: Workload, variables: Mapping[str, tf.Variable], xla: bool) -> Step:
    def step(*inputs: tf.Tensor) -> tf.Tensor:
        changed, output = work.step(NAMESPACE, variables, *inputs)
        output = tf.convert_to_tensor(output)
        changed = {name: new for name, new in changed.items() if new is not variables[name]}
        # In a plain graph, only these dependencies put the writes after the reads, and in the step.
        with tf.control_dependencies([output, *changed.values()]):
            writes = [
                variables[name].assign(new, read_value=False) for name, new in changed.items()
            ]
        if tf.executing_eagerly():
            return output
        with tf.control_dependencies(writes):
            return tf.identity(output)

    return tf.function(step, jit_compile=True) if xla else step


def _remotely(steps: list[Step], work: Workload) -> Steps:
    """Eager calls are streamed to the server, and only reading a result waits for it."""
    inputs = list(map(work.inputs, range(len(steps))))

    def submit(session: int) -> tf.Tensor:
        local = list(map(tf.constant, inputs[session]))
        with tf.device(REMOTE):
            return steps[session](*local)

    def gather(outputs: list[tf.Tensor]) -> Array:
        with tf.device(REMOTE):
            return tf.stack(outputs).numpy()  # Each read is a round trip, so make it one.

    return Steps(lambda session: submit(session).numpy(), submit, gather)


if __name__ == "__main__":
    tf.distribute.Server({"worker": [sys.argv[1]]}).join()
