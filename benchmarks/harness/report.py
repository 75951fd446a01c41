"""Results, their targets, and the Markdown table that shows them."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

HEADER = "| Row | Measure | Figure | Target | Verdict | From |\n|---|---|--:|---|---|---|"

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

    def markdown(self, row: str) -> str:
        target = verdict = ""
        if self.target:
            target = f"{self.target.relation} {self.target.bound:g}{self.unit}"
            verdict = "met" if self.target.met_by(self.figure) else "**missed**"
        cells = row, self.measure, f"{self.figure:,.2f}{self.unit}", target, verdict, self.source
        return f"| {' | '.join(cells)} |"


def ratio(
    times: Mapping[str, float], numerator: str, denominator: str, target: Target | None = None
) -> Result:
    """How many times as long one case takes as another."""
    above, below = times[numerator], times[denominator]
    source = f"{duration(above)} / {duration(below)}"
    return Result(f"{numerator} / {denominator}", above / below, target, source)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"
