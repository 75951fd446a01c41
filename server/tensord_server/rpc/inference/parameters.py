"""The parameters of a request. One that could change the answer is served or refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensord.ir.errors import InvalidArgumentError
from tensord_server.rpc.inference.v1 import inference_pb2 as pb

ASKS_FOR_FINAL_MARK = "triton_enable_empty_final_response"
FINAL_MARK = "triton_final_response"
# The answer is the same without `priority` and `timeout`, so those are accepted and do nothing.
_OF_A_REQUEST = frozenset(
    ["sequence_id", "sequence_start", "sequence_end", "priority", "timeout", ASKS_FOR_FINAL_MARK]
)


class Step(NamedTuple):
    """A request's place in a sequence."""

    sequence: int | str
    starts: bool
    ends: bool


def step_of(request: pb.ModelInferRequest) -> Step | None:
    if not (parameters := request.parameters):
        return None
    sequence = _value(parameters, "sequence_id", "string_param", "int64_param", "uint64_param")
    starts = bool(_value(parameters, "sequence_start", "bool_param"))
    ends = bool(_value(parameters, "sequence_end", "bool_param"))
    if sequence:
        return Step(sequence, starts, ends)
    if starts or ends:
        raise InvalidArgumentError(
            'sequence_start and sequence_end need a sequence_id other than 0 and ""'
        )
    return None


def check_parameters(request: pb.ModelInferRequest) -> None:
    for name in request.parameters:
        if name not in _OF_A_REQUEST:
            raise InvalidArgumentError(
                f"the parameter {name!r:.60} is not served; a model takes only its inputs"
            )


def refusal_of(parameters: Mapping[str, pb.Parameter]) -> str:
    """Why a tensor cannot have these."""
    return (
        f"its parameter {min(parameters)!r:.60} is not served: tensors travel whole and inside "
        "messages, without shared memory or classification"
    )


def _value(parameters: Mapping[str, pb.Parameter], name: str, *kinds: str) -> Any:
    if name not in parameters:
        return None
    parameter = parameters[name]
    kind = parameter.WhichOneof("parameter_choice")
    if kind is None or kind not in kinds:
        raise InvalidArgumentError(f"{name} takes a {' or '.join(kinds)}, not {kind or 'nothing'}")
    return getattr(parameter, kind)
