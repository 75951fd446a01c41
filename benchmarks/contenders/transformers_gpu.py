"""Eager Transformers on a GPU."""

from contextlib import nullcontext
from functools import partial

from benchmarks.contenders.transformers import decoding as decoding

serve = partial(nullcontext, "cuda")
