"""Einstein summation, as matrix products of two operands at a time."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensord.array import promotion, reductions
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype
from tensord.array.linalg import diagonal
from tensord.array.manipulation import moveaxis, permute_dims, reshape, squeeze
from tensord.array.tensor import Tensor, TensorLike
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import broadcast
from tensord.ir.types import MAX_RANK

# Choosing the order takes time that grows with the cube of this.
_MAX_OPERANDS = 32
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# Labels for the axes that an ellipsis stands for, aligned on the right as in broadcasting.
_UNNAMED = "".join(map(chr, range(MAX_RANK)))


class _Term(NamedTuple):
    tensor: Tensor
    # One character for each axis.
    labels: str

    def arranged(self, *groups: str) -> Tensor:
        """With its axes in this order, and each group merged into one."""
        moved = permute_dims(self.tensor, [self.labels.index(label) for label in "".join(groups)])
        return reshape(moved, [math.prod(self.sizes(group)) for group in groups])

    def sizes(self, labels: str) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]


@takes_blame
def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """Sums products as NumPy's does, taking first the pair with the smallest result."""
    if not 0 < len(operands) <= _MAX_OPERANDS:
        raise InvalidArgumentError(f"takes 1 to {_MAX_OPERANDS} operands, not {len(operands)}")
    tensors = [asarray(x) for x in operands]
    dtype = promotion.result_dtype(x._expr for x in tensors)
    inputs, output = _parse(subscripts, [x.ndim for x in tensors])
    terms = [_diagonals(astype(x, dtype), t) for x, t in zip(tensors, inputs, strict=True)]
    sizes = _sizes(terms)
    terms = [_without_stretched_axes(term, sizes) for term in terms]
    while len(terms) > 1:
        a, b = _cheapest_pair(terms, output, sizes)
        rest = [term for term in terms if term is not a and term is not b]
        terms = [_contracted(a, b, output + "".join(term.labels for term in rest)), *rest]
    return _summed(terms[0], output).arranged(*output)


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    if not isinstance(subscripts, str):
        raise InvalidArgumentError(f"subscripts are a string, not {subscripts!r:.60}")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise InvalidArgumentError(f"{subscripts!r:.60} does not take {len(ranks)} operands")
    inputs = [_expand(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    counts = Counter("".join(inputs))
    unnamed = _among(_UNNAMED, counts)
    if not arrow:
        return inputs, unnamed + "".join(sorted(filter(str.isalpha, _once(counts))))
    output = _expand(right, len(right.replace("...", "")) + len(unnamed))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise InvalidArgumentError(f"the output {right!r} repeats a label or has a new one")
    return inputs, output


def _once(counts: Counter[str]) -> list[str]:
    return [label for label, count in counts.items() if count == 1]


def _expand(term: str, rank: int) -> str:
    if len(term) > MAX_RANK + len("...") or not (match := _TERM.fullmatch(term)):
        raise InvalidArgumentError(f"{term!r:.60} is not letters with at most one '...'")
    before, ellipsis, after = match.groups()
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise InvalidArgumentError(f"{term!r} does not fit rank {rank}")
    return before + _UNNAMED[MAX_RANK - unnamed :] + after


def _among(labels: Iterable[str], others: Collection[str]) -> str:
    return "".join(label for label in labels if label in others)


def _except(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _diagonals(x: Tensor, labels: str) -> _Term:
    """The term with each label once."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            x = moveaxis(x, (labels.index(label), labels.rindex(label)), (-2, -1))
            if x.shape[-2] != x.shape[-1]:
                raise InvalidArgumentError(f"{label!r} is both {x.shape[-2]} and {x.shape[-1]}")
            before, _, after = labels.replace(label, "", 1).rpartition(label)
            x, labels = diagonal(x), before + after + label
    return _Term(x, labels)


def _sizes(terms: Sequence[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
    return sizes


def _without_stretched_axes(term: _Term, sizes: dict[str, int]) -> _Term:
    axes = [i for i, label in enumerate(term.labels) if term.tensor.shape[i] != sizes[label]]
    stretched = "".join(term.labels[i] for i in axes)
    return _Term(squeeze(term.tensor, axes), _except(term.labels, stretched))


def _cheapest_pair(terms: Sequence[_Term], output: str, sizes: dict[str, int]) -> Sequence[_Term]:
    uses = Counter(output + "".join(term.labels for term in terms))

    def result_size(pair: Sequence[_Term]) -> int:
        own = Counter(pair[0].labels + pair[1].labels)
        return math.prod(sizes[label] for label in own if uses[label] > own[label])

    return min(itertools.combinations(terms, 2), key=result_size)


def _summed(term: _Term, kept: str) -> _Term:
    x, axes = term.tensor, [i for i, label in enumerate(term.labels) if label not in kept]
    if axes and x.dtype == dtypes.bool_:
        x = reductions.any(x, axis=axes)
    elif axes:
        x = reductions.sum(x, axis=axes, dtype=x.dtype)
    return _Term(x, _among(term.labels, kept))


def _contracted(a: _Term, b: _Term, kept: str) -> _Term:
    a, b = _summed(a, kept + b.labels), _summed(b, kept + a.labels)
    shared = _among(a.labels, b.labels)
    batch, inner = _among(shared, kept), _except(shared, kept)
    rows, columns = _except(a.labels, shared), _except(b.labels, shared)
    # A stack of one would keep the libraries off their fastest product.
    stack = [batch] if batch else []
    left, right = a.arranged(*stack, rows, inner), b.arranged(*stack, inner, columns)
    product = left @ right if inner else left * right
    return _Term(reshape(product, a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)
