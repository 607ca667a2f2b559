"""Run one experiment."""

import time
from logging import INFO

import torch
from flwr.app import ConfigRecord, Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save

from attacks.campaign import Campaign
from flwr_sepal.classifier import Classifier
from flwr_sepal.errors import RunError
from flwr_sepal.experiment.folder import SCORED_ROUNDS, RunFolder, progress_line, summarize
from flwr_sepal.experiment.settings import Settings
from flwr_sepal.experiment.task import Task
from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.images import to_png
from flwr_sepal.runtime import default_device, derive_seed
from flwr_sepal.weights import snapshot
from server_app.harness import Harness
from server_app.preflight import check
from server_app.roster import Roster
from server_app.scoring import score, spread
from server_app.strategy import build_strategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    asked, faults = Settings.salvage(context.run_config)
    torch.set_num_threads(asked.threads)
    folder, roster = RunFolder.unused(asked.out), Roster(grid, asked)
    mistyped = {key: value for key, value in context.run_config.items() if key in faults}
    settings = check(roster.settings.model_dump() | mistyped)
    run_rounds(Task(settings), roster, folder)


def run_rounds(task: Task, roster: Roster, folder: RunFolder) -> None:
    settings, model = task.settings, task.initial_model()
    # Clients know the seed, so only a simulation may derive the defense's secret from it.
    secret = str(derive_seed(settings.seed, "secret")) if roster.simulated else None
    strategy, campaign = build_strategy(task, secret), Campaign.of(task)
    harness = Harness(roster, campaign)
    scorer = Classifier(model, task.dataset.shape).to(default_device())
    test, arrays = task.dataset.test.to("cpu"), to_record(snapshot(model))
    folder.begin(settings.portable())
    log(INFO, "Sepal writes this run to %s", folder.path)
    strategy.summary()

    for number in range(1, settings.rounds + 1):
        started = time.perf_counter()
        harness.begin_round(number)
        messages = strategy.configure_train(number, arrays, ConfigRecord(), harness)
        replies = harness.send_and_receive(messages, timeout=settings.timeout)
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        # A real node may fail for its own reasons. A simulated one that does spoils the result.
        if errors and (roster.simulated or (number == 1 and len(errors) == len(replies))):
            raise RunError(f"{len(errors)} nodes failed in round {number}: {errors[0]}")
        arrays = strategy.aggregate_train(number, replies)[0] or arrays
        assert strategy.record is not None
        row = strategy.record.to_json()
        for verdict in row["verdicts"]:
            verdict["role"] = harness.role(verdict["node"])
            if (picture := strategy.record.verdicts[verdict["node"]].trigger) is not None:
                verdict["trigger"] = folder.add_trigger(to_png(picture))
        row["client_seconds"] = harness.client_seconds
        row["round_seconds"] = time.perf_counter() - started
        early = number <= settings.rounds - SCORED_ROUNDS
        examples = spread(test, settings.progress_size) if early else test
        row |= score(scorer.load(to_weights(arrays)), examples, campaign.backdoors)
        folder.add_round(row)
        harness.end_round(row)
        log(INFO, "Sepal %s", progress_line(row, settings.rounds))

    folder.model_path.write_bytes(save(to_weights(arrays), folder.metadata))
    runtime = {"grid": type(roster.grid).__name__, "device": default_device().type}
    folder.finish(summarize(folder.rounds()) | runtime | {"settings": settings.portable()})
