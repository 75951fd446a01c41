"""Fourier transforms, as the Array API standard's `fft` extension has them."""

from tensord.array.fft import *  # noqa: F403
from tensord.array.fft import __all__ as __all__
