"""One session of one server, as each of the four interfaces reaches it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc as triton
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from safetensors.numpy import save_file

import tensord as td
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub


@dataclass
class Interfaces:
    client: td.Client
    models: dict[str, td.Model]
    channel: grpc.Channel
    stub: RuntimeStub
    oip: triton.InferenceServerClient
    # Has `x.npy` and `total.safetensors`, which hold `x`.
    folder: Path
    x: np.ndarray
    # Starts with `x` in the variable "x", and zeros like it in "total".
    s: td.Session
    sequence_started: bool = False

    def rpc(self, method: str, **fields: Any) -> Any:
        """A unary call in the session."""
        request = getattr(pb, f"{method}Request")(session=self.s.id, **fields)
        return getattr(self.stub, method)(request)

    def value(self) -> dict[str, Any]:
        return {"tensor": {"dtype": "float32", "shape": self.x.shape, "data": self.x.tobytes()}}

    def run_model(self, name: str) -> np.ndarray:
        reply = self.rpc("Run", model=name, named_inputs={"x": {"value": self.value()}})
        return array(reply.named_outputs["output"])

    def infer(self, name: str, **sequence: Any) -> np.ndarray:
        inputs = [triton.InferInput("x", self.x.shape, "FP32").set_data_from_numpy(self.x)]
        return self.oip.infer(name, inputs, **sequence).as_numpy("output")

    def infer_in_sequence(self, name: str) -> np.ndarray:
        starts, self.sequence_started = not self.sequence_started, True
        return self.infer(name, sequence_id=1, sequence_start=starts)

    def shell(self, *arguments: str | Path) -> str:
        command = [sys.executable, "-m", "tensord_server", *arguments]
        return subprocess.check_output(command, text=True)

    def cli(self, *arguments: str | Path) -> Any:
        return json.loads(self.shell(*arguments, "--json", "--address", self.client.address))


def array(value: pb.Value) -> np.ndarray:
    return np.frombuffer(value.tensor.data, value.tensor.dtype)


def is_serving(channel: grpc.Channel) -> bool:
    return HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


@contextmanager
def opened(client: td.Client, x: np.ndarray, name: str | None) -> Iterator[Interfaces]:
    """With a name, the session is durable."""
    with (
        tempfile.TemporaryDirectory() as folder,
        grpc.insecure_channel(client.address) as channel,
        triton.InferenceServerClient(client.address) as oip,
        client.session(name) as s,
    ):
        np.save(Path(folder, "x.npy"), x)
        save_file({"total": x}, Path(folder, "total.safetensors"))
        s.update(x=x, total=np.zeros_like(x))
        models = {model.name: model for model in client.models()}
        yield Interfaces(client, models, channel, RuntimeStub(channel), oip, Path(folder), x, s)
