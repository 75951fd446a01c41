"""Builds the image and runs it, with buildah and no Docker engine.

The container is a chroot that shares this machine's network, so the tests keep it on loopback.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import ROOT, output_of, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tensord as td
from servers import PATIENCE_SECONDS, Server, environment, wait_until

pytestmark = [pytest.mark.image, pytest.mark.timeout(1800)]

CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Image:
    def __init__(self, folder):
        self._folder = folder
        storage = f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"
        self._buildah = "buildah", *storage

    def build(self):
        self._make_base()
        options = "--isolation=chroot", "--format=docker", "--pull-never", "--build-arg=BASE=base"
        output_of(*self._buildah, "bud", *options, "--tag=tensord", ROOT)
        described = output_of(*self._buildah, "inspect", "--type=image", "tensord")
        self.config = json.loads(described)["Docker"]["config"]
        self._container = output_of(*self._buildah, "from", "--pull-never", "tensord").strip()

    def _make_base(self):
        """Stands in for the official Python image, so that no image registry is needed."""
        tree = self._folder / "debian"
        packages = "--include=python3,python3-venv,ca-certificates"
        output_of("debootstrap", "--variant=minbase", packages, "bookworm", tree)
        # In the image, pip has to trust whatever this machine does.
        shutil.copy(CA_BUNDLE, f"{tree}{CA_BUNDLE}")
        base = output_of(*self._buildah, "from", "scratch").strip()
        output_of(*self._buildah, "add", base, tree, "/")
        variables = f"--env=PIP_CERT={CA_BUNDLE}", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        output_of(*self._buildah, "config", *variables, base)
        output_of(*self._buildah, "commit", "--format=docker", "--rm", base, "base")

    def command(self, arguments, *options, **variables):
        """The command line that runs these arguments in the container."""
        options += tuple(f"--env={name}={value}" for name, value in variables.items())
        return [*self._buildah, "run", "--isolation=chroot", *options, self._container, *arguments]

    def default_command(self, *options, **variables):
        return self.command(self.config["Entrypoint"] + self.config["Cmd"], *options, **variables)

    def confined_command(self, data, **variables):
        """The default command as process 1, with nothing writable but the volume."""
        root = output_of(*self._buildah, "mount", self._container).strip()
        (volume,) = self.config["Volumes"]
        script = f"""
            mount --bind -o ro {root} {root}
            mount --bind {data} {root}{volume}
            mount --bind -o ro /etc/resolv.conf {root}/etc/resolv.conf
            mount --bind -o ro /etc/hosts {root}/etc/hosts
            mount --bind /dev {root}/dev
            mount -t proc proc {root}/proc
            exec chroot --userspec={self.config["User"]} {root} env -i "$@"
        """
        settings = [*self.config["Env"], *(f"{name}={value}" for name, value in variables.items())]
        confined = "unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script, "sh"
        return [*confined, *settings, *self.config["Entrypoint"]]

    def is_healthy(self, port):
        kind, *check = self.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return run(*self.command(check, TENSORD_PORT=port)).returncode == 0

    @contextlib.contextmanager
    def serving(self, port, *options, **variables):
        """Yields the server's process once its health check passes. It must then stop cleanly."""
        loopback = {"TENSORD_HOST": "127.0.0.1", "TENSORD_PORT": port, "TENSORD_HTTP_PORT": 0}
        command = self.default_command(*options, **loopback, **variables)
        with psutil.Popen(command, env=environment(), stdin=subprocess.DEVNULL) as buildah:
            try:
                wait_until(lambda: buildah.poll() is not None or self.is_healthy(port))
                assert buildah.poll() is None
                (server,) = [p for p in buildah.children(recursive=True) if p.name() == "tensord"]
                yield server
                server.terminate()
                assert buildah.wait(PATIENCE_SECONDS) == 0
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for process in [*buildah.children(recursive=True), buildah]:
                        process.kill()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    try:
        image = Image(folder)
        image.build()
        yield image
    finally:
        shutil.rmtree(folder)  # It takes gigabytes.


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_it_serves_compiled_steps_as_an_ordinary_user(image, port):
    with (
        image.serving(port) as server,
        td.connect(f"127.0.0.1:{port}") as client,
        client.session(compile="strict") as s,
    ):
        assert (server.uids().effective, server.gids().effective) == (10001, 10001)
        s["x"] = np.arange(3.0)
        assert (s["x"] * 2).numpy().tolist() == [0, 2, 4]
        assert s.stats().compiles == 1


