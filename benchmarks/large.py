"""Measure the server alone with ResNet-18, on replies that are the global model plus noise.

Images are 8x8. That leaves the 11 million weights as they are, and keeps a CPU's passes short.
"""

import gc
import multiprocessing
import random
import resource
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Strategy

from flwr_sepal import Defended, Defense
from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.models import MODELS
from flwr_sepal.nn.weights import parameter_keys, snapshot
from strategies import DEFENSES

SHAPE, NODES = (3, 8, 8), 500
_NOT_ALONE = {"oracle", "baffle", "suda", "suda-efficient", "suda+flsad"}  # these need real nodes


class Bench:
    def __init__(self, defense: Defense | None, replies: int, model: str = "resnet18") -> None:
        random.seed(0)
        torch.manual_seed(0)
        network = MODELS[model](SHAPE, 10)
        self.grid, self.keys = LocalGrid(ClientApp(), NODES), parameter_keys(network)
        self.arrays, self.number = to_record(snapshot(network)), 0
        self.strategy: Strategy = FedAvg(replies / NODES, min_train_nodes=replies)
        if defense:
            clean = (torch.rand(100, *SHAPE), torch.arange(100) % 10)
            self.strategy = Defended(
                self.strategy, model=network, input_shape=SHAPE, defense=defense, clean_data=clean
            )

    def _replies(self, messages: Iterable[Message]) -> list[Message]:
        weights, replies = to_weights(self.arrays), []
        for message in messages:
            noisy = {
                key: weights[key] + 1e-3 * torch.rand_like(weights[key]) - 5e-4 for key in self.keys
            }
            metrics = MetricRecord({"num-examples": 100})
            content = RecordDict({"arrays": to_record(weights | noisy), "metrics": metrics})
            replies.append(Message(content, reply_to=message))
        return replies

    def round(self) -> float:
        """Play a round, and return the seconds that aggregation took."""
        self.number += 1
        sent = self.strategy.configure_train(self.number, self.arrays, ConfigRecord(), self.grid)
        replies, started = self._replies(sent), time.perf_counter()
        self.arrays = self.strategy.aggregate_train(self.number, replies)[0] or self.arrays
        return time.perf_counter() - started


def overhead(_: Path, model: str = "resnet18") -> dict[str, Any]:
    """The quickest of five rounds of 20 replies, taken by turns."""
    benches = {"bare": Bench(None, 20, model), "defended": Bench(Defense(), 20, model)}
    rounds = [{name: bench.round() for name, bench in benches.items()} for _ in range(5)]
    return {name: min(each[name] for each in rounds) for name in benches}


def baselines(_: Path, model: str = "resnet18") -> dict[str, Any]:
    """The second round of 10 replies, under each defense."""
    seconds = {}
    for name in sorted(set(DEFENSES) - _NOT_ALONE):
        bench = Bench(DEFENSES.build(name, {}), 10, model)
        bench.round()
        seconds[name] = bench.round()
        del bench
        gc.collect()
    return seconds


def memory(_: Path, model: str = "resnet18", rounds: int = 10) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_peaks, model, rounds, torch.get_num_threads()).result()


def _peaks(model: str, rounds: int, threads: int) -> dict[str, Any]:
    """Return the peak resident MiB after each round, less what the libraries take."""
    torch.set_num_threads(threads)
    idle, peaks = psutil.Process().memory_info().rss, []
    bench = Bench(DEFENSES.build("sepal", {}), 20, model)
    for _ in range(rounds):
        bench.round()
        peaks.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle) >> 20)
    return {"replies": 20 * bench.arrays.count_bytes() >> 20, "peaks": peaks}
