"""The plain app, defended by SuDA. Its clients also train on the surrogate data."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import Tensor, nn

from flwr_sepal import Defended, SuDA, SurrogateLoss, receive_surrogate

server = ServerApp()
client = ClientApp()


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 12, 5, 2, 2), nn.ReLU(), nn.Conv2d(12, 24, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(24 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
        )


@cache
def load(path: str, split: str) -> tuple[Tensor, Tensor]:
    """Read an .npz file, or without one the sample of Fashion-MNIST that comes with Sepal."""
    with np.load(path or str(files("flwr_sepal.data") / "fashion-mnist-sample.npz")) as file:
        images, labels = file[f"x_{split}"], file[f"y_{split}"]
    return torch.tensor(images).view(-1, 1, 28, 28) / 255, torch.tensor(labels).long()


def own_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    images, labels = load(str(context.run_config["data"]), split)
    node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    return images[node::nodes], labels[node::nodes]


def received(message: Message) -> Net:
    model = Net()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    model, (images, labels) = received(message), own_data(context, "train")
    loss = SurrogateLoss(receive_surrogate(message, context))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for batch in torch.randperm(len(labels)).split(32):
        optimizer.zero_grad()
        loss(model, images[batch], labels[batch]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    images, labels = own_data(context, "test")
    accuracy = (received(message)(images).argmax(1) == labels).float().mean().item()
    metrics = MetricRecord({"num-examples": len(labels), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = Defended(FedAvg(), model=Net(), input_shape=(1, 28, 28), defense=SuDA())
    strategy.start(grid, ArrayRecord(Net().state_dict()), int(context.run_config["rounds"]))
