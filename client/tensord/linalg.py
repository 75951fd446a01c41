"""Linear algebra, as the Array API standard's `linalg` extension has it."""

from tensord.array.linalg import *  # noqa: F403
from tensord.array.linalg import __all__ as __all__
