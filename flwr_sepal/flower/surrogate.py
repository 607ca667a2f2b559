"""Send surrogate data to each node once, and keep it there."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict

from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.nn.images import Examples

RECORD = "sepal-surrogate"
_FLAG = "sepal-uses-surrogate"


class SurrogateSender:
    """The server's side. It attaches the data until a node has answered without an error."""

    def __init__(self, surrogate: Examples) -> None:
        self._record = to_record({"images": surrogate.images, "labels": surrogate.labels})
        self._holders: set[int] = set()

    def announce(self, config: ConfigRecord) -> None:
        config[_FLAG] = True

    def attach(self, messages: Iterable[Message]) -> None:
        for message in messages:
            node = message.metadata.dst_node_id
            if node not in self._holders:
                message.content = RecordDict({**message.content, RECORD: self._record})
            self._holders.discard(node)

    def confirm(self, replies: Iterable[Message]) -> None:
        self._holders |= {reply.metadata.src_node_id for reply in replies if reply.has_content()}


def receive_surrogate(message: Message, context: Context) -> Examples | None:
    """Return the surrogate data for a training message, or None if the server uses none.

    The data arrives with a node's first message and stays in ``context.state``.
    """
    if RECORD in message.content:
        context.state[RECORD] = message.content[RECORD]
    if not any(config.get(_FLAG) for config in message.content.config_records.values()):
        return None
    record = context.state.get(RECORD)
    if not isinstance(record, ArrayRecord):
        raise RuntimeError("this node has lost its surrogate data; the server will send it again")
    return Examples(**to_weights(record))
