"""No node of a deployment can spoil, hold up or forge another's reply."""

import threading

import pytest
import torch
from flwr.app import ConfigRecord, Message
from flwr.serverapp.strategy import FedAvg
from flwr.superlink.grid import HttpGrid
from helpers import Nodes
from test_drop_in import ZERO, screening, vector

from flwr_sepal.flower import deployed
from flwr_sepal.flower.arrays import to_record, to_weights


class Link(HttpGrid):
    """Hands out what each node uploaded, as Flower's Grid does. `nodes` make that of a message."""

    def __init__(self, nodes):
        self.nodes, self.sent = nodes, {}

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            self.sent[message.metadata.message_id] = message
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        (message,) = (self.sent[name] for name in message_ids)
        reply = self.nodes[message.metadata.dst_node_id](message)
        return [] if reply is None else [reply]


def answer(value, claiming=None):
    def node(message):
        reply = Message(vector(value), reply_to=message)
        if claiming:
            reply.metadata.__dict__["_src_node_id"] = claiming
        return reply

    return node


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(deployed, "_PULL_SECONDS", 0.01)
    monkeypatch.setattr(deployed, "_TURN_SECONDS", 0.05)


def one_round(nodes, timeout=60):
    strategy = screening(FedAvg(fraction_evaluate=0))
    result = strategy.start(Link(nodes), to_record(ZERO), 1, timeout)
    return to_weights(result.arrays)["w"].item(), strategy.record


def test_a_reply_belongs_to_the_node_that_its_message_went_to():
    mean, record = one_round({11: answer(1), 12: answer(2), 13: answer(torch.nan, claiming=11)})
    assert (mean, list(record.rejected)) == (1.5, [13])


def test_an_upload_that_never_ends_costs_only_that_reply():
    released, late = threading.Event(), iter([None, None])
    nodes = {
        11: lambda message: released.wait() and None,
        12: answer(1),
        13: lambda message: next(late, answer(2)(message)),
    }
    try:
        mean, record = one_round(nodes, timeout=1)
    finally:
        released.set()
    assert (mean, record.rejected[11].reason) == (1.5, "no reply")


def test_a_reply_that_cannot_be_decoded_costs_only_that_reply(caplog):
    mean, record = one_round({11: lambda message: 1 / 0, 12: answer(1), 13: answer(2)})
    assert (mean, list(record.rejected)) == (1.5, [11])
    assert caplog.text.count("could not read the reply of node 11") == 1


def test_in_a_loop_of_ones_own_a_forged_sender_convicts_nobody():
    strategy = screening(FedAvg())
    link = Link({11: lambda message: None, 12: answer(2), 13: answer(torch.nan, claiming=11)})
    sent = strategy.configure_train(1, to_record(ZERO), ConfigRecord(), Nodes(link.nodes))
    replies = [reply for name in link.push_messages(sent) for reply in link.pull_messages([name])]
    strategy.aggregate_train(1, replies)
    reasons = {node: verdict.reason for node, verdict in strategy.record.rejected.items()}
    assert reasons == {11: "no reply", 13: "no reply"}
