"""A workload as a model of Triton's Python backend, which loads this file."""

import json
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from benchmarks.workloads import WORKLOADS

# The backend needs NumPy 1, which lacks two of the Array API's names.
NAMESPACE = SimpleNamespace(**vars(np), concat=np.concatenate, matrix_transpose=np.transpose)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        workload = json.loads(arguments["model_config"])["parameters"]["workload"]["string_value"]
        self._advance = WORKLOADS[workload].in_process(NAMESPACE)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        y = self._advance(backend.get_input_tensor_by_name(request, "x").as_numpy())
        return backend.InferenceResponse([backend.Tensor("y", np.ravel(y))])
