"""Bearer tokens."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensord.ir.errors import InvalidArgumentError, UnauthenticatedError


class Tokens:
    """Maps tokens to tenants. With no file, every caller is the unnamed tenant."""

    def __init__(self, path: Path | None) -> None:
        self._tenants = None if path is None else _read(path)

    def tenant_of(self, metadata: Iterable[Any]) -> str:
        if self._tenants is None:
            return ""
        header = next((value for key, value in metadata if key == "authorization"), "")
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "this server needs a token: set TENSORD_TOKEN, or send `authorization: Bearer ...`"
            )
        if (tenant := self._tenants.get(_digest(token.strip()))) is None:
            raise UnauthenticatedError("the token is not one that this server accepts")
        return tenant


def _digest(token: str) -> bytes:
    # Looking up a digest takes a time that tells nothing about the token.
    return hashlib.sha256(token.encode()).digest()


def _read(path: Path) -> dict[bytes, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot read the token file {path}: {error}") from None
    tenants: dict[bytes, str] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        token, *rest = line.split()
        if rest and rest[-1].lower() == "admin":
            rest.pop()
        if len(rest) > 1 or not (token.isascii() and token.isprintable()):
            raise InvalidArgumentError(
                f"{path}, line {number}: expected an ASCII token, then maybe a tenant and `admin`"
            )
        tenant = rest[0] if rest else ""
        if tenants.setdefault(_digest(token), tenant) != tenant:
            raise InvalidArgumentError(f"{path}, line {number}: the token has another tenant above")
    if not tenants:
        raise InvalidArgumentError(f"the token file {path} holds no token")
    return tenants
