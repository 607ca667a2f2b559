"""Reports: what they say, that they open offline, and that others' text stays text."""

import json
import re
import shutil

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from helpers import ROOT, content, nudged, play_round, run
from made_up_runs import plotted_text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flwr_sepal import FLSAD, Defended, Defense, SetupError
from flwr_sepal.defense import Verdict
from flwr_sepal.defense.journal import Journal
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.models import cnn
from flwr_sepal.nn.weights import snapshot
from flwr_sepal.report.pages import write_reports
from flwr_sepal.report.story import Story
from flwr_sepal.store.folder import RunFolder

SECTIONS = ["Triggers", "Nodes", "Rounds", "Surrogate", "Features", "Attention", "Where", "Terms"]


@pytest.fixture(scope="module")
def both(tiny_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "both"
    return run(tiny_data, out, report=True, defense="suda+flsad", tensorboard=True)


@pytest.fixture
def copy(both, tmp_path):
    return RunFolder(shutil.copytree(both.path, tmp_path / "both"))


def headings(page):
    return re.findall(r"<h2.*?>(.*?)</h2>", page.read_text("utf-8"))


def rewrite_verdicts(folder, **changes):
    rows = [r | {"verdicts": [v | changes for v in r["verdicts"]]} for r in folder.rounds()]
    (folder.path / "rounds.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_run_writes_every_section_and_the_command_rebuilds_the_same_page(both, copy):
    shown = headings(both.report_path)
    assert [h[: len(start)] for h, start in zip(shown, SECTIONS, strict=True)] == SECTIONS
    assert {"real", "surrogate", "triggered", "Novelty of each update"} <= set(
        plotted_text(both.report_path)
    )
    copy.report_path.unlink()
    assert write_reports([copy.path]) == [copy.report_path]
    assert copy.report_path.read_bytes() == both.report_path.read_bytes()


def test_tensorboard_gets_each_round(both):
    events = EventAccumulator(str(both.path / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("scores/main_accuracy")}
    assert logged == pytest.approx({row["round"]: row["main_accuracy"] for row in both.rounds()})


@pytest.mark.slow
def test_a_backdoor_that_got_in_is_the_first_thing_said(tiny_data, tmp_path):
    folder = run(tiny_data, tmp_path / "open", attackers=4, attack="poison", poison_ratio=0.9)
    (page,) = write_reports([folder.path])
    assert "<h1>The final model has a backdoor</h1>" in page.read_text()


def test_an_unfinished_run_of_format_1_has_a_report(tmp_path):
    (page,) = write_reports([ROOT / "tests/stored/format-1/run"], tmp_path / "old.html")
    assert "This is unfinished: 1 of" in page.read_text()
    assert "Of 2 nodes, 1 was excluded, in at" in page.read_text()


def test_wrong_folders_and_targets_are_refused(copy, tmp_path):
    with pytest.raises(SetupError, match="no run folder"):
        write_reports([tmp_path])
    with pytest.raises(SetupError, match=r"must end in \.html"):
        write_reports([copy.path], copy.model_path)
    (copy.path / "rounds.jsonl").write_text("{}\n")
    with pytest.raises(SetupError, match="damaged"):
        write_reports([copy.path])


def test_a_folder_from_elsewhere_cannot_pull_other_files_into_its_report(copy, tmp_path):
    (tmp_path / "secret.png").write_bytes(b"a secret")
    (copy.path / "triggers/link.png").symlink_to(tmp_path / "secret.png")
    for name in ("../secret.png", "triggers/link.png"):
        rewrite_verdicts(copy, accepted=False, trigger=name)
        assert b"a secret" not in [each.png for each in Story.read(copy).recovered]


@pytest.mark.slow
def test_defended_reports_without_ground_truth(tmp_path):
    model, clean = cnn((1, 12, 12), 3), (torch.rand(30, 1, 12, 12), torch.arange(30) % 3)
    defense = FLSAD(survey_steps=1, cycles=1, recovery_steps=1, distillation_steps=1)
    options = {"input_shape": (1, 12, 12), "defense": defense, "clean_data": clean}
    strategy = Defended(FedAvg(), model=model, **options)
    with pytest.raises(SetupError, match="before the first round"):
        strategy.write_report(tmp_path / "early.html")
    play_round(strategy, snapshot(model), {2**63 + 5: content(nudged(model)), 7: content({})})
    strategy.write_report(page := tmp_path / "new" / "report.html")
    assert [heading.split()[0] for heading in headings(page)] == [
        name for name in SECTIONS if name not in ("Surrogate",)
    ]
    assert "Of 2 nodes, 1 sent a malformed reply, in at" in page.read_text()
    assert "ASR" not in re.sub(r"base64,[^\"]*", "", page.read_text())


def test_a_model_that_cannot_be_searched_is_reported_as_not_examined(tmp_path):
    strategy, model = Defended(FedAvg()), torch.nn.Linear(3, 2)
    play_round(strategy, snapshot(model), {node: content(nudged(model)) for node in (1, 2)})
    strategy.write_report(page := tmp_path / "report.html")
    assert "<h1>The latest model was not examined for a backdoor</h1>" in page.read_text()


@pytest.mark.slow
def test_a_partly_exchanged_model_has_its_features_shown(tmp_path):
    model = cnn((1, 12, 12), 3)
    strategy = Defended(FedAvg(), model=model, input_shape=(1, 12, 12), defense=Defense())
    head = dict(list(snapshot(model).items())[-2:])
    play_round(strategy, head, {node: content(head) for node in (1, 2)})
    strategy.write_report(page := tmp_path / "report.html")
    assert "Features of the latest model" in headings(page)


def test_the_journal_is_bounded():
    journal = Journal()
    for number in range(600):
        journal.add(RoundRecord(number, {1: Verdict(False, trigger=torch.rand(1, 4, 4))}, True), {})
    assert (len(journal.rows), len(journal.pictures)) == (500, 64)
    assert journal.rows[-1]["verdicts"][0]["trigger"] in journal.pictures
