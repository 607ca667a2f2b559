"""Keep a round's replies when one of them cannot be decoded."""

import math
import time
from collections.abc import Iterable
from logging import WARNING
from typing import Any, cast

from flwr.app import Message
from flwr.common import log
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid

_PULL_SECONDS = 3.0


def forgiving(grid: Grid) -> Grid:
    """Wrap a deployment's Grid. Simulated replies are never encoded, so others need nothing."""
    return cast(Grid, DeployedGrid(grid)) if isinstance(grid, HttpGrid) else grid


class DeployedGrid:
    """Fetches replies one by one. Flower raises at one that it cannot decode, and loses all."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        waiting, replies = set(self._grid.push_messages(messages)), []
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while waiting and time.monotonic() < deadline:
            time.sleep(_PULL_SECONDS)
            for message_id in list(waiting):
                try:
                    if not (arrived := list(self._grid.pull_messages([message_id]))):
                        continue
                    replies += arrived
                except Exception as error:  # a node's bytes decide which kind
                    log(WARNING, "Sepal could not read a reply: %.200r", error)
                waiting.remove(message_id)
        return replies
