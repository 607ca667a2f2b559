"""Let a defense consult nodes without knowing of messages."""

from collections.abc import Mapping
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from flwr_sepal.flower.arrays import to_record
from flwr_sepal.nn.weights import Weights

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class GridFederation:
    """A `Federation` over a Flower Grid. Nodes that fail or stay silent are left out."""

    grid: Grid

    def nodes(self) -> list[int]:
        return sorted(self.grid.get_node_ids())

    def ask(
        self, action: str, models: Mapping[int, Mapping[str, Weights]]
    ) -> dict[int, dict[str, object]]:
        messages = [
            Message(
                RecordDict({name: to_record(weights) for name, weights in named.items()}),
                node,
                f"{MessageType.QUERY}.{action}",
            )
            for node, named in models.items()
        ]
        return {
            reply.metadata.src_node_id: {
                key: value
                for record in reply.content.metric_records.values()
                for key, value in record.items()
            }
            for reply in self.grid.send_and_receive(messages, timeout=_TIMEOUT_SECONDS)
            if reply.has_content()
        }
