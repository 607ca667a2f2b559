"""`scan` and `purify`, as functions and as commands."""

import json
import sys

import numpy as np
import pytest
import torch
from helpers import backdoored_cnn, run, with_square
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from typer.testing import CliRunner

from attacks.distortions import Warp
from flwr_sepal import Design, SetupError, purify, scan
from flwr_sepal.cli import app
from flwr_sepal.inspection.subject import Subject
from flwr_sepal.lab.scan_files import Case
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import snapshot
from flwr_sepal.triggers.recovered import RecoveredWarp

SHAPE = (1, 28, 28)


def trained(images, labels, epochs=2):
    torch.manual_seed(0)
    model = cnn(images.shape[1:], int(labels.max()) + 1)
    Recipe(epochs, 32, 0.02).train(model, Examples(images, labels))
    return model.eval()


@pytest.fixture(scope="module")
def data(fashion):
    return fashion.train[:7000].to("cpu"), fashion.train[7000:].to("cpu"), fashion.test.to("cpu")


@pytest.fixture(scope="module")
def backdoored(data):
    torch.manual_seed(0)
    return backdoored_cnn(data[0], 9)


@pytest.fixture
def files(backdoored, data, tmp_path):
    """The arguments of a command. The labels start at 1."""
    save_file(snapshot(backdoored), tmp_path / "w.safetensors")
    np.savez(tmp_path / "clean.npz", x=data[1].images[:, 0], y=data[1].labels + 1)
    return [
        str(tmp_path / "w.safetensors"),
        "--model",
        "cnn",
        "--data",
        str(tmp_path / "clean.npz"),
    ]


def accuracy_and_success(model, test, target=9, **normalization):
    view, victims = Classifier(model, SHAPE, **normalization), test[test.labels != target]
    turned = view.predict(with_square(victims.images)) == target
    return 100 * view.accuracy(test), 100 * float(turned.float().mean())


class Wrapped(nn.Module):
    """Takes normalized images, and returns probabilities."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        return self.inner(images * 0.25 + 0.5).softmax(1)


def test_a_backdoor_is_named_shown_and_removed_from_a_copy(backdoored, data):
    (_, clean, test), model, options = data, Wrapped(backdoored), {"mean": 0.5, "std": 0.25}
    given, weights, stages = (model, (clean.images - 0.5) / 0.25, clean.labels), snapshot(model), {}
    finding = scan(*given, **options, progress=lambda stage, *steps: stages.update({stage: steps}))
    assert (finding.backdoored, finding.target) == (True, 9)
    assert all(done == total for done, total in stages.values())
    marks = (finding.triggers[0].picture - 0.5).abs()
    assert marks[:, :6, :6].sum() > 0.5 * marks.sum()
    assert scan(model, clean.images, clean.labels, **options).scores == pytest.approx(
        finding.scores, rel=0.2
    )

    repaired = purify(*given, **options, finding=finding)
    before, after = (accuracy_and_success(m, test, **options) for m in (model, repaired))
    assert after[1] < 5 < 90 < before[1]
    assert after[0] > before[0] - 3
    assert type(repaired) is Wrapped
    torch.testing.assert_close(snapshot(model), weights, rtol=0, atol=0)


def test_a_clean_model_is_not_flagged(data):
    finding = scan(trained(data[0].images, data[0].labels), data[1].images, data[1].labels)
    assert (finding.backdoored, finding.target, finding.triggers) == (False, None, [])


def test_a_class_that_is_half_of_the_training_data_is_no_backdoor(data):
    common = data[0].labels == 3
    rows = torch.cat([common.nonzero()[:, 0].repeat(3), (~common).nonzero()[:2100, 0]])
    model = trained(data[0].images[rows], data[0].labels[rows])
    assert not scan(model, data[1].images, data[1].labels).backdoored


def test_a_backdoor_without_one_target(data):
    images, labels = data[0].images.clone(), data[0].labels.clone()
    images[::4], labels[::4] = with_square(images[::4]), (labels[::4] + 1) % 10
    finding = scan(trained(images, labels, 3), data[1].images, data[1].labels)
    assert (finding.backdoored, finding.target) == (True, None)


@pytest.mark.slow
def test_a_warp_is_named_and_removed(data):
    torch.manual_seed(0)
    (train, clean, test), warp = data, Warp(Design(Warp, SHAPE))
    images, labels = train.images.clone(), train.labels.clone()
    images[::6], labels[::6] = warp(images[::6]), 2
    finding = scan(model := trained(images, labels, 4), clean.images, clean.labels)
    assert (finding.target, finding.triggers[-1].kind) == (2, "warp")
    assert finding.triggers[-1].picture.std() > 0.3
    repaired = purify(model, clean.images, clean.labels, finding=finding)
    victims = warp(test[test.labels != 2].images)
    before, after = ((each(victims).argmax(1) == 2).float().mean() for each in (model, repaired))
    assert after < 0.15 < 0.85 < before


@pytest.mark.parametrize(
    ("sizes", "suspect"), [([0.03, 0.2], True), ([0.12, 0.2], False), ([0.04, 0.05], False)]
)
def test_a_warp_counts_if_it_is_slight_and_alone(backdoored, data, monkeypatch, sizes, suspect):
    scanning = sys.modules[scan.__module__]
    monkeypatch.setattr(scanning, "smallest", lambda *_: torch.tensor(sizes + 8 * [0.25]))
    subject = Subject.of(backdoored, data[1].images, data[1].labels, 0.0, 1.0, None)
    assert bool(scanning._suspect_warp(subject, torch.arange(10))) == suspect


class OneSource(nn.Module):
    """A bright corner sends what looks like class 7 to class 1."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        logits = self.inner(images)
        pull = 40 * images[:, 0, 0, 0] * logits.softmax(1)[:, 7]
        return logits + pull[:, None] * (torch.arange(10) == 1)


