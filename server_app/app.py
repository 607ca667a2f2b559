"""Run one experiment."""

import time
from contextlib import closing
from logging import INFO
from pathlib import Path
from typing import Any

import torch
from flwr.app import ConfigRecord, Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save

from client_app.catalog import CATALOG
from flwr_sepal import Defended, RunError, SetupError
from flwr_sepal.lab import (
    SCORED_ROUNDS,
    Board,
    Campaign,
    Checkpoint,
    Exhibitor,
    Provenance,
    RunFolder,
    Settings,
    Task,
    build_strategy,
    check,
    claim_folder,
    evenly_spaced,
    fingerprints,
    lasting_ids,
    progress_line,
    refuse_changed_inputs,
    refuse_changes,
    summarize,
    to_record,
    to_weights,
    with_stored_options,
)
from flwr_sepal.toolkit import Classifier, default_device, derive_seed, snapshot
from server_app.harness import Harness
from server_app.roster import Roster
from server_app.scoring import score

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    asked, faults = Settings.salvage(context.run_config)
    torch.set_num_threads(asked.threads)
    folder, roster = claim_folder(asked.out, asked.resume), Roster(grid, asked)
    mistyped = {key: value for key, value in context.run_config.items() if key in faults}
    values = with_stored_options(folder, roster.settings.model_dump()) | mistyped
    settings = check(values, catalog=CATALOG)
    with folder.writing():
        RunFolder.claim(str(folder.path), asked.resume)  # another run may have come meanwhile
        refuse_changes(folder, settings.portable())
        log(INFO, "Sepal writes this run to %s", folder.path)
        run = Run(Task(settings), roster, folder)
        with closing(run.strategy):
            run.complete()


class Run:
    """An experiment between two rounds: new, or as its folder's checkpoint left it."""

    def __init__(self, task: Task, roster: Roster, folder: RunFolder) -> None:
        self.settings, self.roster, self.folder = task.settings, roster, folder
        log(INFO, "Sepal read %s", task.dataset.describe())
        self.checkpoint = Checkpoint(folder.checkpoint_path)
        self.fingerprints = fingerprints(task, CATALOG)
        self.keys = Provenance(CATALOG, Path(__file__).parents[1]).of(task)
        saved, model = self.checkpoint.load(), task.initial_model()
        if saved:
            refuse_changed_inputs(task, self.fingerprints, saved)
        self.strategy = self._strategy(task, saved)
        self.campaign = Campaign.of(task, CATALOG)
        self.harness = Harness(roster, self.campaign, task.dataset.layout)
        self.scorer = Classifier(model, task.dataset.shape).to(default_device())
        self.test, self.weights, self.done = task.dataset.test.to("cpu"), task.first_weights, 0
        self.exhibitor = Exhibitor(task, self.campaign, self.scorer)
        if saved:
            self._restore(saved)
        self.weights = self.strategy.latest_weights or self.weights
        folder.begin(self.settings.portable(), self.done)
        for row in folder.rounds():
            self.harness.end_round(row)

    def complete(self) -> None:
        self.strategy.summary()
        board = self.settings.tensorboard and Board(self.folder.path / "tensorboard", self.done)
        while self.done < self.settings.rounds:
            row = self._play(self.done + 1)
            self.done += 1
            self.harness.end_round(row)
            try:
                self.folder.add_round(row)
                self.checkpoint.save(self._state())
            except OSError as error:
                raise RunError(
                    f"round {self.done} could not be stored in {self.folder.path} "
                    f"({error.strerror}); mend that, and resume from round {self.done - 1}"
                ) from error
            if board:
                board.add(row)
            log(INFO, "Sepal %s", progress_line(row, self.settings.rounds))
        self.exhibitor.write_report(self.folder, self.weights, self.strategy.guard.surrogate)
        runtime = {"grid": type(self.roster.grid).__name__, "device": default_device().type}
        origin = {"settings": self.settings.portable(), "keys": self.keys}
        summary = summarize(self.folder.rounds()) | runtime | origin
        self.folder.finish(save(self.weights, self.folder.metadata), summary)

    def _strategy(self, task: Task, saved: dict[str, Any] | None) -> Defended:
        settings, roster = self.settings, self.roster
        secret = saved.get("secret") if saved else None
        # Clients know the seed, so only a simulation's own secret may be derived from it.
        if roster.simulated and not (secret or settings.folder):
            secret = str(derive_seed(settings.seed, "secret"))
        if not roster.simulated:
            roster.lasting_ids = lasting_ids(settings, self.folder)
        names = {roster.lasting_ids.get(node, node): name for node, name in settings.names.items()}
        return build_strategy(task, secret, CATALOG, settings.folder, names)

    def _play(self, number: int) -> dict[str, Any]:
        settings, harness, strategy = self.settings, self.harness, self.strategy
        started = time.perf_counter()
        harness.begin_round(number)
        messages = strategy.configure_train(
            number, to_record(self.weights), ConfigRecord(), harness
        )
        replies = harness.send_and_receive(messages, timeout=settings.timeout)
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        # A real node may fail for its own reasons. A simulated one that does spoils the result.
        if errors and (self.roster.simulated or (number == 1 and len(errors) == settings.sampled)):
            raise RunError(f"{len(errors)} nodes failed in round {number}: {errors[0]}")
        if arrays := strategy.aggregate_train(number, replies)[0]:
            self.weights = to_weights(arrays)
        assert strategy.record is not None
        row = strategy.record.to_json(self.folder.add_trigger)
        row["round"] = number  # with `folder`, the record counts the rounds of earlier runs too
        for verdict in row["verdicts"]:
            verdict["role"] = harness.role(verdict["node"])
        row["client_seconds"] = harness.client_seconds
        row["round_seconds"] = time.perf_counter() - started
        if row["repaired"] and (repair := strategy.guard.journal.latest_repair):
            self.exhibitor.consider(repair)
        early = number <= settings.rounds - SCORED_ROUNDS
        examples = evenly_spaced(self.test, settings.progress_size) if early else self.test
        return row | score(self.scorer.load(self.weights), examples, self.campaign.backdoors)

    def _state(self) -> dict[str, Any]:
        """With `folder`, the defense's memory and the model are there."""
        return {
            "round": self.done,
            **self.fingerprints,
            **({} if self.settings.folder else self.strategy.guard.state()),
            "attention": (self.exhibitor.effect, self.exhibitor.attention),
            "triggers": [snapshot(backdoor.trigger) for backdoor in self.campaign.backdoors],
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        self.done = saved["round"]
        if not self.settings.folder:
            self.strategy.guard.restore(saved)
            self.weights = saved["model"]
        elif not self.strategy.latest_weights:
            raise SetupError(f"{self.settings.folder} has lost this run's model; restore it")
        self.exhibitor.effect, self.exhibitor.attention = saved.get("attention", (-1.0, ""))
        for backdoor, weights in zip(self.campaign.backdoors, saved["triggers"], strict=True):
            backdoor.trigger.load_state_dict(weights)
        log(INFO, "Sepal resumes after round %d", self.done)
