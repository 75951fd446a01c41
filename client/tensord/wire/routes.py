"""Routing keys, by which a proxy keeps a session's calls on one replica."""

import re
import zlib

HEADER = "tensord-route"
# Names share keys, which bounds the streams of a client with very many sessions.
_NAME_KEYS = 1024
KEY = re.compile(r"[\w-]{1,64}", re.ASCII)
_ID = re.compile(rf"({KEY.pattern})\.[0-9a-f]{{24}}", re.ASCII)
_NAME_KEY = re.compile("n[0-9]+")


def key_of(reference: str) -> str:
    """For a session's name, or for its id, which on a replica starts with its key."""
    if match := _ID.fullmatch(reference):
        return match[1]
    return f"n{zlib.crc32(reference.encode(errors='replace')) % _NAME_KEYS}"


def is_for_names(key: str) -> bool:
    """Any replica can serve such a key. Others stand for what one replica has in memory."""
    return _NAME_KEY.fullmatch(key) is not None
