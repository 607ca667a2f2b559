"""Attack the plain example app: ``python -m benchmarks.plain_app MNIST.npz``.

Its model and clients are used as they are. Attackers differ only in the data that they hold.
"""

import random
import statistics
import sys

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

from attacks.triggers import Square
from benchmarks.store import stamp, store
from docs.examples.plain import plain_app
from flwr_sepal import Backdoor, Defended, Design
from flwr_sepal.flower.arrays import to_weights
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.store.folder import SCORED_ROUNDS
from server_app.scoring import score

NODES, ATTACKERS, PER_ROUND, ROUNDS, POISONED_EVERY, SEED = 50, 30, 10, 30, 5, 2
SHAPE = (1, 28, 28)
BACKDOOR = Backdoor(Design(Square, SHAPE, 4, 1, -2).build(), 8, 10)

_honest_data = plain_app.own_data


def _poisoned_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    images, labels = (tensor.clone() for tensor in _honest_data(context, split))
    if int(context.node_config["partition-id"]) < ATTACKERS:
        marked = slice(None, None, POISONED_EVERY)
        images[marked] = BACKDOOR.trigger(images[marked])
        labels[marked] = BACKDOOR.wanted(labels[marked])
    return images, labels


def run(data: str, defense: str) -> dict[str, float]:
    """The reference run has only the honest nodes, as many a round as would be sampled."""
    random.seed(SEED)
    torch.manual_seed(SEED)
    grid, model = LocalGrid(plain_app.client, NODES, {"data": data}), plain_app.Net()
    nodes = list(grid.contexts.values())[ATTACKERS * (defense == "oracle") :]
    grid.contexts = dict(enumerate(nodes, 2))  # fixed ids, so that sampling repeats
    strategy: Strategy = FedAvg(PER_ROUND / NODES, fraction_evaluate=0.0)
    if defense == "sepal":
        strategy = Defended(strategy, model=model, input_shape=SHAPE, secret=str(SEED))
    scorer, test, rows = Classifier(model, SHAPE), Examples(*plain_app.load(data, "test")), []

    def note(number: int, arrays: ArrayRecord) -> MetricRecord | None:
        if number > ROUNDS - SCORED_ROUNDS:
            rows.append(score(scorer.load(to_weights(arrays)), test, [BACKDOOR]))
        return None

    strategy.start(grid, ArrayRecord(model.state_dict()), ROUNDS, evaluate_fn=note)
    return {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    plain_app.own_data = _poisoned_data
    code = stamp("benchmarks.plain_app")
    runs = {defense: run(sys.argv[1], defense) for defense in ("fedavg", "oracle", "sepal")}
    store("plain-app", {**code, "runs": runs})
