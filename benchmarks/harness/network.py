"""A network that has nothing but loopback, for each worker and whatever it starts.

TensorFlow's server runs any graph that it is sent and always binds every interface, so no flag
can keep it private. A network namespace does, and all contenders get one so that all pay alike.

As a program, this brings the namespace's loopback up and then becomes the command that follows.
"""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys

PRIVATE = ("unshare", "--map-root-user", "--net", sys.executable, "-I", __file__)

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


@functools.cache
def can_be_private() -> bool:
    """Whether a command can run behind `PRIVATE`. Many containers forbid it."""
    try:
        return subprocess.run([*PRIVATE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
