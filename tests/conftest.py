import os

from flwr_sepal.lab.app import OFF_SWITCHES

os.environ.update(OFF_SWITCHES)  # before anything imports Flower

import numpy as np
import pytest
import torch
from flwr.supercore.task_identity import TaskIdentity
from hypothesis import settings

from flwr_sepal.data.datasets import SAMPLE, load_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # also for fixtures of a wider scope than the one below

SLOW_FILES = ["test_compose", "test_deployment", "test_runtime", "test_resume", "test_examples"]
"""Their tests start processes or play whole runs. The longest is first."""
SLOW_NAMES = {"browser", "both", "trained", "backdoored", "backdoored_cnn", "run", "subprocess"}
"""Fixtures and functions that train a model or start a process. A test that uses one is slow."""


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes more than about two seconds")


def pytest_collection_modifyitems(items):
    """Mark the slow tests. The longest files go first, so that parallel workers end together."""
    for item in items:
        used = {*item.fixturenames, *item.function.__code__.co_names}
        if item.path.stem in SLOW_FILES or SLOW_NAMES & used:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: [*SLOW_FILES, item.path.stem].index(item.path.stem))


@pytest.fixture(autouse=True)
def _repeatable():
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def fashion():
    return load_dataset(SAMPLE, "")


@pytest.fixture(scope="session")
def tiny_data(fashion, tmp_path_factory):
    """An .npz of four classes at 14x14, small enough for many whole runs."""
    arrays = {}
    for split, count in (("train", 600), ("test", 120)):
        examples = getattr(fashion, split)
        examples = examples[examples.labels < 4][:count]
        arrays[f"x_{split}"] = examples.images[:, 0, ::2, ::2].numpy()
        arrays[f"y_{split}"] = examples.labels.numpy()
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, **arrays)
    return str(path)
