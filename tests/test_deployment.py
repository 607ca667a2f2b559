"""Deployed nodes: the roster's rules, and a federation of real processes over TLS on loopback."""

import os
import re
import runpy
import shutil
import ssl
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module

import numpy as np
import pytest
from deployed import assert_guarded, pairs, require, until
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from helpers import ROOT, Nodes, outside_attack, tiny_settings

from client_app.node import Node
from client_app.protocol import BRIEFING
from flwr_sepal.errors import SetupError
from flwr_sepal.lab.launch import free_port, isolated_environment
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.lab.settings import Settings
from flwr_sepal.store.folder import RunFolder
from server_app import roster
from server_app.roster import Roster


class Deployment(Nodes):
    """Nodes that answer a greeting with the given claims, record or error, or not at all."""

    def __init__(self, answers):
        super().__init__(answers)
        self.answers, self.greeted = answers, []

    def send_and_receive(self, messages, *, timeout=None):
        for message in messages:
            self.greeted.append(node := message.metadata.dst_node_id)
            if isinstance(answer := self.answers[node], Error):
                yield Message(answer, reply_to=message)
            elif answer is not None:
                record = ConfigRecord(answer) if type(answer) is dict else answer
                yield Message(RecordDict({BRIEFING: record}), reply_to=message)


def roster_of(grid, **settings):
    return Roster(grid, Settings.parse({"timeout": 0.1} | settings))


@pytest.mark.parametrize("claim", [1, -1, 10**9, "many", [2, 3]])
def test_no_claim_decides_the_size_of_the_federation(claim):
    lie = {"num-partitions": claim, "partition-id": claim, "malicious": claim}
    fitted = roster_of(Deployment({11: lie, 12: {"malicious": True}, 13: {}}))
    assert (fitted.settings.clients, fitted.settings.attackers) == (3, 1)
    assert [(m.name, m.rank) for m in fitted.members()] == [(11, None), (12, 0), (13, None)]


def test_auto_counts_nodes_until_no_more_come(monkeypatch):
    grid, late = Deployment({node: {} for node in (11, 12, 13, 14)}), [13, 14]
    grid.ids = [11, 12]
    monkeypatch.setattr(roster.time, "sleep", lambda _: late and grid.ids.append(late.pop()))
    assert roster_of(grid, timeout=100).settings.clients == 4


@pytest.mark.parametrize("answer", [None, Error(2, "broken"), ArrayRecord()])
def test_a_bad_greeting_holds_up_nothing_and_nobody_is_greeted_twice(answer):
    grid = Deployment({11: answer, 12: {}, 13: {}})
    grid.ids = [11, 12]
    fitted = roster_of(grid, clients=2)
    assert [member.name for member in fitted.members()] == [11, 12]
    grid.ids.append(13)
    assert [member.name for member in fitted.members()] == [11, 12, 13]
    assert grid.greeted == [11, 12, 13]


def test_waiting_ends_with_a_message_unless_a_round_can_be_filled(caplog):
    grid = Deployment({11: {}, 12: {}})
    with pytest.raises(SetupError, match=r"only 2 of 3 nodes connected in 0\.1 s; start more"):
        roster_of(grid, clients=3)
    assert roster_of(grid, clients=3, per_round=2).settings.clients == 3
    assert "starts anyway" in caplog.text


def test_an_absent_node_is_sampled_only_to_fill_a_round():
    grid = Deployment({11: {}, 12: {}, 13: {}})
    everyone, some = roster_of(grid, clients=3), roster_of(grid, clients=3, per_round=2)
    grid.ids.remove(11)
    assert [member.name for member in everyone.members()] == [11, 12, 13]
    assert [member.name for member in some.members()] == [12, 13]
    grid.ids.clear()
    with pytest.raises(SetupError, match="only 0 of"):
        everyone.members()


def node_with(config, dataset):
    layout = {"shape": [1, 14, 14], "classes": list("0123")}
    briefing = RecordDict({BRIEFING: ConfigRecord({"clients": 2, "attackers": 0} | layout)})
    context = Context(1, 11, config, RecordDict(), {"dataset": dataset})
    return Node.of(Message(briefing, 11, "train"), context)


def test_a_site_trains_on_all_of_its_own_file(tiny_data):
    node = node_with({"data": tiny_data}, "/only/the/server/has/this.npz")
    assert node.data().labels.tolist() == np.load(tiny_data)["y_train"].tolist()


@pytest.mark.parametrize("config", [{}, {"partition-id": 2}, {"partition-id": -1}])
def test_a_node_without_data_says_what_it_needs(tiny_data, config):
    with pytest.raises(SetupError, match="partition-id from 0 to 1"):
        node_with(config, tiny_data)


