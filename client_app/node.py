"""What one node knows about itself while it handles a message."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from flwr.app import Context, Message

from client_app.protocol import BRIEFING
from flwr_sepal import SetupError
from flwr_sepal.lab import Layout, Settings, Task
from flwr_sepal.toolkit import Examples, default_device


@lru_cache(maxsize=1)  # a simulation worker serves many nodes
def _task(config: tuple[tuple[str, Any], ...], layout: Layout | None) -> Task:
    return Task(Settings.parse(dict(config)), layout)


@dataclass(frozen=True)
class Node:
    """A node trains on its partition of the run's data set, or on the `.npz` or image folder
    that `data` names in its node config."""

    task: Task
    partition: int
    briefing: Mapping[str, Any]
    attacking: bool

    @classmethod
    def of(cls, message: Message, context: Context) -> Self:
        briefing: Mapping[str, Any] = message.content.config_records[BRIEFING]
        fitted = {key: briefing[key] for key in ("clients", "attackers")}
        config, layout = context.node_config, None
        if "data" in config:
            fitted["dataset"] = config["data"]
            layout = Layout(tuple(briefing["shape"]), tuple(briefing["classes"]))
        elif config.get("partition-id") not in range(fitted["clients"]):
            raise SetupError(
                f"this node's config needs a partition-id from 0 to {fitted['clients'] - 1}, or "
                'data="FILE.npz"; if there are more nodes than that, raise clients'
            )
        task = _task(tuple({**context.run_config, **fitted}.items()), layout)
        torch.set_num_threads(task.settings.threads)
        return cls(task, int(config.get("partition-id", 0)), briefing, "rank" in briefing)

    def data(self) -> Examples:
        data = (
            self.task.dataset.train if self.task.layout else self.task.client_data(self.partition)
        )
        return data.to(default_device())
