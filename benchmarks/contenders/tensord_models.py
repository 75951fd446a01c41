"""tensord with a folder of models, called through its own client and through tritonclient."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from examples import voice_activity

import tensord as td
from benchmarks.contenders import Call, inference_client
from benchmarks.networks import NETWORKS, SAMPLE_RATE, Feed, Load

MANIFESTS = {
    "vad": voice_activity.MANIFEST,
    "minilm": """
        [batch]
        axes = { input_ids = 0, attention_mask = 0, token_type_ids = 0, last_hidden_state = 0 }
    """,
}


class Server(NamedTuple):
    client: td.Client
    models: Path


@contextmanager
def serve() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as models, td.local(models=models) as client:
        yield Server(client, Path(models))


@contextmanager
def own_client(server: Server, **fields: Any) -> Iterator[Call]:
    load = Load(**fields)
    with _loaded(server, load) as (name, requests), ExitStack() as opened:
        model = server.client.model(name)
        sessions = [None] * load.callers
        if load.is_stateful:
            sessions = [opened.enter_context(server.client.session()) for _ in sessions]

        def alone() -> list[np.ndarray]:
            return [model(sessions[0], **feed)[load.output].numpy() for (feed,) in requests][-1:]

        def together() -> list[np.ndarray]:
            futures = [
                model.submit(s, **feed) for s, feed in zip(sessions, requests[0], strict=True)
            ]
            for feeds in requests[1:]:
                for caller, feed in enumerate(feeds):
                    futures[caller].result()[load.output].numpy()
                    futures[caller] = model.submit(sessions[caller], **feed)
            return [future.result()[load.output].numpy() for future in futures]

        yield alone if load.callers == 1 else together


@contextmanager
def tritonclient(server: Server, **fields: Any) -> Iterator[Call]:
    load = Load(**fields)
    with (
        _loaded(server, load) as (name, requests),
        inference_client.sending(
            server.client.address,
            name,
            requests,
            load.output,
            streamed=True,
            in_sequences=load.is_stateful,
        ) as call,
    ):
        yield call


@contextmanager
def in_process(_: Server, **fields: Any) -> Iterator[Call]:
    """ONNX Runtime by hand, on whole batches."""
    load = Load(**fields)
    network, batches = NETWORKS[load.model](load.file), load.batches()
    yield lambda: [network.run(batch, range(load.callers)) for batch in batches][-1]


@contextmanager
def _loaded(server: Server, load: Load) -> Iterator[tuple[str, list[list[Feed]]]]:
    """The name of a new model, and its requests."""
    file = server.models / f"{uuid.uuid4().hex}.onnx"
    file.symlink_to(load.file)
    file.with_suffix(".toml").write_text(MANIFESTS[load.model])
    server.client.load_model(file.stem)
    try:
        yield file.stem, load.requests(sr=SAMPLE_RATE) if load.model == "vad" else load.requests()
    finally:
        server.client.unload_model(file.stem)
