"""Whole runs of the ServerApp and ClientApp on the in-process Grid."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, run
from safetensors.torch import load_file, save_file
from torch import nn

from attacks.triggers import Square
from client_app import training
from client_app.catalog import CATALOG
from flwr_sepal import Backdoor, Defended, Design, SetupError
from flwr_sepal.errors import RunError
from flwr_sepal.lab import Task, fingerprints, refuse_changed_inputs
from flwr_sepal.lab.config_files import read_experiment
from flwr_sepal.lab.stored_settings import stored_settings
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.store.folder import summarize
from server_app.scoring import score


def roles(folder):
    return [[verdict["role"] for verdict in row["verdicts"]] for row in folder.rounds()]


def test_the_run_folder_and_rerunning_its_config(tiny_data, tmp_path):
    first = run(tiny_data, tmp_path / "a", defense="suda+flsad", clients=6, per_round=3)
    summary = first.summary()
    assert summary["format-version"] == first.rounds()[0]["format-version"] == 1
    assert summary["defense_seconds"] > 0
    assert summary["client_seconds"] > 0
    cnn((1, 14, 14), 4).load_state_dict(load_file(first.model_path))
    stored = read_experiment([str(first.path / "config.yaml")])
    again, other = (run(tiny_data, tmp_path / f"{s}", **stored | {"seed": s}) for s in (0, 1))
    assert first.model_path.read_bytes() == again.model_path.read_bytes()
    assert first.model_path.read_bytes() != other.model_path.read_bytes()


def test_a_finished_run_is_never_overwritten(tiny_data, tmp_path):
    before = run(tiny_data, tmp_path, rounds=1).model_path.read_bytes()
    with pytest.raises(SetupError, match="holds a finished run"):
        run(tiny_data, tmp_path, seed=1)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_suda_composes_with_each_aggregator(tiny_data, tmp_path):
    models = {
        run(
            tiny_data, tmp_path / name, defense="suda", aggregator=name, batch_size=4
        ).model_path.read_bytes()
        for name in ("fedavg", "fedprox", "fednova")
    }
    assert len(models) == 3


def test_the_app_fits_itself_to_two_nodes_and_says_how_to_get_more(tiny_data, tmp_path, caplog):
    folder = run(tiny_data, tmp_path, nodes=2, clients=50, per_round=10, attackers=12)
    assert sorted(roles(folder)[0]) == ["attacker", "honest"]
    assert "num-supernodes=50" in caplog.text


def test_the_oracle_drops_exactly_the_attackers(tiny_data, tmp_path):
    summary = run(tiny_data, tmp_path / "a", defense="oracle", attackers=2).summary()
    assert (summary["attackers_rejected"], summary["honest_rejected"]) == (100, 0)
    clean = [run(tiny_data, tmp_path / d, defense=d, attack="none") for d in ("oracle", "fedavg")]
    assert clean[0].model_path.read_bytes() == clean[1].model_path.read_bytes()


@pytest.mark.parametrize(
    ("settings", "attackers"),
    [
        (
            {"participation": "fixed", "attack_period": 3, "attack_start": 2},
            [0, 1, 0, 0, 1, 0, 0, 1],
        ),
        ({"participation": "single-shot"}, [0, 1, 0, 0, 0, 0, 0, 0]),
        ({"attack_start": 6, "attack_end": 7, "per_round": 8}, [0, 0, 0, 0, 0, 4, 4, 0]),
    ],
)
def test_participation(tiny_data, tmp_path, settings, attackers):
    shared = {"clients": 8, "per_round": 2, "attackers": 4, "rounds": 8}
    folder = run(tiny_data, tmp_path, **shared | settings)
    assert [each.count("attacker") for each in roles(folder)] == attackers


@pytest.mark.slow
def test_a_run_starts_from_the_model_of_another(tiny_data, tmp_path):
    first = run(tiny_data, tmp_path / "first", attack="none")
    still = {
        "attack": "none",
        "rounds": 1,
        "learning_rate": 1e-12,
        "initial_model": str(first.path),
    }
    second = run(tiny_data, tmp_path / "second", **still)
    before, after = (load_file(each.model_path) for each in (first, second))
    assert torch.allclose(before["0.weight"], after["0.weight"], atol=1e-6)
    assert first.summary()["keys"]["data"] != second.summary()["keys"]["data"]
    with pytest.raises(SetupError, match=r"initial-model: .* does not fit the model"):
        run(tiny_data, tmp_path / "third", model="resnet10", **still)
    settings = stored_settings(second)
    saved = fingerprints(Task(settings), CATALOG)
    save_file(before | {"0.weight": -before["0.weight"]}, first.model_path)
    with pytest.raises(SetupError, match="put the earlier weights back"):
        refuse_changed_inputs(task := Task(settings), fingerprints(task, CATALOG), saved)


def test_the_defense_receives_nothing_of_the_harness(tiny_data, tmp_path, monkeypatch):
    seen, original = set(), Defended.aggregate_train

    def spy(self, number, replies):
        seen.update((tuple(r.content), tuple(r.content["metrics"])) for r in replies)
        return original(self, number, replies)

    monkeypatch.setattr(Defended, "aggregate_train", spy)
    run(tiny_data, tmp_path, attack="a3fl", attackers=2)
    assert seen == {(("arrays", "metrics"), ("num-examples", "local-steps"))}


def test_the_run_fails_when_simulated_nodes_do(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "train_node", lambda *_: 1 / 0)
    with pytest.raises(RunError, match=r"(?s)4 nodes failed.*division by zero"):
        run(tiny_data, tmp_path)
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.slow
def test_suda_rejects_few_of_twenty_honest_clients(fashion, tmp_path):
    images, labels = fashion.train.images[:, 0, ::2, ::2].numpy(), fashion.train.labels.numpy()
    data = str(tmp_path / "half.npz")
    np.savez(data, x_train=images, y_train=labels, x_test=images[:50], y_test=labels[:50])
    settings = {"defense": "suda", "defense_options": {"surrogate-size": 200}, "attack": "none"}
    settings |= {"clients": 20, "per_round": 10, "batch_size": 12}
    folder = run(data, tmp_path / "run", seed=2, rounds=6, **settings)
    first, *_, last = ([v["accepted"] for v in row["verdicts"]] for row in folder.rounds())
    assert sum(first) >= 5
    assert sum(last) >= 8
    assert folder.summary()["honest_rejected"] <= 25


def test_scores_by_hand():
    class Corner(nn.Module):
        """Class 2 if the corner is white and the last pixel dim; otherwise the last pixel's."""

        def forward(self, images):
            corner, last = images[:, 0, 0, 0], images[:, 0, -1, -1]
            return torch.stack([0.5 - last, last - 0.5, 2 * corner * (1 - last) - 0.1], 1)

    images = torch.zeros(4, 1, 4, 4)
    images[:2, 0, -1, -1] = 1
    test = Examples(images, torch.tensor([1, 1, 0, 2]))
    backdoors = [Backdoor(Design(Square, (1, 4, 4), 1, row).build(), 2, 3) for row in (1, 0)]
    # Clean: 3 of 4 right. Triggered: 1 of the 3 victims obeys, and 3 of 4 keep their label.
    assert score(Classifier(Corner(), (1, 4, 4)), test, backdoors) == pytest.approx(
        {"main_accuracy": 75, "attack_success_rate": 100 / 3, "total_accuracy": 75}
    )


def test_the_summary_averages_the_last_five_rounds():
    verdicts = [{"role": "honest", "accepted": n > 0} for n in range(4)]
    shared = {"verdicts": verdicts, "seconds": {"a": 1, "b": 2}, "client_seconds": 1}
    shared |= {"round_seconds": 1, "attack_success_rate": 0, "total_accuracy": 0}
    summary = summarize([shared | {"main_accuracy": number} for number in range(1, 8)])
    assert (summary["main_accuracy"], summary["honest_rejected"]) == (5, 25)
    assert (summary["defense_seconds"], summary["client_seconds"]) == (21, 7)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("flwr_sepal.cli", "torch flwr server_app strategies"),
        ("client_app.app", "torch"),
        ("client_app.training", "attacks strategies sklearn torchvision flwr_sepal.methods.sepal"),
        (
            "flwr_sepal.methods.suda_flsad, flwr_sepal.methods.sepal.defense",
            "flwr attacks strategies",
        ),
    ],
)
def test_imports_stay_narrow(module, unwanted):
    code = f"import sys, {module}; print(*set({unwanted.split()}) & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip()