@pytest.mark.slow
def test_a_trigger_for_one_source_class_is_named(data):
    train, clean = (Examples(functional.avg_pool2d(e.images, 2), e.labels) for e in data[:2])
    finding = scan(OneSource(trained(train.images, train.labels)), clean.images, clean.labels)
    assert [(each.source, each.target) for each in finding.triggers] == [(7, 1)]


def test_a_recovered_warp_moves_pixels_by_shares_of_the_side():
    images, flow = torch.rand(3, 2, 5, 9), torch.zeros(2, 5, 9)
    flow[0] = 1 / 8
    moved = RecoveredWarp(0, flow).stamp(images, torch.arange(3.0).view(-1, 1, 1, 1))
    for pixels in range(3):
        expected = images[pixels, ..., pixels:]
        torch.testing.assert_close(moved[pixels, ..., : 9 - pixels], expected, atol=1e-5, rtol=0)


def test_many_classes_are_surveyed_first():
    labels = torch.arange(4000) % 40
    images = (torch.rand(40, 1, 14, 10)[labels] + 0.2 * torch.randn(4000, 1, 14, 10)).clamp(0, 1)
    clean = images[:400].clone(), labels[:400].clone()
    images[::7, :, :2, :2], labels[::7] = 1, 33
    finding = scan(trained(images, labels, 3), *clean)
    assert (finding.target, len(finding.scores)) == (33, 12)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m, x, y: (m, x[:5], y[:5]), "20 or more"),
        (lambda m, x, y: (m, x[:, 0], y), "channels, height, width"),
        (lambda m, x, y: (m, x * 255, y), "pass pixels in 0..1"),
        (lambda m, x, y: (m, x, y + 1), "one label from 0 to 9"),
        (lambda m, x, y: (m, x, (y + 1) % 10), "order of the labels"),
        (lambda m, x, y: (m, x[y == 3], y[y == 3]), "all of one class"),
        (lambda m, x, y: (nn.Sequential(m, nn.Threshold(1e9, 0)), x, y), "guessing"),
        (lambda m, x, y: (nn.Sequential(m, nn.Threshold(1e9, torch.nan)), x, y), "guessing"),
    ],
)
def test_what_cannot_be_judged_is_refused_and_never_called_clean(backdoored, data, change, cause):
    with pytest.raises(SetupError, match=cause):
        scan(*change(backdoored, data[1].images, data[1].labels))


def test_the_commands(files, data, tmp_path):
    found = CliRunner().invoke(app, ["scan", *files, "--json", "--pictures", str(tmp_path / "p")])
    result = json.loads(found.stdout)
    assert (found.exit_code, result["target"], result["target_name"]) == (3, 9, "10")
    assert "Searching for triggers: 120/120" in found.stderr
    assert "Read 22 of the model's 22 tensors" in found.stderr
    assert (tmp_path / "p" / "patch-9.png").exists()

    command = ["purify", *files, "--out", out := str(tmp_path / "new.safetensors")]
    assert CliRunner().invoke(app, command).exit_code == 0
    (repaired := cnn(SHAPE, 10)).load_state_dict(load_file(out))
    assert accuracy_and_success(repaired, data[2])[1] < 5
    assert "does not exist yet" in str(CliRunner().invoke(app, command).exception)
    again = CliRunner().invoke(app, ["scan", out, *files[1:]])
    assert (again.exit_code, again.stdout.splitlines()[0]) == (0, "No backdoor found.")


def test_a_run_folder_gives_the_model_and_clean_data(tmp_path):
    folder = run("fashion-mnist-sample", tmp_path, attack="poison", attackers=4, poison_ratio=0.2)
    found = CliRunner().invoke(app, ["scan", str(tmp_path)])
    assert found.exit_code == 3
    assert "leads to class 2" in found.stdout

    config = folder.config_path.read_text().replace("model: cnn", "model: a_stranger:code")
    folder.config_path.write_text(config)
    assert "if you trust it" in str(CliRunner().invoke(app, ["scan", str(tmp_path)]).exception)


def test_a_runs_model_is_scanned_on_a_folder_at_the_size_that_is_asked_for(tiny_data, tmp_path):
    folder = run(tiny_data, tmp_path / "run", rounds=1).path
    for label in "0123":
        (tmp_path / "pictures" / label).mkdir(parents=True)
        Image.new("L", (40, 40), 60 * int(label)).save(tmp_path / "pictures" / label / "a.png")
    case = Case.read(folder, None, str(tmp_path / "pictures"), "", 14, 20)
    assert case.examples.images.shape == (4, 1, 14, 14)
    for data in (None, tiny_data):
        with pytest.raises(SetupError, match=r"--image-size 16 resizes only a folder.*14x14"):
            Case.read(folder, None, data, "", 16, 20)


def test_clean_data_that_lacks_classes_keeps_its_numbers_or_is_refused(files, data, tmp_path):
    some = data[1][data[1].labels % 3 == 0]
    (tmp_path / "ten.py").write_text(
        "from flwr_sepal.models import cnn\nf = lambda shape: cnn(shape, 10)"
    )
    arguments = (
        tmp_path / "w.safetensors",
        f"{tmp_path}/ten.py:f",
        str(tmp_path / "d.npz"),
        "",
        None,
        999,
    )
    np.savez(tmp_path / "d.npz", images=some.images, labels=some.labels)
    assert Case.read(*arguments).examples.labels.unique().tolist() == [0, 3, 6, 9]
    np.savez(tmp_path / "d.npz", images=some.images, labels=some.labels + 1)
    with pytest.raises(SetupError, match="unclear which is which"):
        Case.read(*arguments)
