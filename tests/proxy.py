"""An unreliable TCP proxy on loopback."""

import contextlib
import socket
import threading


class Proxy:
    """Forwards connections to a port until told to drop their replies or to cut them."""

    def __init__(self, port, host="127.0.0.1"):
        self._target = host, port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._deaf = set()
        # If set, all connections are cut once this many more bytes have gone to the server.
        self.cut_after = None
        self.dropped_bytes = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_replies(self):
        """From now on, the open connections carry bytes to the server but none back."""
        self._deaf = set(self._sockets)

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            _close(end)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [client, server]
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink, is_request):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not is_request and sink in self._deaf:
                    self.dropped_bytes += len(data)
                    continue
                sink.sendall(data)
                if is_request and (left := self.cut_after) is not None:
                    self.cut_after = left - len(data) if left > len(data) else None
                    if self.cut_after is None:
                        self.cut()
        _close(source)
        _close(sink)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()


def _close(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
