"""A network as a model of Triton's Python backend, which loads this file and hands it batches."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from benchmarks.networks import NETWORKS


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        model, file = (config["parameters"][name]["string_value"] for name in ("model", "file"))
        self._network = NETWORKS[model](file)
        self._inputs = [port["name"] for port in config["input"]]
        self._output = config["output"][0]["name"]

    def execute(self, requests: list[Any]) -> list[Any]:
        feed = {
            name: np.concatenate(
                [backend.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            )
            for name in self._inputs
        }
        rows = self._network.run(feed, [request.correlation_id() for request in requests])
        return [backend.InferenceResponse([backend.Tensor(self._output, y[None])]) for y in rows]
