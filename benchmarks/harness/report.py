"""Results, their targets, and the Markdown table that shows them."""

import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

# With fewer, the 99th percentile would be little more than the slowest call.
MIN_SAMPLES_FOR_TAIL = 300

RELATIONS = {
    "over": operator.gt,
    "at least": operator.ge,
    "at most": operator.le,
    "under": operator.lt,
}


@dataclass(frozen=True)
class Target:
    relation: Literal["over", "at least", "at most", "under"]
    bound: float

    def met_by(self, figure: float) -> bool:
        return RELATIONS[self.relation](figure, self.bound)


@dataclass(frozen=True)
class Result:
    measure: str
    figure: float
    target: Target | None = None
    source: str = ""
    unit: str = "x"

    def shown(self) -> str:
        """The figure, marked if it misses its target."""
        digits = 0 if abs(self.figure) >= 100 else 1 if abs(self.figure) >= 10 else 2
        text = f"{self.figure:,.{digits}f}{self.unit}"
        return (
            f"**{text}, missed**" if self.target and not self.target.met_by(self.figure) else text
        )

    def aim(self) -> str:
        return f"{self.target.relation} {self.target.bound:g}{self.unit}" if self.target else ""


@dataclass(frozen=True)
class Skipped:
    measure: str
    why: str


class Latency(NamedTuple):
    median: float
    # The 99th percentile, if there are enough samples to tell.
    tail: float | None
    samples: int

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        has_tail = len(times) >= MIN_SAMPLES_FOR_TAIL
        tail = statistics.quantiles(times, n=100, method="inclusive")[-1] if has_tail else None
        return cls(statistics.median(times), tail, len(times))

    def figures(self) -> str:
        return duration(self.median) + (f" / {duration(self.tail)}" if self.tail else "")

    def __str__(self) -> str:
        tail = f", 99th percentile {duration(self.tail)}" if self.tail else ""
        return f"{duration(self.median)} ({self.samples:,} calls{tail})"


def table(header: Sequence[str], alignments: str, lines: Iterable[Sequence[str]]) -> str:
    """Markdown, with an `l` or an `r` in `alignments` for each column."""
    rule = [{"l": "---", "r": "--:"}[alignment] for alignment in alignments]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def results_table(rows: Mapping[str, Sequence[Result | Skipped]]) -> str:
    def cells(result: Result | Skipped) -> Sequence[str]:
        if isinstance(result, Skipped):
            return result.measure, "skipped", "", result.why
        return result.measure, result.shown(), result.aim(), result.source

    lines = [
        ["" if position else f"`{row}`", *cells(result)]
        for row, results in rows.items()
        for position, result in enumerate(results)
    ]
    return table(["Row", "Measure", "Figure", "Target", "From"], "llrll", lines)


def ratio(
    times: Mapping[str, float], numerator: str, denominator: str, target: Target | None = None
) -> Result:
    """How many times as long one case takes as another."""
    above, below = times[numerator], times[denominator]
    source = f"{duration(above)} / {duration(below)}"
    return Result(f"{numerator} / {denominator}", above / below, target, source)


def rate_ratio(
    rates: Mapping[str, float], ours: str, other: str, things: str, target: Target | None = None
) -> Result:
    source = f"{rates[ours]:,.0f} / {rates[other]:,.0f} {things} a second"
    return Result(f"Rate of {ours} / {other}", rates[ours] / rates[other], target, source)


def duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e6:,.0f} µs" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"
