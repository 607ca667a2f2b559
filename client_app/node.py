"""What one node knows about itself while it handles a message."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from flwr.app import Context, Message

from client_app.protocol import BRIEFING
from flwr_sepal.experiment.settings import Settings
from flwr_sepal.experiment.task import Task
from flwr_sepal.images import Examples
from flwr_sepal.runtime import default_device


@lru_cache(maxsize=1)  # a simulation worker serves many nodes
def _task(config: tuple[tuple[str, Any], ...]) -> Task:
    return Task(Settings.parse(dict(config)))


@dataclass(frozen=True)
class Node:
    task: Task
    partition: int
    briefing: Mapping[str, Any]
    attacking: bool

    @classmethod
    def of(cls, message: Message, context: Context) -> Self:
        briefing: Mapping[str, Any] = message.content.config_records[BRIEFING]
        fitted = {key: briefing[key] for key in ("clients", "attackers")}
        task = _task(tuple({**context.run_config, **fitted}.items()))
        torch.set_num_threads(task.settings.threads)
        return cls(task, int(context.node_config["partition-id"]), briefing, "rank" in briefing)

    def data(self) -> Examples:
        return self.task.client_data(self.partition).to(default_device())