def test_it_takes_a_token_file_and_keeps_its_data_in_the_volume(image, port, tmp_path):
    tokens, data = tmp_path / "tokens", tmp_path / "data"
    tokens.write_text("sesame\n")
    data.mkdir()
    shutil.chown(data, 10001, 10001)
    (volume,) = image.config["Volumes"]
    mounts = f"--volume={tokens}:/run/tokens:ro", f"--volume={data}:{volume}"
    with image.serving(port, *mounts, TENSORD_TOKEN_FILE="/run/tokens"):
        with pytest.raises(td.UnauthenticatedError):
            td.connect(f"127.0.0.1:{port}")
        with td.connect(f"127.0.0.1:{port}", token="sesame") as client:
            assert client.sessions() == []
    assert Path(data, "compiled").is_dir()


def test_it_runs_as_process_1_on_a_read_only_root(image, tmp_path):
    shutil.chown(tmp_path, 10001, 10001)
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    command = image.confined_command(tmp_path, SSL_CERT_FILE=CA_BUNDLE, **hub)
    model = "minilm=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    with Server(None, command=command, host="127.0.0.1", model=model) as server:
        (first,) = psutil.Process(server.process.pid).children()
        assert re.search(r"^NSpid:.*\t1$", Path(f"/proc/{first.pid}/status").read_text(), re.M)
        with pytest.raises(OSError, match="Read-only"):
            Path(f"/proc/{first.pid}/root/tmp/file").touch()
        with server.connect() as client, client.session("kept", compile="strict") as s:
            s["x"] = np.arange(1 << 20, dtype=np.float32)
            assert float(td.max(s["x"] * 2)) == 2 * (2**20 - 1)
            ids = np.ones((1, 4), np.int64)
            outputs = client.model("minilm")(input_ids=ids, attention_mask=ids, token_type_ids=ids)
            assert outputs["last_hidden_state"].shape == (1, 4, 384)
        first.terminate()
        assert server.wait() == 0
        assert "stopping once" in server.log
        assert not re.search("WARNING|ERROR", server.log), server.log
    assert any(Path(tmp_path, "compiled").iterdir())


def test_it_has_the_driver_for_postgresql(image):
    output_of(*image.command(["python3", "-c", "import psycopg"]))


def test_it_refuses_to_start_without_tokens(image):
    # On a port that is taken, so that a server that failed to refuse could not listen either.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = run(*image.default_command(TENSORD_PORT=port))
        allowed = run(*image.default_command(TENSORD_PORT=port, TENSORD_NO_AUTH=1))
    assert refused.returncode == 1
    assert "other machines could reach 0.0.0.0; give --token-file" in refused.stderr
    assert f"cannot listen on 0.0.0.0:{port}" in allowed.stderr


def test_its_health_check_fails_without_a_server(image):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert not image.is_healthy(deaf.getsockname()[1])


def test_it_holds_the_locked_versions(image):
    installed = output_of(*image.command(["pip", "freeze", "--exclude=tensord"]))
    locked = (ROOT / "requirements/server.txt").read_text().splitlines()
    pins = {(canonicalize_name(r.name), r.specifier) for r in map(Requirement, locked)}
    found = {(canonicalize_name(r.name), r.specifier) for r in map(Requirement, installed.split())}
    assert "jax" in dict(found)
    assert found <= pins
