"""Find out who the nodes are. Only the harness knows this; no defense does."""

import time
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.superlink.grid import InMemoryGrid

from client_app.protocol import BRIEFING
from flwr_sepal import RunError, SetupError
from flwr_sepal.lab import LocalGrid, Settings, Task, forgiving

QUIET_SECONDS = 15.0
"""Under `clients=auto`, a deployment is complete once no node has joined for this long."""

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Member:
    """A node. `name` is its lasting identity: its partition in simulation, its node id otherwise,
    or the id that the same named site had before.

    `rank` numbers the malicious nodes, and is None for an honest one.
    """

    address: int
    name: int
    rank: int | None


class Roster:
    """Waits for the federation, fits the settings to it, and greets each node once.

    A deployed node's answer can do one thing: volunteer that node for the experiment's attack.
    """

    def __init__(self, grid: Grid, settings: Settings) -> None:
        self.grid = forgiving(grid)
        self.settings = settings
        self.simulated = isinstance(grid, InMemoryGrid | LocalGrid)
        self.lasting_ids: dict[int, int] = {}
        self._claims: dict[int, dict[str, Any]] = {}
        self.settings = self._fit_simulation() if self.simulated else self._fit_deployment()

    def members(self) -> list[Member]:
        """List the nodes that a round can sample, in the order of their names.

        If too few are connected, absent ones fill the round and count as silent in it.
        """
        connected = self._wait_for(1)
        self._greet(connected)
        absent = [node for node in self._claims if node not in connected]
        nodes = connected + absent[: max(0, self.settings.sampled - len(connected))]
        if self.simulated:
            names = {node: self._claims[node]["partition-id"] for node in nodes}
            attackers = Task(self.settings).malicious_partitions()
        else:
            names = {node: self.lasting_ids.get(node, node) for node in nodes}
            attackers = [self.lasting_ids.get(node, node) for node in self._volunteers()]
        ranks = {name: rank for rank, name in enumerate(attackers) if self.settings.malicious}
        members = [Member(node, name, ranks.get(name)) for node, name in names.items()]
        return sorted(members, key=lambda member: member.name)

    def _fit_simulation(self) -> Settings:
        asked, first = self.settings, self._wait_for(1)
        self._greet(first)
        nodes = self._claims[first[0]]["num-partitions"]
        self._greet(self._wait_for(nodes))
        fitted = asked.on_nodes(nodes)
        if asked.clients != nodes and (nodes == 2 or asked.clients != "auto"):
            log(
                WARNING,
                "Sepal runs on the %d nodes that Flower gave it, %d of them malicious. To ask for "
                "more, add: --federation-config 'num-supernodes=%d client-resources-num-cpus=1'",
                nodes,
                fitted.malicious,
                max(asked.nodes, nodes + 1),
            )
        return fitted

    def _fit_deployment(self) -> Settings:
        asked = self.settings
        if asked.clients == "auto":
            connected = self._wait_for(2 if asked.per_round == "auto" else asked.per_round)
            connected = self._settle(connected)
            nodes = len(connected)
        else:
            nodes = asked.clients
            connected = self._wait_for(nodes, enough=asked.sampled)
        self._greet(connected)
        attackers = min(nodes, len(self._volunteers()))
        return asked.model_copy(update={"clients": nodes, "attackers": attackers}).on_nodes(nodes)

    def _volunteers(self) -> list[int]:
        return [node for node, claims in self._claims.items() if claims.get("malicious") is True]

    def _greet(self, nodes: list[int]) -> None:
        """Ask new nodes who they are. A deployed one that does not say is not asked again."""
        new = [node for node in nodes if node not in self._claims]
        if not new:
            return
        questions = [Message(RecordDict(), node, "query.identify") for node in new]
        answers = {}
        for reply in self.grid.send_and_receive(questions, timeout=self.settings.timeout):
            if reply.has_content():
                answers[reply.metadata.src_node_id] = reply.content.get(BRIEFING)
            elif self.simulated:
                raise RunError(f"a simulated node could not start: {reply.error.reason}")
        for node in new:
            if isinstance(answer := answers.get(node), ConfigRecord):
                self._claims[node] = dict(answer)
            elif self.simulated:
                raise RunError(f"a simulated node was silent for {self.settings.timeout:g} s")
            else:
                log(WARNING, "Sepal got no greeting from node %d, and scores it as honest", node)
                self._claims[node] = {}

    def _wait_for(self, count: int, enough: int | None = None) -> list[int]:
        """Return the connected nodes once there are `count`, or `enough` when time is up."""
        deadline, reported = time.monotonic() + self.settings.timeout, -1
        while len(nodes := sorted(self.grid.get_node_ids())) < count:
            if time.monotonic() > deadline:
                lack = (
                    f"only {len(nodes)} of {count} nodes connected in {self.settings.timeout:g} s"
                )
                if len(nodes) < (enough or count):
                    raise SetupError(
                        f"{lack}; start more nodes, lower clients, or raise timeout. Flower also "
                        "refuses a node whose clock is 5 s ahead of the server's"
                    )
                log(WARNING, "Sepal starts anyway: %s", lack)
                break
            if len(nodes) != reported:
                reported = len(nodes)
                log(INFO, "Sepal is waiting for nodes: %d of %d", reported, count)
            time.sleep(_POLL_SECONDS)
        return nodes

    def _settle(self, nodes: list[int]) -> list[int]:
        """Add the nodes that connect, until a quiet spell brings no new one or time is up."""
        seen, deadline = set(nodes), time.monotonic() + self.settings.timeout
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(QUIET_SECONDS, left))
            if not (new := set(self.grid.get_node_ids()) - seen):
                break
            seen |= new
        return sorted(seen)
