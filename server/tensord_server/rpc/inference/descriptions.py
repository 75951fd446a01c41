"""What the protocol tells of a model."""

from tensord.ir.errors import NotFoundError
from tensord.ir.ports import Port
from tensord_server.rpc.inference.sequences import IDLE_SECONDS
from tensord_server.rpc.inference.tensors import DATATYPES
from tensord_server.rpc.inference.v1 import inference_pb2 as pb
from tensord_server.serving.library import Entry, Library
from tensord_server.serving.model import Model

VERSION = "1"


def find(library: Library, tenant: str, name: str, version: str) -> Model:
    model = library.find(tenant, name)
    if version and version != VERSION:
        raise NotFoundError(f"model {name!r} has only version {VERSION}, not {version!r:.60}")
    return model


def metadata(model: Model) -> pb.ModelMetadataResponse:
    message = pb.ModelMetadataResponse(name=model.name, versions=[VERSION], platform=model.platform)
    for entries, ports in (message.inputs, model.inputs), (message.outputs, model.outputs):
        for port in ports.values():
            datatype = DATATYPES.get(port.dtype, "INVALID")
            entries.add(name=port.name, datatype=datatype, shape=_dimensions(port))
    return message


def config(model: Model) -> pb.ModelConfig:
    message = pb.ModelConfig(name=model.name, platform=model.platform)
    for port in model.inputs.values():
        message.input.add(
            name=port.name, data_type=_type(port), dims=_dimensions(port), optional=port.is_optional
        )
    for port in model.outputs.values():
        message.output.add(name=port.name, data_type=_type(port), dims=_dimensions(port))
    if model.is_stateful:
        message.sequence_batching.max_sequence_idle_microseconds = int(IDLE_SECONDS * 1e6)
    return message


def index_entry(entry: Entry) -> pb.RepositoryIndexResponse.Model:
    return pb.RepositoryIndexResponse.Model(
        name=entry.name,
        version=VERSION,
        state="READY" if entry.model else "UNAVAILABLE",
        reason=entry.error or ("" if entry.model else entry.status),
    )


def _dimensions(port: Port) -> list[int]:
    return [-1] if port.shape is None else [n if isinstance(n, int) else -1 for n in port.shape]


def _type(port: Port) -> str:
    datatype = DATATYPES.get(port.dtype, "UNSPECIFIED")
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
