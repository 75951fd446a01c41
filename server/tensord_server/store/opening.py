"""Picks the kind of store."""

import importlib.util
from pathlib import Path

from tensord.ir.errors import FailedPreconditionError
from tensord_server.store.local import LocalStore
from tensord_server.store.store import Store

FILE_NAME = "store.db"


def open_store(folder: Path, url: str | None) -> Store:
    if not url:
        return LocalStore(folder / FILE_NAME)
    check_driver()
    from tensord_server.store.shared import SharedStore

    return SharedStore(url)


def check_driver() -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise FailedPreconditionError("PostgreSQL needs `pip install 'tensord[postgres]'`")
