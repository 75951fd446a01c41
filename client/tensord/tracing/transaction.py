"""Records what code does to a session, without doing it, to make a program that does."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from tensord.array.expr import CURRENT, HOST, PARAMETER, Expr, WeakExpr, common_device, mixing_error
from tensord.array.promotion import astype
from tensord.array.variants import UNSET, Value, flatten
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.graph import Program
from tensord.ir.types import Name, TensorType, Type, check_assignable
from tensord.tracing.linearize import build_graph, pending_ops
from tensord.tracing.scope import (
    Scope,
    accumulated,
    takes_variable_dtype,
    uninitialized,
    variable_value,
)


class Transaction(Scope):
    """Whatever the code learns of the session becomes an assumption of the program."""

    is_tracing = True

    def __init__(self, types: Mapping[Name, Type], real: Scope | None = None) -> None:
        super().__init__()
        # The session that is being stood in for, and whether the code has used it by name rather
        # than through an argument. If so, the program is valid for no other.
        self.real = real
        self.is_captured = False
        self._types = types
        self._parameters: list[Expr] = []
        self._reads: dict[Name, tuple[Type, list[Expr]]] = {}
        self._writes: dict[Name, tuple[Type, list[Expr]]] = {}
        self._deletes: dict[Name, None] = {}
        self._absent: dict[Name, None] = {}
        self._listing: tuple[Name, ...] | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def parameter(self, type_: TensorType, *, weak: bool = False) -> Expr:
        self._parameters.append((WeakExpr if weak else Expr)(PARAMETER, type_, self))
        return self._parameters[-1]

    def program(self, results: Sequence[Expr], name: str = "", *, pure: bool = False) -> Program:
        """The program for all that was recorded, or if `pure`, for the results alone."""
        changed = {
            variable: new
            for variable, new in self._writes.items()
            if not pure and (variable in self._deletes or new != self._reads.get(variable))
        }
        outputs = [*(expr for _, exprs in changed.values() for expr in exprs), *results]
        ops = pending_ops(outputs)
        common_device([*outputs, *(operand for op in ops for operand in op.operands)], self)
        inputs = [*(expr for _, exprs in self._reads.values() for expr in exprs), *self._parameters]
        numbers = {expr: number for number, expr in enumerate(inputs)}
        return Program(
            build_graph([expr.type for expr in inputs], numbers, ops, outputs),
            {variable: type_ for variable, (type_, _) in self._reads.items()},
            {variable: type_ for variable, (type_, _) in changed.items()},
            () if pure else tuple(self._deletes),
            tuple(self._absent),
            self._listing,
            name,
        )

    def _look(self, name: Name) -> tuple[Type, list[Expr]] | None:
        if name in self._writes or name in self._deletes:
            return self._writes.get(name)
        if name not in self._types:
            self._absent[name] = None
        elif name not in self._reads:
            self._reads[name] = self._types[name], self._new_reads(name, self._types[name])
        return self._reads.get(name)

    def _type_of(self, name: Name) -> Type | None:
        """Unlike `_look`, this adds no assumption."""
        if name in self._writes:
            return self._writes[name][0]
        return None if name in self._deletes else self._types.get(name)

    def read(self, name: Name) -> Value:
        if (found := self._look(name)) is None:
            raise uninitialized(name)
        return variable_value(name, *found)

    def write(self, values: Mapping[Name, Value], temporary: Expr | None = None) -> None:
        writes = {}
        for name, value in values.items():
            if takes_variable_dtype(value):
                self._look(name)
            old = self._type_of(name)
            type_, exprs = writes[name] = flatten(value, old)
            if old is not None:
                check_assignable(name, old, type_)
            for position, expr in enumerate(exprs):
                if expr.device is not self and expr.device is not HOST:
                    raise mixing_error(self, expr.device)
                exprs[position] = astype(expr, expr.type.dtype)  # A stored number no longer yields.
        self._writes |= writes

    def delete(self, names: Sequence[Name]) -> None:
        for name in names:
            if self._look(name) is None:
                raise uninitialized(name)
            self._writes.pop(name, None)
            # The write that is dropped here may have hidden the variable from `_look`.
            if name not in self._deletes and self._look(name) is not None:
                self._deletes[name] = None

    def contains(self, name: Name) -> bool:
        return self._look(name) is not None

    def names(self) -> list[Name]:
        self._listing = tuple(self._types)
        kept = [name for name in self._types if name not in self._deletes]
        return list(dict.fromkeys([*kept, *self._writes]))

    def setdefault(self, name: Name, default: Value) -> None:
        if not self.contains(name):
            self.write({name: default})

    def accumulate(self, name: Name, addend: Value) -> None:
        self.write({name: accumulated(self.read(name) if self.contains(name) else UNSET, addend)})

    def compute_early(self, expr: Expr) -> None:
        pass

    def compute(self, exprs: object) -> NoReturn:
        raise InvalidArgumentError(
            "a value cannot be fetched while a td.function is traced; return it, "
            "use td.where for a condition, or make the argument static"
        )

    fetch = read_now = compute  # type: ignore[assignment]
