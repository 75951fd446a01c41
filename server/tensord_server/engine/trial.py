"""Picks the faster tier for a signature by timing real calls. No step ever runs twice."""

from typing import Literal, TypeAlias

Tier: TypeAlias = Literal["interpreter", "compiled"]

# Each tier runs this many calls in a row, since the first ones pay for moving the variables.
_CALLS = 8
# A tier that is this many times slower than the other gets no more calls.
_CLEAR_LEAD = 3.0


class Trial:
    def __init__(self) -> None:
        self._times: dict[Tier, list[float]] = {"interpreter": [], "compiled": []}
        # The interpreter's best time before there was an executable. A compile may have been
        # competing with it for the processor, so it settles only a clear case.
        self._before = float("inf")
        self.is_running = False
        self.is_decided = False
        self.favourite: Tier = "compiled"

    def next_tier(self) -> Tier:
        """The tier for a call, once there is an executable."""
        if self.is_decided:
            return self.favourite
        self.is_running = True
        return "compiled" if len(self._times["compiled"]) < _CALLS else "interpreter"

    def record(self, tier: Tier, seconds: float) -> None:
        if not self.is_running:
            if tier == "interpreter":
                self._before = min(self._before, seconds)
            return
        self._times[tier].append(seconds)
        interpreted, compiled = self._times["interpreter"], self._times["compiled"]
        if len(compiled) < 3:
            return
        if len(interpreted) >= _CALLS:
            self._decide(
                "compiled" if _typical(compiled) <= _typical(interpreted) else "interpreter"
            )
        elif min(compiled) > _CLEAR_LEAD * self._before and len(compiled) >= _CALLS // 2:
            self._decide("interpreter")
        elif len(interpreted) >= 2 and min(interpreted) > _CLEAR_LEAD * _typical(compiled):
            self._decide("compiled")

    def _decide(self, tier: Tier) -> None:
        self.favourite, self.is_running, self.is_decided = tier, False, True


def _typical(times: list[float]) -> float:
    # Noise only ever adds time, so lean to the quicker calls.
    return sorted(times)[len(times) // 3]
