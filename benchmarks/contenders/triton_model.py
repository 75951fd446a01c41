"""A workload as a model of Triton's Python backend, which loads this file."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from benchmarks.workloads import WORKLOADS

PARAMETERS = "workload", "sessions"


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        workload, sessions = (config["parameters"][k]["string_value"] for k in PARAMETERS)
        self._advance = WORKLOADS[workload].in_process(int(sessions))
        self._is_batched = config["max_batch_size"] > 0

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        session = int(request.request_id())
        inputs = [x.as_numpy() for x in sorted(request.inputs(), key=backend.Tensor.name)]
        if self._is_batched:
            y = np.reshape(self._advance(session, *[x[0] for x in inputs]), (1, -1))
        else:
            y = np.ravel(self._advance(session, *inputs))
        return backend.InferenceResponse([backend.Tensor("y", y)])
