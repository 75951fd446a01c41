"""Sends a large array to a Unix socket by lending Linux its pages, for the reader to copy."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from tensord.ir.dtypes import HostArray
from tensord.wire.framing import CHUNK_BYTES, MappedFile, flat_bytes

# Linux doubles this.
SOCKET_BYTES = 512 << 10
# Lent pages are read late, and a caller that has given up may change them. So the end of an array
# is copied, and is longer than the socket holds: its last byte cannot go before they are read.
_COPIED_BYTES = 4 * SOCKET_BYTES


def lend(end: socket.socket, array: HostArray, moved: Callable[[int], None]) -> HostArray:
    """Sends what it can of the array, and returns the rest for the caller to send as usual."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative and not MappedFile.behind(array)
    if not is_plain or array.nbytes < 2 * _COPIED_BYTES:
        return array
    import fcntl  # Not on every system that the client runs on.

    # Unlike `send`, `splice` has no flag for this. It holds for the calling thread alone.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    data, sent = flat_bytes(array), 0
    outlet, inlet = os.pipe()
    try:
        with contextlib.suppress(OSError):  # The user's pipes have reached their limit.
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        while (left := len(data) - _COPIED_BYTES - sent) > 0:
            span = (ctypes.c_size_t * 2)(data.ctypes.data + sent, left)
            if (size := _vmsplice()(inlet, span, 1, 0)) <= 0:
                break  # Some sandboxes forbid it.
            sent += size
            moved(size)
            while size:
                size -= os.splice(outlet, end.fileno(), size)
    finally:
        os.close(outlet)
        os.close(inlet)
    return data[sent:]


@functools.cache
def _vmsplice() -> Any:
    function = ctypes.CDLL(None).vmsplice
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    function.restype = ctypes.c_ssize_t
    return function
