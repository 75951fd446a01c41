"""A private PostgreSQL, replicas on it, and HAProxy with the shipped configuration, on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import psutil
import psycopg

import tensord as td
from servers import Server, wait_until

CONFIGURATION = Path(__file__).parent.parent / "deploy" / "haproxy.cfg"
PASSWORD = "sesame-7c1d"
# Each on an address of its own, where no outgoing connection can take its port while it is down.
_DATABASE_HOST, _PROXY_HOST = "127.0.0.253", "127.0.0.254"
# Debian keeps these programs off an ordinary user's PATH.
_FOLDERS = [*sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True), "/usr/sbin"]


def program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(_FOLDERS))


def missing_programs() -> list[str]:
    return [name for name in ("initdb", "postgres", "haproxy") if program(name) is None]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class Postgres:
    """A database server with default settings, in a temporary folder."""

    host = _DATABASE_HOST

    def __enter__(self) -> Self:
        assert not (missing := missing_programs()), f"{missing} must be installed"
        self._folder = Path(tempfile.mkdtemp())
        # PostgreSQL refuses to run as root. Popen's `user` would fork, which gRPC's threads forbid.
        self._as_user = []
        if os.geteuid() == 0:
            self._as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
            shutil.chown(self._folder, "postgres")
        (self._folder / "password").write_text(PASSWORD)
        options = "--username=tensord --pwfile=password --auth=scram-sha-256 --no-sync -D data"
        command = [*self._as_user, program("initdb"), *options.split()]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)
        (self.port,), self._names = free_ports(1), itertools.count()
        self.address = f"{self.host}:{self.port}"
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def start(self) -> None:
        command = [*self._as_user, program("postgres"), "-D", "data", "-k", "", "-h", self.host]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, "-p", str(self.port)], stdout=log, stderr=log, cwd=self._folder
            )

        def answers() -> bool:
            assert self.process.poll() is None, (self._folder / "log").read_text()
            with contextlib.suppress(psycopg.OperationalError):
                return bool(query(self.url("postgres"), "SELECT 1"))
            return False

        wait_until(answers)

    def stop(self, *, crash: bool = False) -> None:
        """With `crash` it writes nothing more, and must recover from its log at the next start."""
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        parent = psutil.Process(self.process.pid)
        parent.suspend()
        family = parent.children()
        try:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in (*family, parent):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def url(self, database: str) -> str:
        return f"postgresql://tensord:{PASSWORD}@{self.address}/{database}"

    def new_database(self) -> str:
        """The URL of an empty one."""
        name = f"store{next(self._names)}"
        query(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)


def query(url: str, statement: str, *parameters: object) -> list[tuple]:
    with psycopg.connect(url, autocommit=True, options="-c search_path=tensord") as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else []


@contextlib.contextmanager
def paused(server: Server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class _Dns:
    """Answers every question with `addresses`, as Compose and Kubernetes do for a service."""

    def __init__(self) -> None:
        self.addresses: list[str] = []
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.settimeout(0.5)
        self.port = self._socket.getsockname()[1]
        self.close = self._socket.close
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                message, asker = self._socket.recvfrom(512)
                question = message[12 : message.index(0, 12) + 5]
                # Each is an A record for the name at offset 12, good for a second.
                answers = [
                    struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
                    for address in self.addresses
                ]
                header = message[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
                self._socket.sendto(b"".join([header, question, *answers]), asker)


class Cluster:
    """Replicas behind the proxy. The options are those of `tensord serve`."""

    def __init__(self, store: str, replicas: int = 3, *, proxy_env=(), **options: object) -> None:
        self.store, self._count, self._options = store, replicas, options
        self._proxy_env = dict(proxy_env)
        self.replicas: list[Server] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._running:
            self._folder = Path(self._running.enter_context(tempfile.TemporaryDirectory()))
            self._port, self._http_port = free_ports(2)
            self.address = f"{_PROXY_HOST}:{self._port}"
            self._dns = self._running.enter_context(contextlib.closing(_Dns()))
            self.add(self._count)
            self._start_proxy()
            self.wait_until_up()
            self._running = self._running.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def add(self, count: int = 1) -> None:
        """Starts more replicas, all at once."""
        hosts = [f"127.0.0.{2 + len(self.replicas) + n}" for n in range(count)]
        ports = {"port": self._port, "http_port": self._http_port}
        added = [
            Server(self._folder / host, host=host, store=self.store, **ports, **self._options)
            for host in hosts
        ]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(self._running.enter_context, added))
        self.replicas += added
        self._dns.addresses = self._dns.addresses + hosts

    def _start_proxy(self) -> None:
        variables = {
            "TENSORD_REPLICAS": "replicas.test",
            "TENSORD_NAMESERVER": f"127.0.0.1:{self._dns.port}",
            "TENSORD_PROXY_BIND": self.address,
            "TENSORD_PROXY_HTTP_BIND": f"{_PROXY_HOST}:{self._http_port}",
            "TENSORD_REPLICA_PORT": str(self._port),
            "TENSORD_REPLICA_HTTP_PORT": str(self._http_port),
        }
        with (self._folder / "haproxy.log").open("a") as log:
            self._proxy = subprocess.Popen(
                [program("haproxy"), "-db", "-f", CONFIGURATION],
                env=variables | self._proxy_env,
                stdout=log,
                stderr=log,
            )
        self._running.callback(self._proxy.wait)
        self._running.callback(self._proxy.kill)

    def up(self) -> int:
        """How many replicas the proxy gives new keys to, by its metrics."""
        assert self._proxy.poll() is None, (self._folder / "haproxy.log").read_text()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{_PROXY_HOST}:{self._http_port}/metrics?scope=server"
        with contextlib.suppress(OSError), direct.open(url, timeout=5) as response:
            return response.read().decode().count('state="UP"} 1')
        return 0

    def wait_until_up(self, count: int | None = None) -> None:
        wait_until(lambda: self.up() == (len(self.replicas) if count is None else count))

    def connect(self, **settings: object) -> td.Client:
        return td.connect(self.address, **settings)

    def holdings(self, **settings: object) -> list[set[str]]:
        """For each replica, the ids of the sessions that it has been asked for."""
        found = []
        for replica in self.replicas:
            with replica.connect(**settings) as client:
                found.append({info.id for info in client.sessions() if info.counters})
        return found

    def home_of(self, session: td.Session) -> Server:
        (home,) = [
            r for r, ids in zip(self.replicas, self.holdings(), strict=True) if session.id in ids
        ]
        return home
