"""Run a ServerApp and a ClientApp in this process, for tests and benchmarks only."""

import copy
import secrets
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.task_identity import TaskIdentity

_CLIENT_APP_RAISED = 2


class ExchangeGrid(Grid):
    """A Grid with only the calls that strategies make: list the nodes, and exchange messages."""

    def _unsupported(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("this Grid offers only get_node_ids and send_and_receive")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


class LocalGrid(ExchangeGrid):
    """A simulated federation without Ray.

    As in Flower's own simulation, node ids are random, replies come in no fixed order, messages
    are copied on their way, and an exception in a client becomes an error reply.
    """

    def __init__(self, app: ClientApp, nodes: int, run_config: Mapping[str, Any] = {}) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self._app = app
        self.contexts: dict[int, Context] = {}
        for partition in range(nodes):
            node = secrets.randbits(63)
            config = {"partition-id": partition, "num-partitions": nodes}
            self.contexts[node] = Context(1, node, {**config}, RecordDict(), dict(run_config))

    def get_node_ids(self) -> list[int]:
        return sorted(self.contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies = []
        for message in sorted(messages, key=lambda _: secrets.token_hex()):
            context = self.contexts[message.metadata.dst_node_id]
            try:
                replies.append(self._app(copy.deepcopy(message), context))
            except Exception:
                error = Error(_CLIENT_APP_RAISED, traceback.format_exc())
                replies.append(Message(error, reply_to=message))
        return replies


def run_locally(
    server: ServerApp, client: ClientApp, nodes: int, run_config: Mapping[str, Any]
) -> None:
    """Run the two apps to their end on a `LocalGrid`."""
    server(LocalGrid(client, nodes, run_config), Context(1, 1, {}, RecordDict(), dict(run_config)))
