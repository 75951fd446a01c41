"""Bearer tokens."""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensord.ir.errors import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError


class Caller(NamedTuple):
    tenant: str
    is_admin: bool
    # What the log calls its request, or its stream.
    request_id: str = ""

    def check_admin(self, action: str) -> None:
        if not self.is_admin:
            raise PermissionDeniedError(f"only a token marked `admin` may {action}")


_ANYONE = Caller("", is_admin=True)


class Tokens:
    """With None, every caller is the unnamed tenant, and an administrator."""

    def __init__(self, callers: Mapping[bytes, Caller] | None) -> None:
        self._callers = callers

    def find(self, authorization: str) -> Caller | None:
        """Who sends this as the header `authorization`."""
        if self._callers is None:
            return _ANYONE
        scheme, _, token = authorization.partition(" ")
        return self._callers.get(_digest(token.strip())) if scheme.lower() == "bearer" else None

    def admit(self, authorization: str) -> Caller:
        if (caller := self.find(authorization)) is not None:
            return caller
        if authorization.lower().startswith("bearer"):
            raise UnauthenticatedError("the token is not one that this server accepts")
        raise UnauthenticatedError(
            "this server needs a token: set TENSORD_TOKEN, or send `authorization: Bearer ...`"
        )


def _digest(token: str) -> bytes:
    # Looking up a digest takes a time that tells nothing about the token.
    return hashlib.sha256(token.encode()).digest()


def parse_tokens(path: Path, content: bytes, before: bytes = b"") -> Tokens:
    """`before` is what the file held when it was last loaded. No error quotes either."""
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise InvalidArgumentError(f"cannot read the token file {path}: save it as UTF-8") from None
    callers: dict[bytes, Caller] = {}
    for number, line in enumerate(lines, 1):
        if not (words := _words(line)):
            continue
        token, *rest = words
        if is_admin := bool(rest) and rest[-1].lower() == "admin":
            rest.pop()
        if len(rest) > 1 or not (token.isascii() and "".join(words).isprintable()):
            raise InvalidArgumentError(
                f"{path}, line {number}: expected an ASCII token, then maybe a tenant and `admin`"
            )
        caller = Caller(rest[0] if rest else "", is_admin)
        if callers.setdefault(_digest(token), caller).tenant != caller.tenant:
            raise InvalidArgumentError(f"{path}, line {number}: the token has another tenant above")
    if not callers:
        raise InvalidArgumentError(f"the token file {path} holds no token")
    if not content.endswith((b"\n", b"\r")) and _is_cut(lines[-1], before):
        raise InvalidArgumentError(
            f"{path}, line {len(lines)}: it looks half written; if it is whole, add a line end"
        )
    return Tokens(callers)


def _words(line: str) -> list[str]:
    return list(itertools.takewhile(lambda word: not word.startswith("#"), line.split()))


def _is_cut(line: str, before: bytes) -> bool:
    """Whether it is the start of an old line. That would shorten a token, or change its tenant."""
    new = " ".join(_words(line)).lower()
    old = [" ".join(_words(x)).lower() for x in before.decode("utf-8-sig").splitlines()]
    if not new or new in old or f"{new} admin" in old:
        return False
    return any(whole.startswith(new) for whole in old)
