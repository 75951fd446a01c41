"""Each row's checksum covers its key too, so that a row in the wrong place counts as damaged."""

import zlib
from typing import Any


def checksum(data: Any, *key: object) -> int:
    return zlib.crc32(data, zlib.crc32(repr(key).encode()))
