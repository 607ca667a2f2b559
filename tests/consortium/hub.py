"""The server of docs/operating.md."""

import json
import os
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from flwr_sepal import Defended
from flwr_sepal.store.files import write_whole

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, 32), nn.ReLU(), nn.Linear(32, 4))
    strategy = Defended(
        FedAvg(min_train_nodes=4, min_available_nodes=4, fraction_evaluate=0),
        model=model,
        input_shape=(1, 14, 14),
        secret="the same in every test",
        mode=config["mode"],
        folder=config["folder"],
        names=json.loads(config["names"]),
    )

    def pause(*_):
        """Wait between rounds until the test removes the file, which holds this process's id."""
        if config["pause"]:
            write_whole(paused := Path(config["pause"]), b"%d" % os.getpid())
            while paused.exists():
                time.sleep(0.2)

    weights = strategy.latest_weights or model.state_dict()
    strategy.start(grid, ArrayRecord(weights), config["rounds"], evaluate_fn=pause)
