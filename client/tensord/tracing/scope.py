"""A device with variables: a session, or the stand-in for one while a function is traced."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tensord.array.expr import READ, Device, Expr
from tensord.array.tensor import Tensor
from tensord.array.variants import UNSET, Value, add_n, flatten, unflatten
from tensord.ir.dtypes import DEFAULTS
from tensord.ir.errors import UninitializedVariableError
from tensord.ir.types import Name, Type, leaves


class Scope(Device, ABC):
    @abstractmethod
    def read(self, name: Name) -> Value: ...

    @abstractmethod
    def write(self, values: Mapping[Name, Value], temporary: Expr | None = None) -> None:
        """Assigns all at once. See `Tracer.trace` for `temporary`."""

    @abstractmethod
    def delete(self, names: Sequence[Name]) -> None: ...

    @abstractmethod
    def contains(self, name: Name) -> bool: ...

    @abstractmethod
    def names(self) -> list[Name]: ...

    @abstractmethod
    def setdefault(self, name: Name, default: Value) -> None: ...

    @abstractmethod
    def accumulate(self, name: Name, addend: Value) -> None: ...

    def _new_reads(self, name: Name, type_: Type) -> list[Expr]:
        exprs = [Expr(READ, leaf, self) for leaf in leaves(type_)]
        for position, expr in enumerate(exprs):
            expr.source = (name, type_, position)
        return exprs


def variable_value(name: Name, type_: Type, exprs: Sequence[Expr]) -> Value:
    return unflatten(type_, (Tensor(expr, name) for expr in exprs))


def accumulated(total: Value, addend: Value) -> Value:
    """`total + addend`, strictly, except that Python numbers take the total's dtype."""
    type_, exprs = flatten(addend, None if total is UNSET else flatten(total)[0])
    return add_n([total, unflatten(type_, map(Tensor, exprs))])


def takes_variable_dtype(value: Value) -> bool:
    """Whether what is stored for `value` depends on the variable's present dtype."""
    if isinstance(value, Mapping):
        return any(map(takes_variable_dtype, value.values()))
    if isinstance(value, Tensor):
        return value._expr.weak
    return type(value) in DEFAULTS or isinstance(value, list | tuple | range)


def uninitialized(name: Name) -> UninitializedVariableError:
    return UninitializedVariableError(f"variable {name!r} is unset; assign it first")
