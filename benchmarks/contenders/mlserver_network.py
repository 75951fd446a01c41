"""A network as a custom runtime of MLServer, which imports this file and hands it batches."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse

from benchmarks.networks import NETWORKS


class Runtime(MLModel):
    async def load(self) -> bool:
        extra = self.settings.parameters.extra
        self._network, self._output = NETWORKS[extra["model"]](extra["file"]), extra["output"]
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        feed = {entry.name: NumpyCodec.decode_input(entry) for entry in payload.inputs}
        streams = feed.pop("stream").ravel().tolist() if "stream" in feed else []
        output = NumpyCodec.encode_output(self._output, self._network.run(feed, streams))
        return InferenceResponse(model_name=self.name, outputs=[output])
