"""A session as a mapping from names to values."""

import copy
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any, Self

from tensord.array import catalog
from tensord.array.expr import CURRENT
from tensord.array.tensor import Tensor
from tensord.array.variants import Optional, Value, Variant, as_name, flatten
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Name
from tensord.tracing.backend import SMALL_BYTES
from tensord.tracing.body import Body
from tensord.tracing.scope import Scope
from tensord.tracing.transaction import Transaction


class _Probe:
    references = 0

    def __setitem__(self, name: object, value: object) -> None:
        _Probe.references = sys.getrefcount(value)


# How many references a value has inside `__setitem__` if only the statement itself holds it.
_Probe()[0] = object()


class Variables(MutableMapping[Name, Value]):
    _scope: Scope

    @property
    def _device(self) -> Scope:
        """Its own scope, or while a function is traced, that function's."""
        current = CURRENT.get()
        if type(current) is Body:
            current = current.outside
        if type(current) is not Transaction or current is self._scope:
            return self._scope
        if current.real is not self._scope:
            raise InvalidArgumentError(
                f"a td.function runs in one session, {current.session}, so it cannot use {self}"
            )
        current.is_captured = True
        return current

    @property
    def _writable(self) -> Scope:
        if CURRENT.get().nesting:
            raise InvalidArgumentError(
                "a variable cannot be written inside cond, scan, while_loop or grad; "
                "return its new value, and assign that"
            )
        return self._device

    def _standing_in(self, transaction: Transaction) -> Self:
        """This session as a traced function sees it."""
        view = transaction.session = copy.copy(self)
        view._scope = transaction
        return view

    def __getitem__(self, name: Name) -> Value:
        """A lazy read, which happens before any later write through this session."""
        return self._device.read(as_name(name))

    def __setitem__(self, name: Name, value: Value) -> None:
        # A tensor that is held keeps its value, so the server would have to keep it beside the
        # variable, and the next partial write from any client would copy the whole of it. Spare
        # that for the usual statement, whose right-hand side nobody can hold.
        is_temporary = sys.getrefcount(value) <= _Probe.references and type(value) is Tensor
        name, scope = as_name(name), self._writable
        if not (is_temporary and value._expr.device.held.get(value._expr) == 1):
            scope.write({name: value})
            return
        scope.write({name: value}, value._expr)
        # In case the count misled: the tensor must not run again on the changed variables.
        value._rebind(scope.read(name)._expr)

    def __delitem__(self, name: Name) -> None:
        self._writable.delete([as_name(name)])

    def __contains__(self, name: object) -> bool:
        return self._device.contains(as_name(name))

    def __iter__(self) -> Iterator[Name]:
        return iter(self._device.names())

    def __len__(self) -> int:
        return len(self._device.names())

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def update(self, other: Any = (), /, **values: Value) -> None:
        """Assigns several variables in one transaction. Another session's are shared."""
        merged = dict(other.items() if isinstance(other, Variables) else other, **values)
        self._writable.write({as_name(name): value for name, value in merged.items()})

    def setdefault(self, name: Name, default: Value = None) -> Value:
        """Assigns the variable if it is unset, atomically, and returns a lazy read of it."""
        self._writable.setdefault(as_name(name), default)
        return self[name]

    def clear(self) -> None:
        self._writable.delete(self._device.names())

    def accumulate(self, name: Name, value: Value) -> None:
        """Adds into a variable, with no broadcasting or promotion. An unset one counts as zero."""
        self._writable.accumulate(as_name(name), value)

    def run(self, op: str, /, *operands: Value, **attributes: Any) -> Value:
        """Runs one op now: any function of the namespace or of `nn`, by its name."""
        scope = self._device
        if CURRENT.get().nesting:
            return catalog.apply(op, operands, attributes)
        token = CURRENT.set(scope)
        try:
            result = catalog.apply(op, operands, attributes)
        finally:
            CURRENT.reset(token)
        if not isinstance(scope, Transaction):
            _, exprs = flatten(Optional(*result) if isinstance(result, tuple) else result)
            is_small = sum(expr.type.nbytes for expr in exprs) <= SMALL_BYTES
            (scope.fetch if is_small else scope.compute)(exprs)
            # The results belong to this session, but an operand that passes through stays free.
            given = Optional(*[x for x in operands if isinstance(x, Tensor | Variant)])
            for expr in set(exprs).difference(flatten(given)[1]):
                expr.device = scope
        return result
