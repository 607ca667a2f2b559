"""Find out who the nodes are. Only the harness knows this; no defense does."""

import time
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any

from flwr.app import Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.superlink.grid import InMemoryGrid

from client_app.protocol import BRIEFING
from flwr_sepal.errors import RunError, SetupError
from flwr_sepal.experiment.settings import Settings
from flwr_sepal.experiment.task import Task
from flwr_sepal.flower.local import LocalGrid


@dataclass(frozen=True)
class Member:
    """A node. `name` is its lasting identity: its partition in simulation, its node id otherwise.

    `rank` numbers the malicious nodes, and is None for an honest one.
    """

    address: int
    name: int
    rank: int | None


class Roster:
    """Waits for the federation, fits the settings to it, and greets nodes that join later."""

    def __init__(self, grid: Grid, settings: Settings) -> None:
        self.grid, self.settings = grid, settings
        self.simulated = isinstance(grid, InMemoryGrid | LocalGrid)
        self._claims: dict[int, dict[str, Any]] = {}
        nodes = self._wait_for(1)["num-partitions"] if self.simulated else settings.clients
        if nodes == "auto":
            nodes = self._wait_for(2).get("num-partitions", len(self._claims))
        self._wait_for(nodes)
        if not self.simulated and settings.attack != "none":
            claimed = sum(claims.get("malicious") is True for claims in self._claims.values())
            self.settings = settings.model_copy(update={"clients": nodes, "attackers": claimed})
        self.settings = self.settings.on_nodes(nodes)
        if (
            self.simulated
            and settings.clients != nodes
            and (nodes == 2 or settings.clients != "auto")
        ):
            log(
                WARNING,
                "Sepal runs on the %d nodes that Flower gave it, %d of them malicious. To ask for "
                "more, add: --federation-config 'num-supernodes=%d client-resources-num-cpus=1'",
                nodes,
                self.settings.malicious,
                max(settings.nodes, nodes + 1),
            )

    def members(self) -> list[Member]:
        """List the connected nodes in the order of their names, once they can fill a round."""
        self._wait_for(self.settings.sampled)
        connected = self._greet()
        if self.simulated:
            names = {node: self._claims[node]["partition-id"] for node in connected}
            attackers = Task(self.settings).malicious_partitions()
        else:
            names = {node: node for node in connected}
            attackers = [n for n, claims in self._claims.items() if claims.get("malicious") is True]
        ranks = {name: rank for rank, name in enumerate(attackers) if self.settings.malicious}
        members = [Member(node, name, ranks.get(name)) for node, name in names.items()]
        return sorted(members, key=lambda member: member.name)

    def _greet(self) -> list[int]:
        """Ask new nodes who they are, and return the connected ones that have answered."""
        connected = sorted(self.grid.get_node_ids())
        if new := [node for node in connected if node not in self._claims]:
            questions = [Message(RecordDict(), node, "query.identify") for node in new]
            for reply in self.grid.send_and_receive(questions, timeout=self.settings.timeout):
                if reply.has_content():
                    claims = reply.content.config_records.get(BRIEFING, {})  # type: ignore[var-annotated]
                    self._claims[reply.metadata.src_node_id] = dict(claims)
                elif self.simulated:
                    raise RunError(f"a simulated node could not start: {reply.error.reason}")
                else:
                    log(WARNING, "Sepal could not greet a node: %s", reply.error.reason)
        return [node for node in connected if node in self._claims]

    def _wait_for(self, count: int) -> dict[str, Any]:
        """Wait until enough nodes have answered, and return what the first one said."""
        deadline, reported = time.monotonic() + self.settings.timeout, -1
        while len(ready := self._greet()) < count:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"only {len(ready)} of {count} nodes answered in {self.settings.timeout:g} s; "
                    "start more nodes, lower clients, or raise timeout"
                )
            if len(ready) != reported:
                reported = len(ready)
                log(INFO, "Sepal is waiting for nodes: %d of %d", reported, count)
            time.sleep(0.5)
        return self._claims[ready[0]]
