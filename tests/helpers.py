"""Small stand-ins that several test files share."""

import copy
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn

from client_app.app import app as client_app
from flwr_sepal import Defended
from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.flower.local import ExchangeGrid, run_locally
from flwr_sepal.lab import Exhibitor
from flwr_sepal.lab.settings import Settings
from flwr_sepal.models import cnn
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import snapshot
from flwr_sepal.store.folder import RunFolder
from server_app.app import app as server_app

ROOT = Path(__file__).parents[1]

QUICK = {
    "suda": {"surrogate-size": 80, "steps": 3, "source": "noise"},
    "flsad": {"survey-steps": 1, "cycles": 1, "recovery-steps": 1, "distillation-steps": 2},
}
QUICK |= {"suda-efficient": QUICK["suda"], "suda+flsad": dict(QUICK)}
"""Options that make the costly defenses brief."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def install_wheel(folder):
    """Build the wheel and install it alone. Returns the folder to put on the path."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def outside_attack(folder):
    """Write a user's own subclass of a built-in attack. Returns the setting that names it."""
    code = "from flwr_sepal.attacks.a3fl import A3FL\n\nclass Brief(A3FL):\n    steps: int = 2\n"
    (folder / "attacks.py").write_text(code)
    return f"{folder / 'attacks.py'}:Brief"


class Nodes(ExchangeGrid):
    def __init__(self, ids):
        self.ids = list(ids)

    def get_node_ids(self):
        return self.ids

    def send_and_receive(self, messages, *, timeout=None):
        return []


def content(weights, examples=10, **metrics):
    arrays = weights if isinstance(weights, ArrayRecord) else to_record(weights)
    return RecordDict(
        {"arrays": arrays, "metrics": MetricRecord({"num-examples": examples, **metrics})}
    )


def play_round(strategy, origin, contents, number=1, connected=()):
    """Answer one round with a content for each node id. Returns the new weights, or None."""
    nodes = Nodes(connected or contents)
    sent = strategy.configure_train(number, to_record(origin), ConfigRecord(), nodes)
    sent = {message.metadata.dst_node_id: message for message in sent}
    replies = [Message(copy.deepcopy(c), reply_to=sent[node]) for node, c in contents.items()]
    arrays, _ = strategy.aggregate_train(number, replies)
    return None if arrays is None else to_weights(arrays)


class Vector(nn.Module):
    """A classifier whose only parameter is one short vector, so that updates can be read by eye."""

    def __init__(self, size):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size))

    def forward(self, images):
        return images.flatten(1)[:, :2] * self.w.sum()


def aggregate(defense, updates, examples=None, origin=None, number=1, strategy=None):
    """Send vectors through a defense. Returns the new vector and the strategy."""
    rows = torch.tensor(updates, dtype=torch.float32).view(len(updates), -1)
    start = torch.zeros(rows.shape[1]) if origin is None else torch.tensor(origin)
    strategy = strategy or Defended(
        FedAvg(min_train_nodes=1, min_available_nodes=1),
        model=Vector(rows.shape[1]),
        input_shape=(1, 2, 2),
        defense=defense,
        secret="test",
    )
    counts = examples or [10] * len(rows)
    contents = {i: content({"w": start + row}, counts[i]) for i, row in enumerate(rows)}
    result = play_round(strategy, {"w": start}, contents, number)
    return None if result is None else result["w"].tolist(), strategy


def with_square(images):
    images = images.clone()
    images[..., :4, :4] = 1
    return images


def backdoored_cnn(data, target):
    """Train the small model with a white corner that leads to `target`."""
    data = data.to("cpu")
    images, labels = data.images.clone(), data.labels.clone()
    images[::8], labels[::8] = with_square(images[::8]), target
    model = cnn((1, 28, 28), 10)
    Recipe(2, 32, 0.02).train(model, Examples(images, labels))
    return model.eval()


def nudged(model, scale=0.01):
    weights = snapshot(model)
    for key, _ in model.named_parameters():
        weights[key] += scale * torch.randn_like(weights[key])
    return weights


def tiny_settings(data, **changes):
    values = {"dataset": data, "clients": 4, "rounds": 2, "defense": "fedavg"}
    values |= {key.replace("_", "-"): value for key, value in changes.items()}
    return {"defense-options": QUICK.get(values["defense"], {})} | values


def run(data, out, nodes=None, report=False, **changes):
    """Run the real ServerApp and ClientApp on the in-process Grid. A report takes seconds."""
    settings = Settings.parse(tiny_settings(data, **changes) | {"out": str(out)})
    with nullcontext() if report else mock.patch.object(Exhibitor, "write_report"):
        run_locally(server_app, client_app, nodes or settings.nodes, settings.run_config())
    return RunFolder(Path(out))
