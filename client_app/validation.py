"""BaFFLe's validator: a node votes on a candidate global model, using its own data."""

from typing import cast

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict

from client_app.node import Node
from flwr_sepal.lab import to_weights
from flwr_sepal.toolkit import Classifier, default_device
from strategies.baffle import CANDIDATE, VOTE, class_errors, is_outlier

_MEMORY = "baffle-errors"
_EXAMPLES = 500


def vote(message: Message, context: Context) -> RecordDict:
    """The message names the accepted models, oldest first, and holds those new to this node."""
    node = Node.of(message, context)
    if node.attacking:
        return RecordDict({"metrics": MetricRecord({VOTE: 0})})
    classifier = Classifier(node.task.initial_model(), node.task.dataset.shape).to(default_device())
    data, known = node.data()[:_EXAMPLES], context.state.metric_records.get(_MEMORY, MetricRecord())
    errors = {}
    for name, record in message.content.array_records.items():
        if record:
            predicted = classifier.load(to_weights(record)).predict(data.images)
            errors[name] = class_errors(predicted, data.labels, classifier.classes).tolist()
        else:
            errors[name] = cast(list[float], known[name])
    candidate = errors.pop(CANDIDATE)
    context.state[_MEMORY] = MetricRecord({**errors})
    history = [errors[name] for name in sorted(errors, key=int)]
    poisoned = is_outlier(torch.tensor([*history, candidate]))
    return RecordDict({"metrics": MetricRecord({VOTE: int(poisoned)})})