class Hosts:
    """Runs the containers' programs on this machine, each in a folder of its own."""

    def __init__(self, supervisor, root):
        self.supervisor, self.root, self.link = supervisor, root, free_port()
        path = os.pathsep.join([str(ROOT / "docker"), str(ROOT)])
        own = {"PYTHONPATH": path, "TMPDIR": str(root), "SEPAL_LINK_PORT": str(self.link)}
        self.environment = isolated_environment(root) | own | {"SEPAL_HOSTS": "127.0.0.1"}
        for folder in ("server/runs", "server/sites"):
            (root / folder).mkdir(parents=True)

    def start(self, host, *arguments, **options):
        (self.root / host).mkdir(exist_ok=True)
        command = [sys.executable, *arguments]
        return self.supervisor.start(command, cwd=self.root / host, env=self.environment, **options)

    def output(self, host, *arguments):
        with (self.root / "output").open("w") as log:  # a pipe would wait for its children too
            status = self.start(host, *arguments, stdout=log, stderr=log).wait(300)
        output = (self.root / "output").read_text()
        (self.root / "output").unlink()
        return output, status


@pytest.fixture
def hosts(tmp_path):
    with Supervisor() as supervisor:
        yield Hosts(supervisor, tmp_path)


def test_a_federation_over_tls_behind_the_proxy(hosts, tiny_data, tmp_path):
    require(shutil.which("nginx"), "nginx")
    configs = {"clinic": f'data="{tiny_data}"', "attacker": "partition-id=1 malicious=true"}
    for name in configs:
        (tmp_path / f"server/sites/{name}.pub").write_text(
            hosts.output(name, "-m", "services.site")[0]
        )
    attack = outside_attack(tmp_path)
    settings = tiny_settings(tiny_data, rounds=1, attack=attack, defense="suda", out="runs/one")
    hosts.environment["SEPAL_SETTINGS"] = pairs(settings)
    server, proxy = hosts.start("server", "-m", "services.server"), f"127.0.0.1:{free_port()}"
    until(lambda: (tmp_path / "admitted").exists() or server.poll() is not None)
    guard = hosts.start("proxy", "-m", "services.proxy", proxy)
    until((tmp_path / "proxy/public/server.crt").exists, 60)

    def supernode(name):
        shutil.copytree(tmp_path / "proxy/public", tmp_path / name / "public")
        return "-m", "services.site", f"--superlink={proxy}", f"--port={free_port()}"

    refusal, status = hosts.output("stranger", *supernode("stranger"))
    assert status != 0
    assert "Failed to initialize the connection" in refusal
    assert_guarded(lambda *arguments: hosts.output("stranger", *arguments)[0], proxy)
    for name, config in configs.items():
        hosts.start(name, *supernode(name), f"--node-config={config}")
    assert (server.wait(600), guard.wait(60)) == (0, 0)
    (row,) = RunFolder(tmp_path / "server/runs/one").rounds()
    assert sorted(verdict["role"] for verdict in row["verdicts"]) == ["attacker", "honest"]
    assert all("surrogate-accuracy" in verdict["evidence"] for verdict in row["verdicts"])
    assert all(verdict["node"] > 1 for verdict in row["verdicts"])
    assert sorted(row["names"].values()) == ["attacker", "clinic"]


@pytest.mark.parametrize(
    ("ahead", "said"), [(0, None), (2, None), (-200, None), (7, "ahead of"), (-400, "behind")]
)
def test_a_site_says_when_flower_will_refuse_its_clock(tmp_path, monkeypatch, capsys, ahead, said):
    class Proxy(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        def date_time_string(self):
            return super().date_time_string(time.time() - ahead)

    monkeypatch.syspath_prepend(ROOT / "docker")
    monkeypatch.chdir(tmp_path)
    key, certificate = tmp_path / "proxy.key", tmp_path / "public/server.crt"
    import_module("services.keys").tls_identity(key, certificate, ["127.0.0.1"])
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setattr(sys, "argv", ["site", f"--superlink=127.0.0.1:{proxy.server_port}"])
        monkeypatch.setattr(os, "execvp", lambda *_: None)
        runpy.run_module("services.site", run_name="__main__")
    found = re.search(r"clock is about \d+ s (.*) the server's", capsys.readouterr().err)
    assert (found and found[1]) == said


def test_the_server_fails_when_its_run_does(hosts, tiny_data, tmp_path):
    (tmp_path / "server/sites/absent.pub").write_text(hosts.output("a", "-m", "services.site")[0])
    (tmp_path / "server/sites/broken.pub").write_text("no key")
    hosts.environment["SEPAL_SETTINGS"] = pairs(tiny_settings(tiny_data, per_round=1, timeout=1))
    log, status = hosts.output("server", "-m", "services.server")
    assert status == 1
    assert "left out broken:" in log
    assert "only 0 of 2 nodes connected in 1 s" in log.partition("Sepal failed")[2]
