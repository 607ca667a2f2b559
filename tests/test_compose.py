"""The Dockerfile and the Compose files, on a real Docker engine where there is one."""

import json
import os
import shutil
import subprocess
import uuid
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path

import docker
import pytest
from base_image import MOUNT, PACKAGES, PROGRAMS, make_base
from deployed import assert_guarded, pairs, require, until
from helpers import ROOT, blocks, run
from PIL import Image

from flwr_sepal.lab.launch import free_port
from flwr_sepal.store.folder import RunFolder

# Each node imports torch anew in every round, so rounds are few, and the final model is scored.
ATTACK = {"attack": "replacement", "poison-ratio": 0.2, "rounds": 5}


@pytest.fixture(scope="session")
def compose():
    plugin = ["docker", "compose"]
    if (
        shutil.which("docker")
        and not subprocess.run([*plugin, "version"], capture_output=True).returncode
    ):
        return plugin
    require(shutil.which("docker-compose"), "Docker Compose")
    return ["docker-compose"]


@pytest.fixture(scope="session")
def engine():
    try:
        client = docker.from_env(timeout=300)
    except docker.errors.DockerException as error:
        pytest.skip(f"no Docker engine answers: {error}")
    if missing := [name for name in (*PROGRAMS, "ldd") if not shutil.which(name)]:
        pytest.skip(f"the base image is made from this machine's programs, which lack {missing}")
    return client


@pytest.fixture(scope="session")
def base(engine, tmp_path_factory):
    name = f"sepal-test-base-{uuid.uuid4().hex[:8]}"
    make_base(engine, name, tmp_path_factory.mktemp("base"))
    yield name
    engine.images.remove(name, force=True)


class Project:
    """The project's Compose files, plus one that mounts this machine's Python packages."""

    def __init__(self, compose, engine, folder, files, variables):
        self.engine, self.name = engine, f"sepal-test-{uuid.uuid4().hex[:8]}"
        self.runs = folder / "runs"
        own = {"SEPAL_RUNS": self.runs, "SEPAL_PORT": free_port()} | variables
        self.environment = os.environ | {key: str(value) for key, value in own.items()}
        self.command = [
            *compose,
            "-p",
            self.name,
            "--progress=quiet",
            "--profile=*",
            *(f"-f={f}" for f in files),
        ]
        mount = {"volumes": [f"{PACKAGES}:{MOUNT}:ro"]}
        services = dict.fromkeys(self("config", "--services").split(), mount)
        (folder / f"{self.name}.json").write_text(json.dumps({"services": services}))
        self.command.append(f"-f={folder / self.name}.json")

    def __call__(self, *arguments):
        command = [*self.command, *arguments]
        options = {"cwd": ROOT, "env": self.environment, "stdin": subprocess.DEVNULL}
        return subprocess.check_output(command, text=True, timeout=1500, **options)

    def containers(self, *services):
        labels = [f"com.docker.compose.project={self.name}"]
        found = self.engine.containers.list(all=True, filters={"label": labels})
        return [c for c in found if c.labels["com.docker.compose.service"] in services]

    def status(self):
        (server,) = self.containers("server")
        return server.wait(timeout=900)["StatusCode"]

    def folder(self):
        return RunFolder(until(lambda: next(self.runs.glob("*"), None)))


@pytest.fixture
def project(compose, engine, base, tmp_path):
    made = []

    def make(settings, *files, **variables):
        variables = {f"SEPAL_{key.upper()}": value for key, value in variables.items()}
        variables |= {"SEPAL_BASE": base, "SEPAL_SETTINGS": pairs(settings)}
        if os.getuid():
            variables["SEPAL_USER"] = f"{os.getuid()}:{os.getgid()}"
        made.append(Project(compose, engine, tmp_path, files or ["compose.yaml"], variables))
        return made[-1]

    yield make
    for each in made:
        print(each("logs", "--tail=60"))
        each("down", "--volumes", "--timeout=1")
    for each in made:  # projects share images, so all their containers go first
        for image in engine.images.list(f"{each.name}*"):
            for tag in [tag for tag in image.tags if tag.startswith(each.name)]:
                engine.images.remove(tag, force=True)


def python_in(container):
    def python(*arguments):
        status, output = container.exec_run(["python", *arguments])
        assert status == 0, output.decode()
        return output.decode()

    return python


def configuration(compose, *files, **variables):
    command = [*compose, *(f"-f={file}" for file in files), "config", "--format=json"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | variables)
    return json.loads(output)["services"]


def published(services):
    return [port["host_ip"] for service in services.values() for port in service.get("ports", [])]


def test_the_default_configuration_is_confined(compose):
    services = configuration(compose, "compose.yaml", SEPAL_HONEST="7", SEPAL_MALICIOUS="0")
    assert (services["honest"]["scale"], services["malicious"]["scale"]) == (7, 0)
    assert published(services) == ["127.0.0.1"]
    for service in services.values():
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
    assert [name for name, each in services.items() if "test" not in each["healthcheck"]] == [
        "folder"
    ]


