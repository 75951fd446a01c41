"""The inputs and outputs of a model."""

from typing import NamedTuple

from tensord.ir.dtypes import NAMES, DType
from tensord.ir.types import TensorType


class Port(NamedTuple):
    name: str
    dtype: DType
    # Each dimension is a size, or if it is open, its name or None. None if even the rank is open.
    shape: tuple[int | str | None, ...] | None
    # Whether a call may leave this input out.
    is_optional: bool = False

    def fits(self, type_: TensorType) -> bool:
        if self.shape is None or type_.dtype != self.dtype:
            return type_.dtype == self.dtype
        return len(type_.shape) == len(self.shape) and all(
            size == wanted
            for size, wanted in zip(type_.shape, self.shape, strict=True)
            if isinstance(wanted, int)
        )

    def __str__(self) -> str:
        sizes = (
            ["..."] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
        )
        return f"{self.name}: {NAMES[self.dtype]}[{', '.join(sizes)}]"
