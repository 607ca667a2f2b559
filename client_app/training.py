"""One round of local training."""

import time
from typing import cast

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from torch import nn

from client_app.node import Node
from client_app.protocol import BRIEFING, TRIGGER
from flwr_sepal import SurrogateLoss, receive_surrogate
from flwr_sepal.lab import to_record, to_weights
from flwr_sepal.toolkit import Examples, Recipe, default_device, plain_loss, seeded, snapshot


def train_node(message: Message, context: Context) -> RecordDict:
    node = Node.of(message, context)
    settings, config = node.task.settings, message.content.config_records["config"]
    number = cast(int, config["server-round"])
    recipe = Recipe(
        settings.local_epochs,
        settings.batch_size,
        settings.learning_rate * settings.learning_rate_decay ** (number - 1),
        settings.momentum,
        settings.weight_decay,
        cast(float, config.get("proximal-mu", 0.0)),
    )
    model, data = node.task.initial_model().to(default_device()), node.data()
    model.load_state_dict(to_weights(message.content.array_records["arrays"]))
    surrogate = receive_surrogate(message, context)
    loss = None if surrogate is None else SurrogateLoss(surrogate, settings.align_weight)

    started = time.perf_counter()
    with seeded(settings.seed, "train", node.partition, number):
        if node.attacking:
            reply = _attack(node, message, model, data, recipe, loss)
        else:
            recipe.train(model, data, loss or plain_loss)
            reply = RecordDict({"arrays": to_record(snapshot(model))})
    reply[BRIEFING] = ConfigRecord({"seconds": time.perf_counter() - started})
    reply["metrics"] = MetricRecord(
        {"num-examples": len(data), "local-steps": recipe.effective_steps(data)}
    )
    return reply


def _attack(
    node: Node,
    message: Message,
    model: nn.Module,
    data: Examples,
    recipe: Recipe,
    loss: SurrogateLoss | None,
) -> RecordDict:
    from client_app.catalog import CATALOG  # honest nodes never load the attacks
    from flwr_sepal import Scene
    from flwr_sepal.lab import Campaign

    campaign, rank = Campaign.of(node.task, CATALOG), node.briefing["rank"]
    backdoor = campaign.backdoor(rank)
    if TRIGGER in message.content:
        backdoor.trigger.load_state_dict(to_weights(message.content.array_records[TRIGGER]))
    backdoor.trigger.to(default_device())
    ratio, share = node.task.settings.poison_ratio, node.briefing["share"]
    scene = Scene(model, snapshot(model), data, recipe, loss, backdoor, ratio, rank, share)
    reply = RecordDict({"arrays": to_record(campaign.attack.run(scene))})
    if campaign.learns_triggers:
        reply[TRIGGER] = to_record(snapshot(backdoor.trigger))
    return reply
