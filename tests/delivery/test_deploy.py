"""The files in deploy/ are valid, and agree with the server and with each other.

No Docker engine or cluster is involved.
"""

import json
import re
import shutil
import sys

import kubernetes_validate
import pytest
import trustme
import typer
import yaml
from commands import ROOT, output_of, run
from packaging.requirements import Requirement

from servers import port_of
from tensord_server.cli.app import app
from tensord_server.rpc.server import _DRAIN_SECONDS, _NOTICE_SECONDS
from tensord_server.store.postgres import SILENCE_SECONDS

DEPLOY = ROOT / "deploy"
SERVE = typer.main.get_command(app).commands["serve"]
OPTIONS = {option.envvar: option for option in SERVE.params}
PORTS = {"grpc": OPTIONS["TENSORD_PORT"].default, "http": OPTIONS["TENSORD_HTTP_PORT"].default}
HAPROXY = (DEPLOY / "haproxy.cfg").read_text()
OBJECTS = {
    (o["kind"], o["metadata"]["name"]): o
    for path in yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    for o in yaml.safe_load_all((DEPLOY / path).read_text())
}


def service(file, name):
    return yaml.safe_load((DEPLOY / file).read_text())["services"][name]


def pod(name):
    return OBJECTS["Deployment", name]["spec"]["template"]["spec"]


def variables_of(pod):
    return {v["name"]: v.get("value") for v in pod["containers"][0]["env"]}


SINGLE, REPLICA = service("compose.yaml", "tensord"), service("compose.replicas.yaml", "replica")
PROXY = service("compose.replicas.yaml", "proxy")
REPLICA_POD, PROXY_POD = pod("tensord-replica"), pod("tensord-proxy")


@pytest.mark.parametrize(
    "variables", [SINGLE["environment"], REPLICA["environment"], variables_of(REPLICA_POD)]
)
def test_the_servers_variables_are_options_that_it_accepts(variables):
    assert "TENSORD_TOKEN_FILE" in variables
    flags = {OPTIONS[n].opts[0]: value for n, value in variables.items() if "TENSORD_" in n}
    given = [f"{flag}={v}" for flag, v in flags.items() if v and not v.startswith("/run/secrets/")]
    SERVE.make_context("serve", given)


@pytest.mark.parametrize("variables", [PROXY["environment"], variables_of(PROXY_POD)])
def test_the_proxys_variables_are_those_that_it_reads(variables):
    given = {name for name in variables if name.startswith("TENSORD_")}
    assert {"TENSORD_REPLICAS"} <= given <= set(re.findall(r"\$(TENSORD_\w+)", HAPROXY))


def test_the_proxy_is_given_the_replicas_name():
    assert service("compose.replicas.yaml", PROXY["environment"]["TENSORD_REPLICAS"]) == REPLICA
    name = variables_of(PROXY_POD)["TENSORD_REPLICAS"].partition(".")[0]
    assert OBJECTS["Service", name]["spec"]["clusterIP"] == "None"


def test_the_ports_are_the_servers():
    presets = dict(re.findall(r"presetenv TENSORD_(\w+) :?(\d+)", HAPROXY))
    for grpc, http in (("REPLICA_PORT", "REPLICA_HTTP_PORT"), ("PROXY_BIND", "PROXY_HTTP_BIND")):
        assert {"grpc": int(presets[grpc]), "http": int(presets[http])} == PORTS
    for published in (SINGLE["ports"], PROXY["ports"]):
        assert [*map(port_of, published)] == [*PORTS.values()]
        assert published[1].startswith("127.0.0.1:")
    for (container,) in (REPLICA_POD["containers"], PROXY_POD["containers"]):
        assert {port["name"]: port["containerPort"] for port in container["ports"]} == PORTS


def test_the_server_has_time_to_stop():
    longest = _NOTICE_SECONDS + _DRAIN_SECONDS + SILENCE_SECONDS
    periods = [int(s["stop_grace_period"].removesuffix("s")) for s in (SINGLE, REPLICA)]
    assert min(*periods, REPLICA_POD["terminationGracePeriodSeconds"]) > longest


def test_the_probes_pass_on_a_real_server(server):
    (container,) = REPLICA_POD["containers"]
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.probe(container[kind]["httpGet"]["path"]) == 200
    check = SINGLE["healthcheck"]["test"][-1]
    check = check.replace(str(PORTS["http"]), str(port_of(server.http_address)))
    assert run(sys.executable, "-c", check).returncode == 0
    assert run(sys.executable, "-c", check.replace("/readyz", "/missing")).returncode == 1


def test_each_selector_finds_a_deployment():
    deployments = [o for (kind, _), o in OBJECTS.items() if kind == "Deployment"]
    labels = [o["spec"]["template"]["metadata"]["labels"] for o in deployments]
    for (kind, _), o in OBJECTS.items():
        if kind != "Namespace":
            selector = o["spec"].get("selector") or o["spec"]["podSelector"]
            assert selector.get("matchLabels", selector) in labels


def test_the_cuda_lock_differs_from_the_other_only_in_what_a_gpu_needs():
    server, cuda = (
        set((ROOT / f"requirements/{name}.txt").read_text().splitlines())
        for name in ("server", "cuda")
    )
    assert {Requirement(line).name for line in server - cuda} == {"onnxruntime"}
    added = {Requirement(line).name for line in cuda - server}
    assert {name for name in added if not name.startswith("nvidia-")} == {
        "jax-cuda13-pjrt",
        "jax-cuda13-plugin",
        "onnxruntime-gpu",
    }


@pytest.mark.deploy
def test_the_manifests_build_and_fit_the_schemas_of_kubernetes():
    built = list(yaml.safe_load_all(output_of("kubectl", "kustomize", DEPLOY)))
    assert [o["data"] for o in built if o["kind"] == "ConfigMap"] == [{"haproxy.cfg": HAPROXY}]
    for o in built:
        kubernetes_validate.validate(o, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.deploy
@pytest.mark.parametrize("file", ["compose.yaml", "compose.replicas.yaml"])
def test_compose_accepts_the_file_and_every_service_is_hardened(file):
    command = "docker-compose", "--file", DEPLOY / file, "config", "--format=json"
    for described in json.loads(output_of(*command, POSTGRES_PASSWORD="x"))["services"].values():
        assert (described["read_only"], described["cap_drop"]) == (True, ["ALL"])


@pytest.mark.deploy
def test_haproxy_finds_the_key_as_kubernetes_mounts_it(tmp_path):
    issued = trustme.CA().issue_cert("tensord")
    pems = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    (secret,) = [volume["secret"] for volume in PROXY_POD["volumes"] if "secret" in volume]
    for item in secret["items"]:
        pems[item["key"]].write_to_path(tmp_path / item["path"])
    cert = tmp_path / variables_of(PROXY_POD)["TENSORD_PROXY_CERT"].rpartition("/")[2]
    variables = {"TENSORD_REPLICAS": "replica", "TENSORD_NAMESERVER": "127.0.0.1:53"}
    haproxy = shutil.which("haproxy") or "/usr/sbin/haproxy"
    # This only reads the file.
    output_of(haproxy, "-c", "-f", DEPLOY / "haproxy.cfg", TENSORD_PROXY_CERT=cert, **variables)
