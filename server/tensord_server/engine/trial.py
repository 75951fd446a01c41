"""Picks the faster of two tiers by timing real calls. No step ever runs twice."""

from typing import Literal, TypeAlias

Tier: TypeAlias = Literal["interpreter", "compiled", "unbatched", "batched"]

# Each tier runs this many calls in a row, since the first ones pay for moving the variables.
_CALLS = 8
# A tier that is this many times slower than the other gets no more calls.
_CLEAR_LEAD = 3.0


class Trial:
    def __init__(
        self, incumbent: Tier = "interpreter", challenger: Tier = "compiled", lead: float = 1
    ) -> None:
        """The challenger wins if it is `lead` times as fast."""
        self._incumbent, self._challenger, self._lead = incumbent, challenger, lead
        self._times: dict[Tier, list[float]] = {incumbent: [], challenger: []}
        # The incumbent's best time before there was an executable. A compile may have been
        # competing with it for the processor, so it settles only a clear case.
        self._before = float("inf")
        self.is_running = False
        self.is_decided = False
        self.favourite = challenger
        # How many times faster the challenger is, once both have been timed.
        self.speedup = 0.0

    def next_tier(self) -> Tier:
        """The tier for a call, once there is an executable."""
        if self.is_decided:
            return self.favourite
        self.is_running = True
        return self._challenger if len(self._times[self._challenger]) < _CALLS else self._incumbent

    def record(self, tier: Tier, seconds: float) -> None:
        if not self.is_running:
            if tier == self._incumbent:
                self._before = min(self._before, seconds)
            return
        self._times[tier].append(seconds)
        old, new = self._times[self._incumbent], self._times[self._challenger]
        if len(new) < 3:
            return
        if len(old) >= _CALLS or (len(old) >= 2 and min(old) > _CLEAR_LEAD * _typical(new)):
            self.speedup = _typical(old) / _typical(new)
            self.decide(self._challenger if self.speedup >= self._lead else self._incumbent)
        elif min(new) > _CLEAR_LEAD * self._before and len(new) >= _CALLS // 2:
            self.decide(self._incumbent)

    def decide(self, tier: Tier) -> None:
        self.favourite, self.is_running, self.is_decided = tier, False, True


def _typical(times: list[float]) -> float:
    # Noise only ever adds time, so lean to the quicker calls.
    return sorted(times)[len(times) // 3]
