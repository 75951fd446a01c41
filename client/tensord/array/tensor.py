"""The lazy Tensor."""

import asyncio
import operator
from collections.abc import Callable, Generator, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tensord.array import indexing
from tensord.array.expr import (
    CURRENT,
    EMBEDDED,
    HOST,
    READ,
    VALUE,
    Expr,
    common_device,
    record,
    value,
)
from tensord.array.host import from_host
from tensord.array.promotion import Operand, binary, cast_into, elementwise, matmul, stack
from tensord.ir.dtypes import DEFAULTS, KINDS, DType, HostArray
from tensord.ir.errors import InvalidArgumentError, StaleError
from tensord.ir.types import Name, Shape

# A tensor, or whatever makes one: an array, a number, or lists of them.
TensorLike: TypeAlias = Any
_Operator: TypeAlias = Callable[["Tensor", TensorLike], "Tensor"]

# The newest is implemented, and serves code written for the others.
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DLPACK_HOST = (1, 0)


def _operators(op: str) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, reflected and in-place forms of an operator."""

    def plain(self: "Tensor", other: TensorLike) -> "Tensor":
        if type(other) is Tensor:
            return Tensor(binary(op, self._expr, other._expr))
        if getattr(other, "__array_priority__", 0) > self.__array_priority__:
            return NotImplemented  # type: ignore[no-any-return]
        return Tensor(binary(op, self._expr, operand(other)))

    def reflected(self: "Tensor", other: TensorLike) -> "Tensor":
        return Tensor(binary(op, self._expr, operand(other), reflected=True))

    def in_place(self: "Tensor", other: TensorLike) -> "Tensor":
        if getattr(other, "__array_priority__", 0) > self.__array_priority__:
            return NotImplemented  # type: ignore[no-any-return]
        return self._update(op, binary(op, self._expr, operand(other)))

    return plain, reflected, in_place


class Tensor:
    """An array whose value is computed on the server when it is first needed."""

    __slots__ = ("_expr", "_variable")
    # NumPy then leaves `array + tensor` to us rather than fetching the tensor.
    __array_priority__ = 1000

    def __init__(self, expr: Expr, variable: Name | None = None) -> None:
        self._expr = expr
        # The variable that this came from by reading and indexing alone.
        self._variable = variable
        if expr.depth or expr.op is READ:
            held = expr.device.held
            held[expr] = held.get(expr, 0) + 1

    def __del__(self) -> None:
        expr = self._expr
        if (count := expr.device.held.pop(expr, 0)) > 1:
            expr.device.held[expr] = count - 1

    def _rebind(self, expr: Expr, variable: Name | None = None) -> None:
        self.__del__()
        Tensor.__init__(self, expr, variable)

    def _update(self, op: str, result: Expr) -> "Tensor":
        if self._expr.weak:  # It stands for a Python number, and those are immutable.
            return Tensor(result)
        if result.type.shape != self.shape:
            raise InvalidArgumentError(f"{op}: {result.type} does not fit into {self._expr.type}")
        self._rebind(cast_into(op, result, self.dtype))
        return self

    @property
    def dtype(self) -> DType:
        return self._expr.type.dtype

    @property
    def shape(self) -> Shape:
        return self._expr.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._expr.type.size

    @property
    def device(self) -> Any:
        """Its session. A tensor of host data alone gives the current one, or None."""
        device = self._expr.device
        return (CURRENT.get() if device is HOST else device).session

    @property
    def is_materialized(self) -> bool:
        """Whether its value is computed."""
        return not self._expr.is_pending

    def __repr__(self) -> str:
        return f"Tensor({self._expr.type}{'' if self.is_materialized else ', lazy'})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise InvalidArgumentError(
                f"the Array API version is one of {', '.join(API_VERSIONS)}, not {api_version!r}"
            )
        return __import__("tensord")

    def to_device(self, device: Any, /, *, stream: Any = None) -> "Tensor":
        """The same value in another session. It travels through this process."""
        if stream is not None:
            raise InvalidArgumentError("to_device: a session has no streams")
        if self._expr.device is HOST:
            return placed(self._expr, device)
        return self if device is self.device else placed(from_host(self.numpy()), device)

    # Fetching

    def numpy(self) -> HostArray:
        """Computes and fetches the value. The array is the caller's to change."""
        expr = self._expr
        if (current := CURRENT.get()).is_tracing and expr.device is not HOST:
            # It refuses: the value would stay in the trace, whatever became of the tensor.
            return current.fetch([expr])[0]
        if expr.data is not None:
            return expr.data.copy()
        try:
            return expr.device.fetch([expr])[0]
        except StaleError:
            if expr.op is not READ or expr.source[1] != expr.type:
                raise
        # A plain read gives the variable as it is now, even if its shape has changed.
        present = expr.device.read_now(expr.source[0])
        if isinstance(present, Tensor):
            self._rebind(present._expr, self._variable)
        return present.numpy()  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgumentError("a tensor's value cannot be fetched without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the fetched value. Whatever `copy` says, writes to it never reach the tensor."""
        return self.numpy().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST

    def __await__(self) -> Generator[Any, None, HostArray]:
        if self._expr.data is not None:
            return self.numpy()
        return (yield from asyncio.to_thread(self.numpy).__await__())

    def item(self) -> Any:
        """The only element, as a Python value."""
        if self.size != 1:
            raise InvalidArgumentError(f"{self._expr.type} is not a single element")
        expr = self._expr
        if not CURRENT.get().is_tracing and (data := indexing.element_at_hand(expr)) is not None:
            self._rebind(value(expr.type, expr.device, data), self._variable)
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or KINDS[self.dtype] not in "iu":
            raise TypeError(f"{self._expr.type} is not an integer scalar")
        return operator.index(self.item())

    def concrete(self) -> "Tensor":
        """Computes it. Later traces embed it, and the copy that is returned, as a constant."""
        data = self.numpy()
        self._rebind(Expr(EMBEDDED, self._expr.type, self._expr.device, data), self._variable)
        return Tensor(self._expr)

    def concrete_input(self) -> "Tensor":
        """Computes it. Later traces take it, and the copy that is returned, as an input."""
        expr = self._expr
        if expr.is_pending:
            expr.device.compute([expr])
        if expr.op is not VALUE:
            self._rebind(value(expr.type, expr.device, expr.data), self._variable)
        return Tensor(self._expr)

    def __copy__(self) -> "Tensor":
        return Tensor(self._expr)

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return Tensor(self._expr)

    # Indexing

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> "Iterator[Tensor]":
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any, /) -> "Tensor":
        return Tensor(indexing.gather(self._expr, _parts(key)), self._variable)

    def __setitem__(self, key: Any, updates: TensorLike) -> None:
        if (name := self._variable) is not None:
            raise InvalidArgumentError(
                f"assigning to an item of s[{name!r}] would change a copy, not the variable; "
                f"write s[{name!r}] = s[{name!r}].at[index].set(value)"
            )
        self._rebind(self.at[key].set(updates)._expr)

    @property
    def at(self) -> "At":
        """`t.at[index].set(value)` and the like, each of which returns a new tensor."""
        return At(self._expr, ())

    # Operators

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    _pow, __rpow__, __ipow__ = _operators("pow")
    __eq__ = _operators("equal")[0]  # type: ignore[assignment]
    __ne__ = _operators("not_equal")[0]  # type: ignore[assignment]
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    # By identity, as asyncio.gather and wait_for need of anything awaitable.
    __hash__ = object.__hash__

    def __pow__(self, other: TensorLike) -> "Tensor":
        if type(other) is int and other == 2 and KINDS[self.dtype] != "b":
            return self * self  # Many times faster than the general power.
        return self._pow(other)

    def __matmul__(self, other: TensorLike) -> "Tensor":
        return Tensor(matmul(self._expr, as_expr(other)))

    def __rmatmul__(self, other: TensorLike) -> "Tensor":
        return Tensor(matmul(as_expr(other), self._expr))

    def __imatmul__(self, other: TensorLike) -> "Tensor":
        return self._update("matmul", matmul(self._expr, as_expr(other)))

    def __neg__(self) -> "Tensor":
        return Tensor(elementwise("negative", self._expr))

    def __pos__(self) -> "Tensor":
        return Tensor(self._expr)

    def __abs__(self) -> "Tensor":
        return Tensor(elementwise("abs", self._expr))

    def __invert__(self) -> "Tensor":
        return Tensor(elementwise("bitwise_invert", self._expr))

    @property
    def T(self) -> "Tensor":
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise InvalidArgumentError(f".T needs a matrix, not {self._expr.type}; use .mT")
        return self.mT

    @property
    def mT(self) -> "Tensor":
        """With the last two axes swapped."""
        if (rank := self.ndim) < 2:
            raise InvalidArgumentError(f".mT needs rank 2 or more, not {self._expr.type}")
        axes = (*range(rank - 2), rank - 1, rank - 2)
        return Tensor(record("permute_dims", (self._expr,), (("axes", axes),)))


