"""What every format offers: a pure function of named arrays, some of which are state.

State is an input that the server feeds from a session's variable, and an output that it stores
there. So reading, forking, saving and batching it need no code for any format.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tensord.ir.dtypes import HostArray
from tensord.ir.ports import Port

Arrays: TypeAlias = Mapping[str, HostArray]


class State(NamedTuple):
    input: str
    output: str
    # What a session starts with. Nobody may write to it.
    initial: HostArray


class Network(ABC):
    # Such as "onnxruntime_onnx".
    platform: str
    # State included.
    inputs: list[Port]
    outputs: list[Port]
    # The state that the file itself declares. A manifest may add more.
    state: list[State]
    # If it keeps state that is not among its inputs and outputs: why that can't be lifted.
    hidden_state: str = ""

    @abstractmethod
    def run(self, inputs: Arrays) -> dict[str, HostArray]:
        """Every output, C-contiguous, in memory that no input, other output or later call uses.

        Any number of threads may call it at once. The inputs fit their ports, may be read-only,
        and are not changed. If the model refuses them, it raises `InvalidArgumentError`.
        """

    def instance(self) -> "Network":
        """A network with hidden state of its own, for one session."""
        return self
