"""TensorFlow's own gRPC server, with the state in its variables."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import SimpleNamespace

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from benchmarks.contenders import Call, free_port, running
from benchmarks.workloads import WORKLOADS, Workload

REMOTE = "/job:worker/replica:0/task:0/device:CPU:0"

NAMESPACE = SimpleNamespace(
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
def session(target: str, workload: str, xla: bool) -> Iterator[Call]:
    work = WORKLOADS[workload]
    x = work.input()
    with tf.Graph().as_default() as graph:
        feed = tf.compat.v1.placeholder(x.dtype, x.shape)
        fetch = _stateful(work, xla)(feed)
        initialize = tf.compat.v1.global_variables_initializer()
    # By default, Sessions share the variables whose names agree.
    config = tf.compat.v1.ConfigProto(isolate_session_state=True)
    with closing(tf.compat.v1.Session(target, graph, config)) as remote:
        remote.run(initialize)
        # Given feeds, the public `make_callable` merely wraps `run`. This is the real callable.
        run = remote._make_callable_from_options(
            CallableOptions(feed=[feed.name], fetch=[fetch.name])
        )
        yield lambda: run(x)[0]


@contextmanager
def function(_: str, workload: str, xla: bool) -> Iterator[Call]:
    work = WORKLOADS[workload]
    with tf.device(REMOTE):
        # The server refuses a function that is compiled at its outermost level.
        step = tf.function(_stateful(work, xla))
    yield _remotely(step, work)


@contextmanager
def op_by_op(_: str, workload: str) -> Iterator[Call]:
    work = WORKLOADS[workload]
    with tf.device(REMOTE):
        step = _stateful(work, xla=False)
    yield _remotely(step, work)


def _stateful(work: Workload, xla: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    variables = {name: tf.Variable(value) for name, value in work.initial_state().items()}

    def step(x: tf.Tensor) -> tf.Tensor:
        changed, output = work.step(NAMESPACE, variables, x)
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


def _remotely(step: Callable[[tf.Tensor], tf.Tensor], work: Workload) -> Call:
    x = work.input()

    def call() -> object:
        local = tf.constant(x)
        with tf.device(REMOTE):
            return step(local).numpy()

    return call


if __name__ == "__main__":
    tf.distribute.Server({"worker": [sys.argv[1]]}).join()