class At:
    """A partial write. Duplicate indices accumulate; for `set` the last wins."""

    def __init__(self, expr: Expr, parts: tuple[Any, ...]) -> None:
        self._tensor, self._parts = expr, parts

    def __getitem__(self, key: Any) -> "At":
        return At(self._tensor, _parts(key))

    def _apply(self, mode: str, updates: TensorLike) -> Tensor:
        if isinstance(updates, list | tuple):
            updates = Tensor(as_expr(updates, self._tensor.type.dtype))
        return Tensor(indexing.scatter(self._tensor, self._parts, operand(updates), mode))

    def set(self, updates: TensorLike) -> Tensor:
        return self._apply("set", updates)

    def add(self, updates: TensorLike) -> Tensor:
        return self._apply("add", updates)

    def multiply(self, updates: TensorLike) -> Tensor:
        return self._apply("multiply", updates)

    def min(self, updates: TensorLike) -> Tensor:
        return self._apply("min", updates)

    def max(self, updates: TensorLike) -> Tensor:
        return self._apply("max", updates)


def placed(expr: Expr, session: Any) -> Tensor:
    """A tensor of `expr`, which joins `session` if one is given."""
    if session is None:
        return Tensor(expr)
    if not hasattr(session, "_device"):
        raise InvalidArgumentError(f"a device is a session, not {session!r:.60}")
    device = common_device([expr], session._device)
    if expr.device is not HOST:
        return Tensor(expr)
    # The expression may be shared with other tensors, which must stay free.
    if expr.depth:
        own = record("reshape", (expr,), (("shape", expr.type.shape),))
    else:
        own = value(expr.type, HOST, expr.data)
        own.op = expr.op
    own.device = device
    return Tensor(own)


def operand(x: TensorLike) -> Operand:
    """Like `as_expr`, but a Python number stays one, so that it can yield in promotion."""
    return x if type(x) in DEFAULTS else as_expr(x)


def as_expr(x: TensorLike, preferred: DType | None = None, *, copy: bool = True) -> Expr:
    """The expression behind anything that makes a tensor. See `from_host` for the options."""
    if isinstance(x, Tensor):
        return x._expr
    if isinstance(x, list | tuple) and _holds_tensor(x):
        return stack([operand(item) for item in x], 0)
    return from_host(x, preferred, copy=copy)


def _holds_tensor(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    if Tensor in kinds or kinds.isdisjoint((list, tuple)):
        return Tensor in kinds
    return any(isinstance(item, list | tuple) and _holds_tensor(item) for item in items)


def _parts(key: Any) -> tuple[Any, ...]:
    return tuple(map(_part, key)) if isinstance(key, tuple) else (_part(key),)


def _part(part: Any) -> Any:
    return part._expr if isinstance(part, Tensor) else part
