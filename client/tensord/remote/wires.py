"""What carries an `Execute` stream's messages and attachments: a gRPC call, or a shortcut."""

from collections.abc import Sequence
from typing import Protocol

import grpc

from tensord.ir.dtypes import HostArray


class Ended(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self.code, self.details = code, details


class Progress(Protocol):
    def moved(self, size: int) -> None:
        """This many bytes of an attachment have gone or come."""

    def sent(self) -> None:
        """The wire can take the next message."""


class Wire(Protocol):
    def send(self, message: bytes, attachments: Sequence[HostArray], progress: Progress) -> bool:
        """Never blocks. Unless it returns True, the next must wait for `progress.sent`.

        That may come only while somebody is receiving.
        """

    def receive(self) -> bytes:
        """Blocks for a message, or raises `Ended`. Only one thread at a time may call it."""

    def fill(self, attachments: Sequence[HostArray], progress: Progress) -> None:
        """Receives the bytes of the last message's attachments."""

    def cancel(self) -> None: ...
