"""The choices behind an input."""

import io
import math
import random

from tensord.ir.dtypes import BY_NAME, KINDS

# Around each width that a size or an index could be narrowed to.
HUGE = [2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**53 + 1, 2**61, 2**62, 2**63 - 1]
LARGE = [31, 32, 33, 127, 128, 255, 256, 257, 4096, 2**15, 2**16, 2**24]
_SMALL = [0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5]
_FLOATS = [0.0, -0.0, 0.5, -1.0, 2.0, 1e-45, 3e10, 1e308, math.inf, -math.inf, math.nan]
_TEXTS = [
    *("", " ", "\0", "a\nb", "\x1b[2J", "é\U0001f600", "x" * 1025, "é" * 5000),
    *("#", "#7", "##7", "#-0", "# 7", "#1_0", "#" + "9" * 5000, "#٣"),
    *("../a", "a/b", "%s%n", "{}", "{0.x}", "'; --", "...", "?", "float32", "O", "V8"),
]


class Dice(random.Random):
    def chance(self, probability):
        # So that a fuzzer's zeros give the plain case.
        return self.random() > 1 - probability

    def few(self, most=3):
        return range(self.randint(0, most))

    def size(self, hostility=0.1):
        if not self.chance(hostility):
            return self.choice(_SMALL)
        return self.choice(HUGE if self.chance(0.5) else LARGE)

    def shape(self, rank=None, hostility=0.1):
        if rank is None:
            if self.chance(0.02):
                return tuple(self.choice([0, 2, *[1] * 14]) for _ in range(self.randint(28, 32)))
            rank = self.randint(0, 3)
        return tuple(self.size(hostility) for _ in range(rank))

    def integer(self):
        size = self.size(0.4)
        return -size - self.randint(0, 1) if self.chance(0.3) else size

    def real(self):
        return self.choice(_FLOATS)

    def text(self, *plausible):
        return self.choice(plausible if plausible and not self.chance(0.1) else _TEXTS)

    def dtype(self, kinds="biufcs"):
        kind = self.choice(kinds)
        return self.choice([dtype for dtype in BY_NAME.values() if KINDS[dtype] == kind])

    def garbled(self, data):
        """With some bytes replaced, inserted or removed."""
        start = self.randint(0, len(data))
        return (
            data[:start] + self.randbytes(self.randint(0, 2)) + data[start + self.randint(0, 2) :]
        )


class LoadedDice(Dice):
    """Takes its choices from a coverage-guided fuzzer's bytes, and then from zeros."""

    def __init__(self, data):
        self._read = io.BytesIO(data).read

    def random(self):
        return int.from_bytes(self._read(1)) / 256

    def getrandbits(self, count):
        return int.from_bytes(self._read((count + 7) // 8), "little") % (1 << count)

    def sample(self, population, count):
        # The inherited one may draw until it has enough distinct items, which zeros never give.
        self.shuffle(shuffled := list(population))
        return shuffled[:count]
