"""The type rules of the ops that find places in a tensor."""

from collections.abc import Callable

from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import TensorType

# XLA finds places as int32.
_MAX_LENGTH = 2**31 - 1


def _require_ordered(x: TensorType) -> None:
    if KINDS[x.dtype] not in "biuf":
        raise InvalidArgumentError(f"not defined for {dtypes.NAMES[x.dtype]}")
    if not x.shape or x.shape[-1] > _MAX_LENGTH:
        raise InvalidArgumentError(f"needs an axis of at most {_MAX_LENGTH} elements, not {x}")


def _true_places(mask: TensorType, /, *, size: int) -> TensorType:
    """The first `size` places at which a vector is true, padded with its length."""
    if mask.dtype != dtypes.bool_ or len(mask.shape) != 1:
        raise InvalidArgumentError(f"needs a vector of bool, not {mask}")
    return TensorType(dtypes.int64, (size,))


def _require_searchable(vector: TensorType, x: TensorType) -> None:
    _require_ordered(vector)
    if len(vector.shape) != 1 or vector.dtype != x.dtype:
        raise InvalidArgumentError(f"needs a vector of the dtype of {x}, not {vector}")


def _isin(x: TensorType, members: TensorType, /) -> TensorType:
    _require_searchable(members, x)
    return TensorType(dtypes.bool_, x.shape)


def _searchsorted(ordered: TensorType, x: TensorType, /, *, side: str) -> TensorType:
    _require_searchable(ordered, x)
    if side not in ("left", "right"):
        raise InvalidArgumentError(f"side is 'left' or 'right', not {side!r:.60}")
    return TensorType(dtypes.int64, x.shape)


def _top_places(x: TensorType, /, *, k: int, largest: bool) -> TensorType:
    """The first `k` places of a stable sort along the last axis."""
    _require_ordered(x)
    if type(largest) is not bool or not 0 <= k <= x.shape[-1]:
        raise InvalidArgumentError(f"cannot take {k} from the last axis of {x}")
    return TensorType(dtypes.int64, (*x.shape[:-1], k))


SEARCHING_RULES: dict[str, Callable[..., TensorType]] = {
    "isin": _isin,
    "searchsorted": _searchsorted,
    "top_places": _top_places,
    "true_places": _true_places,
}