def test_the_overlays_combine(compose):
    overlays = [f"compose.{name}.yaml" for name in ("gpu", "data", "hub")]
    variables = {"SEPAL_DATA": "d", "SEPAL_SITES": "s", "SEPAL_HOSTS": "hub.example"}
    services = configuration(compose, "compose.yaml", *overlays, **variables, SEPAL_BIND="0.0.0.0")
    (device,) = services["server"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
    assert published(services) == ["0.0.0.0"]
    mounted = {volume["target"] for volume in services["server"]["volumes"]}
    assert mounted == {"/sepal/runs", "/sepal/data", "/sepal/sites"}


def test_a_site_publishes_no_port(compose):
    variables = {"SEPAL_SERVER": "hub:1", "SEPAL_CERTIFICATE": "c", "SEPAL_SITE_DATA": "d"}
    services = configuration(compose, "compose.site.yaml", **variables)
    assert "--superlink=hub:1" in services["node"]["command"]
    assert not published(services)


@pytest.fixture(scope="session")
def undefended(engine, tmp_path_factory):
    """The same attack on the in-process Grid."""
    return run("fashion-mnist-sample", tmp_path_factory.mktemp("undefended"), **ATTACK).summary()


def assert_stopped(federation, undefended):
    assert federation.status() == 0
    for row in federation.folder().rounds():
        assert sorted(v["role"] for v in row["verdicts"]) == ["attacker", *["honest"] * 3]
    summary = federation.folder().summary()
    assert summary["final_attack_success_rate"] < 20 < 80 < undefended["final_attack_success_rate"]
    assert summary["final_main_accuracy"] > 65
    assert federation.folder().report_path.exists()


def assert_confined(federation):
    keys = "import glob; print(*(open(path).read() for path in glob.glob('keys/*')))"
    holders = federation.containers("honest", "malicious", "proxy")
    held = {python_in(container)("-Sc", keys) for container in holders}
    assert [text.count("-----BEGIN") for text in held] == [1] * 5
    for container in holders + federation.containers("server"):
        assert int(python_in(container)("-Sc", "import os; print(os.getuid())")) > 0
    as_attacker = python_in(*federation.containers("malicious"))
    assert_guarded(as_attacker, "server:8443")
    direct = "from services.network import listening; print(listening(('server', 8000)))"
    assert as_attacker("-c", direct).strip() == "False"


def test_sepal_stops_the_attack_while_confined_nodes_die_and_rejoin(project, undefended):
    federation = project(ATTACK | {"defense": "sepal"})
    federation("up", "--wait")
    assert_confined(federation)
    victim = federation.containers("honest")[0]
    until(lambda: victim.logs().count(b"Receiving: train message") == 2)
    victim.kill()
    victim.wait()
    victim.start()
    assert_stopped(federation, undefended)
    rounds = [{v["node"]: v for v in row["verdicts"]} for row in federation.folder().rounds()]
    (lost,) = [node for node, verdict in rounds[1].items() if verdict["kind"] == "absent"]
    assert any(later[lost]["accepted"] for later in rounds[2:])
    assert all(v["kind"] == "excluded" for v in rounds[-1].values() if v["role"] == "attacker")


def test_a_site_joins_a_run_of_plug_ins_and_a_second_start_spares_it(
    project, engine, tiny_data, tmp_path
):
    bridge = ip_network(engine.networks.get("bridge").attrs["IPAM"]["Config"][0]["Subnet"])
    host = str(bridge[1])  # the engine's own address, which both projects can reach
    port, certificate, sites = free_port(), tmp_path / "server.crt", tmp_path / "sites"
    data = shutil.copytree(Path(tiny_data).parent, tmp_path / "data")
    data.chmod(0o755)
    sites.mkdir()
    address = {"server": f"{host}:{port}", "certificate": certificate}
    for number in range(4):  # the site has two of the classes, as images of another size
        (folder := data / "clinic" / "13"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 30), "grey").save(folder / f"{number}.JPG")
    (data / "net.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Flatten(), nn.Linear(196, 4))"
    )
    (data / "mine.py").write_text(blocks("docs/plug-ins.md", "python")[0])
    own = {"site_data": data / "clinic", "data": data}
    site = project({}, "compose.site.yaml", "compose.site-model.yaml", **own, **address)
    site("build")
    (sites / "clinic.pub").write_text(site("run", "--rm", "-T", "key"))
    settings = {"dataset": "data/tiny.npz", "model": "data/net.py:make", "rounds": 1}
    plug_ins = {"attack": "Faint", "trigger": "Frame", "defense": "DropLongest"}
    settings |= {key: f"data/mine.py:{name}" for key, name in plug_ins.items()}
    settings["out"] = "runs/one"
    files = "compose.yaml", "compose.data.yaml", "compose.hub.yaml"
    listen = {"bind": host, "hosts": host, "port": port}
    hub = project(settings, *files, data=data, sites=sites, honest=1, malicious=1, **listen)
    hub("up", "--wait", "server", "proxy", "honest", "malicious")
    hub("cp", "proxy:/sepal/public/server.crt", certificate)
    site("up", "--detach", "node")
    assert hub.status() == 0
    verdicts = hub.folder().rounds()[0]["verdicts"]
    assert sorted(verdict["reason"] for verdict in verdicts) == ["", "", "too long"]
    assert [verdict["role"] for verdict in verdicts].count("attacker") == 1

    finished = {path: path.read_bytes() for path in hub.runs.rglob("*") if path.is_file()}
    until(lambda: all(c.status == "exited" for c in hub.containers("proxy", "honest", "malicious")))
    with suppress(subprocess.CalledProcessError):  # Compose may report that the server failed
        hub("up")
    assert hub.status() == 2
    assert "holds a finished run" in hub("logs", "server")
    assert {path: path.read_bytes() for path in hub.runs.rglob("*") if path.is_file()} == finished
