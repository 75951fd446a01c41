"""What a model's file can't say: which of its ports are state, and whether calls may be batched."""

import difflib
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.ports import Port
from tensord.ir.types import Shape, TensorType
from tensord_server.models.network import Network, State

# How Hugging Face's exporters name a key/value cache.
_PAST, _PRESENT = "past_key_values.", "present."


class _Pair(NamedTuple):
    output: str
    shape: Shape | None = None


class Manifest:
    """One that is well formed. Whether it suits a network shows when it is applied to one."""

    def __init__(self, name: str, document: dict[str, Any]) -> None:
        self._name = name
        self._table("the top level", document, ("batch", "signature", "state", "threads"))
        self.signature: str | None = document.get("signature")
        if not isinstance(self.signature, str | None):
            raise self._error(f"signature must be a string, not {self.signature!r}")
        # The most that one call may use. A tiny model loses more by waking threads than they save.
        self.threads: int | None = document.get("threads")
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise self._error(f"threads must be a positive integer, not {self.threads!r}")
        state = self._table("[state]", document.get("state", {}))
        self._pairs = {name: self._pair(name, entry) for name, entry in state.items()}
        self._axes: dict[str, Any] | None = None
        if "batch" in document:
            batch = self._table("[batch]", document["batch"], ("axes",))
            self._axes = self._table("batch.axes", batch.get("axes", {}))

    @classmethod
    def read(cls, path: Path) -> Self:
        """The manifest in a file, or an empty one if there is no such file."""
        try:
            return cls(path.name, tomllib.loads(path.read_text("utf-8-sig")))
        except FileNotFoundError:
            return cls(path.name, {})
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(f"{path.name} is not valid TOML: {error}") from None

    def state_of(self, network: Network) -> list[State]:
        """The file's own state, then the manifest's, then any key/value cache that is left."""
        inputs, outputs = _by_name(network.inputs), _by_name(network.outputs)
        state = list(network.state)
        for name, (output, shape) in self._pairs.items():
            self._check_name("input", name, inputs)
            self._check_name("output", output, outputs)
            for other in state:
                if name == other.input or output == other.output:
                    raise self._error(
                        f"cannot pair {name!r} with {output!r}:"
                        f" {other.input!r} is paired with {other.output!r} already"
                    )
            state.append(self._zeros(inputs[name], outputs[output], shape))
        fed, stored = {pair.input for pair in state}, {pair.output for pair in state}
        for past, present in _caches(network):
            if past.name not in fed and present.name not in stored:
                state.append(self._zeros(past, present, _empty_cache(past)))
        return state

    def batch_axes_of(self, network: Network, state: list[State]) -> dict[str, int]:
        if self._axes is None:
            return {}
        if network.hidden_state:
            raise self._error(f"a model with hidden state cannot batch: {network.hidden_state}")
        ports = [*network.inputs, *network.outputs]
        for name in self._axes:
            self._check_name("input or output", name, _by_name(ports))
        axes = {p.name: self._axis(p, self._axes[p.name]) for p in ports if p.name in self._axes}
        needed = [port.name for port in network.outputs] + [pair.input for pair in state]
        if missing := [name for name in needed if name not in axes]:
            raise self._error(
                f"batch.axes lacks {_listed(missing)}; every output and all state needs an axis"
            )
        if not any(port.name in axes for port in network.inputs):
            raise self._error("batch.axes names no input")
        for name, output, _ in state:
            if axes[name] != axes[output]:
                raise self._error(
                    f"{output!r} becomes {name!r}, so they need the same batch axis,"
                    f" not {axes[output]} and {axes[name]}"
                )
        return axes

    def _pair(self, name: str, entry: Any) -> _Pair:
        entry = self._table(f"[state.{name}]", entry, ("output", "shape"))
        if not isinstance(entry.get("output"), str):
            raise self._error(f'[state.{name}] needs output = "NAME", for its next value')
        shape = entry.get("shape")
        if shape is None:
            return _Pair(entry["output"])
        if not isinstance(shape, list) or any(type(n) is not int or n < 0 for n in shape):
            raise self._error(f"the shape of {name!r} must be a list of sizes, not {shape!r}")
        return _Pair(entry["output"], tuple(shape))

    def _zeros(self, port: Port, output: Port, shape: Shape | None) -> State:
        if not _can_feed(output, port):
            raise self._error(f"the output {output} cannot become the input {port}")
        if shape is None:
            shape = tuple(n for n in port.shape or () if isinstance(n, int))
            if shape != port.shape:
                raise self._error(f"{port} has open dimensions, so its [state] needs a shape")
        if not port.fits(TensorType(port.dtype, shape)):
            raise self._error(f"the shape {list(shape)} does not fit {port}")
        try:
            initial = np.zeros(shape, port.dtype)
        except (MemoryError, ValueError):
            raise self._error(f"the shape {list(shape)} of {port.name!r} is too large") from None
        if port.dtype == dtypes.string:
            initial.fill(b"")
        initial.flags.writeable = False
        return State(port.name, output.name, initial)

    def _axis(self, port: Port, axis: Any) -> int:
        if type(axis) is not int:
            raise self._error(f"the batch axis of {port.name!r} must be an integer, not {axis!r}")
        if port.shape is None:
            if axis < 0:
                raise self._error(f"{port} has an open rank, so its batch axis can't be {axis}")
            return axis
        if not -len(port.shape) <= axis < len(port.shape):
            raise self._error(f"{port} has no axis {axis}")
        if isinstance(port.shape[axis], int):
            raise self._error(f"axis {axis} of {port} has a fixed size, so it cannot batch")
        return axis % len(port.shape)

    def _table(self, where: str, table: Any, keys: Collection[str] = ()) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise self._error(f"{where} must be a table, not {table!r}")
        for key, value in table.items():
            if keys and key not in keys:
                is_dotted = isinstance(value, dict) and where.startswith("[state.")
                hint = '; quote a name with dots, as in [state."a.b"]' if is_dotted else ""
                raise self._error(f"{where} takes {_listed(keys)}, not {key!r}{hint}")
        return table

    def _check_name(self, kind: str, name: str, names: Collection[str]) -> None:
        if name not in names:
            # The likeliest first, as a language model has hundreds.
            ranked = difflib.get_close_matches(name, names, len(names) or 1, cutoff=0)
            raise self._error(f"the model has no {kind} {name!r}; it has {_listed(ranked)}")

    def _error(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._name}: {problem}")


