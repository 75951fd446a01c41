"""The server under test, and what must hold for it whatever it is sent."""

import contextlib
import itertools
import re
import secrets
import socket
import subprocess
from pathlib import Path

import grpc
import psutil

from abuse.fuzz.requests import DURABLE, MODELS
from abuse.gauges import accounted_bytes, check_accounted_bytes, peak_bytes
from models import makers
from servers import Server
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.shortcut import socket_address

LIMITS = {"max_memory": "64MiB", "max_step_work": 1e9, "cache_entries": 64}
# How far resident memory may grow, and how long one round of inputs may take.
CAP_BYTES, CAP_SECONDS = 1 << 30, 60
# Spares the machine if the cap is passed. It counts address space, most of which is never touched.
_GUARD_BYTES = 8 << 30

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_PROPER = ["OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"]
# The last two mean that a check let through what it is there to stop.
_IMPROPER = re.compile(
    r"internal error|Traceback|\.py\b|site-packages| at 0x|ran out of memory|XLA refused"
)


class Subject(contextlib.AbstractContextManager):
    def __init__(self, folder: Path, **options):
        self._folder, models = folder, folder / "models"
        makers.affine(models / "double.onnx", batch=True)
        makers.accumulator(models / "sum.onnx")
        makers.onnx_model(models / "echo.onnx", "f (string[] x) => (string[] y) {y = Identity(x)}")
        self.server = Server(folder / "data", models=models, **LIMITS, **options)
        self._client, self._sequences = secrets.token_hex(8), itertools.count(1)
        self._start()

    def _start(self):
        self.server.start()
        psutil.Process(self.server.process.pid).rlimit(psutil.RLIMIT_DATA, (_GUARD_BYTES,) * 2)
        self._channel = grpc.insecure_channel(
            self.server.address, [("grpc.max_receive_message_length", -1)]
        )
        self._empty()
        self._idle_bytes, self._idle_peak = accounted_bytes(self.server), peak_bytes(self.server)
        self.open_sessions()

    def restart(self):
        self._channel.close()
        self.server.kill()
        self._start()

    def __exit__(self, *details):
        self._channel.close()
        self.server.__exit__(*details)

    def autopsy(self):
        """What the process has to say of a finding."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.server.process.wait(0.5)
        lines = self.server.log.splitlines()
        unusual = [line for line in lines if " INFO " not in line and "refused a call" not in line]
        return "\n".join([*unusual[-30:], f"exit status: {self.server.process.returncode}"])

    def outcome(self, code, message):
        """The status's name, once it is found to be one that the protocol promises."""
        name = _CODES.get(code, code).name
        assert name in _PROPER, f"{name}: {message}"
        assert name == "OK" or message, f"{name} without a message"
        assert not _IMPROPER.search(message), f"{name}: {message}"
        assert str(self._folder) not in message, f"{name}: {message}"
        return name

    def unary(self, path, data):
        """The outcome, and the reply if there is one."""
        try:
            return "OK", self._channel.unary_unary(path)(data, timeout=CAP_SECONDS)
        except grpc.RpcError as error:
            return self.outcome(error.code(), error.details()), b""

    def stream(self, path, messages):
        """The outcome of a stream that carries these and ends, and all that came back."""
        metadata, received = [("tensord-client", self._client)], []
        call = self._channel.stream_stream(path)(iter(messages), CAP_SECONDS, metadata)
        with contextlib.suppress(grpc.RpcError):
            received.extend(call)
        return self.outcome(call.code(), call.details() or ""), received

    def shortcut(self):
        """A socket on which a stream has begun."""
        offer = self.call("OpenShortcut", address=self.server.address)
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(CAP_SECONDS)
        connection.connect(socket_address(offer.socket))
        connection.sendall(offer.ticket)
        return connection

    def call(self, method, **fields):
        """A call that must succeed."""
        data = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        reply = self._channel.unary_unary(f"/tensord.v1.Runtime/{method}")(data, CAP_SECONDS)
        return getattr(pb, f"{method}Response").FromString(reply)

    def command(self, session, **fields):
        return pb.Command(sequence=next(self._sequences), session=session, **fields)

    def open_sessions(self):
        self.scratch = self.call("CreateSession", compile="never").session
        self.call("CreateSession", name=DURABLE, compile="never")

    def recover_sessions(self):
        """After commands that may have added or ended some."""
        listed = self.call("ListSessions").sessions
        if [session.name or session.id for session in listed] != [self.scratch, DURABLE]:
            self.check_memory()

    def check_memory(self):
        """That it has stayed under the cap, and that its account returns to where it began."""
        grown = peak_bytes(self.server) - self._idle_peak
        assert grown < CAP_BYTES, f"the process has grown by {grown} bytes"
        self._empty()
        check_accounted_bytes(self.server, self._idle_bytes)
        assert "Traceback" not in self.server.log, "the log has a traceback"
        self.open_sessions()

    def _empty(self):
        listed = {model.name: model for model in self.call("ListModels").models}
        for name, model in listed.items():
            if name not in MODELS and model.status == "ready":
                self.call("UnloadModel", name=name)
            elif name in MODELS and model.status != "ready":
                self.call("LoadModel", name=name)
        for session in self.call("ListSessions").sessions:
            request = pb.DeleteSessionRequest(session=session.id).SerializeToString()
            self.unary("/tensord.v1.Runtime/DeleteSession", request)  # It may just have expired.
