"""Bearer tokens."""

import hashlib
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
    """With no file, every caller is the unnamed tenant, and an administrator."""

    def __init__(self, path: Path | None) -> None:
        self._callers = None if path is None else _read(path)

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


def _read(path: Path) -> dict[bytes, Caller]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot read the token file {path}: {error}") from None
    callers: dict[bytes, Caller] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        token, *rest = line.split()
        if is_admin := bool(rest) and rest[-1].lower() == "admin":
            rest.pop()
        if len(rest) > 1 or not (token.isascii() and token.isprintable()):
            raise InvalidArgumentError(
                f"{path}, line {number}: expected an ASCII token, then maybe a tenant and `admin`"
            )
        caller = Caller(rest[0] if rest else "", is_admin)
        if callers.setdefault(_digest(token), caller).tenant != caller.tenant:
            raise InvalidArgumentError(f"{path}, line {number}: the token has another tenant above")
    if not callers:
        raise InvalidArgumentError(f"the token file {path} holds no token")
    return callers
