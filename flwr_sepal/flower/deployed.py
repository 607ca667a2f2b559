"""Fetch a deployment's replies so that no node can spoil, hold up or forge another's."""

import time
from collections.abc import Iterable
from logging import WARNING
from threading import Thread
from typing import Any, cast

from flwr.app import Error, Message
from flwr.common import log
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid

_PULL_SECONDS = 3.0
_TURN_SECONDS = 1.0  # a download that takes longer goes on beside the others


def forgiving(grid: Grid) -> Grid:
    """Wrap a deployment's Grid. Simulated replies are never uploaded, so others need nothing."""
    return cast(Grid, DeployedGrid(grid)) if isinstance(grid, HttpGrid) else grid


class DeployedGrid:
    """Fetches replies one by one, and names each after the node that its message went to.

    The SuperLink checks a reply's envelope, but Flower's Grid returns the object that the node
    uploaded, with whatever sender that claims. It also loses all replies when one cannot be
    decoded, and waits for an unfinished upload whatever the timeout.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        pushed = zip(self._grid.push_messages(messages), messages, strict=False)
        fetches = [_Fetch(self._grid, name, message) for name, message in pushed if name]
        if timeout is None:  # no reply is accepted once its message has expired
            timeout = max((message.metadata.ttl for message in messages), default=0.0)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(fetch.reply is None for fetch in fetches):
            time.sleep(_PULL_SECONDS)
            for fetch in fetches:
                fetch.poll(min(_TURN_SECONDS, deadline + _TURN_SECONDS - time.monotonic()))
        return [fetch.reply for fetch in fetches if fetch.reply is not None]


class _Fetch:
    """The wait for one message's reply."""

    def __init__(self, grid: Grid, message_id: str, message: Message) -> None:
        self._grid, self._message_id, self._message = grid, message_id, message
        self._thread = Thread()
        self.reply: Message | None = None

    def poll(self, seconds: float) -> None:
        """Ask for the reply, unless that is under way. Flower's call cannot be interrupted."""
        if not self._thread.is_alive() and self.reply is None:
            self._thread = Thread(target=self._pull, daemon=True)
            self._thread.start()
            self._thread.join(seconds)

    def _pull(self) -> None:
        try:
            for sent in self._grid.pull_messages([self._message_id]):
                body = sent.content if sent.has_content() else sent.error
                self.reply = Message(body, reply_to=self._message)
        except Exception as error:  # a node's bytes decide which kind
            node = self._message.metadata.dst_node_id
            log(WARNING, "Sepal could not read the reply of node %d: %.200r", node, error)
            unread = Error(ErrorCode.UNKNOWN, "the reply could not be read")
            self.reply = Message(unread, reply_to=self._message)
