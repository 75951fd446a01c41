"""The framing of a shortcut: the `Execute` stream on a plain Unix socket.

Within one machine, gRPC takes most of a tiny call's time, and copies a large tensor several times.
The messages are the same, each after its length, and their attachments follow them bare.
"""

import struct

LENGTH = struct.Struct("<I")
# Set in the length of the server's last message, which is an Error that says why it ends.
LAST = 1 << 31
TICKET_BYTES = 32
# Here an attachment needs no message of its own, so it soon costs less than protobuf's copies.
INLINE_BYTES = 24 << 10


def socket_address(name: str) -> str:
    """An abstract one, which exactly those can reach who share the server's loopback."""
    return f"\0tensord/{name}"
