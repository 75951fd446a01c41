"""How ops are recorded, per thread and per task."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Options(NamedTuple):
    lazy: bool = True
    promote_constants: bool = True


OPTIONS = ContextVar("tensord.options", default=Options())  # noqa: B039 (it is immutable)


@contextlib.contextmanager
def options(*, lazy: bool | None = None, promote_constants: bool | None = None) -> Iterator[None]:
    """Changes the options that are given, for this thread or task.

    With `lazy=False` each op is computed at once. With `promote_constants=False` a Python number
    stays embedded in its program even if it changes from run to run.
    """
    now = OPTIONS.get()
    token = OPTIONS.set(
        Options(
            now.lazy if lazy is None else lazy,
            now.promote_constants if promote_constants is None else promote_constants,
        )
    )
    try:
        yield
    finally:
        OPTIONS.reset(token)