def _caches(network: Network) -> Iterator[tuple[Port, Port]]:
    outputs = _by_name(network.outputs)
    for port in network.inputs:
        present = outputs.get(_PRESENT + port.name.removeprefix(_PAST))
        # A decoder gives its encoder's keys and values on the first step, and placeholders after.
        if port.name.startswith(_PAST) and present and ".encoder." not in port.name:
            yield port, present


def _empty_cache(port: Port) -> Shape | None:
    """A batch of one with no past, unless it is unclear which axis is the past."""
    if not port.shape or sum(not isinstance(n, int) for n in port.shape[1:]) > 1:
        return None
    return tuple(n if isinstance(n, int) else int(axis == 0) for axis, n in enumerate(port.shape))


def _can_feed(output: Port, port: Port) -> bool:
    if output.shape is None or port.shape is None or output.dtype != port.dtype:
        return output.dtype == port.dtype
    return len(output.shape) == len(port.shape) and all(
        given == wanted
        for given, wanted in zip(output.shape, port.shape, strict=True)
        if isinstance(given, int) and isinstance(wanted, int)
    )


def _by_name(ports: list[Port]) -> dict[str, Port]:
    return {port.name: port for port in ports}


def _listed(names: Collection[str], limit: int = 12) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(map(repr, list(names)[:limit])) or "none") + more
