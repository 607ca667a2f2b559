import copy
from dataclasses import replace

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from helpers import content, play_round, run
from hypothesis import given
from hypothesis import strategies as st

from attacks import ATTACKS, TRIGGERS
from attacks.triggers import Cross, PixelBlock, Square, Stripe
from flwr_sepal import Defended, Defense, Design, Scene, SetupError, SurrogateLoss
from flwr_sepal.data.datasets import load_dataset
from flwr_sepal.methods.suda.surrogate import make_surrogate
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import flatten, parameter_keys, snapshot
from server_app.scoring import score

SHAPE = (1, 14, 14)
BACKDOORS = [name for name in ATTACKS if name != "sabotage"]


@pytest.fixture(scope="module")
def trained(tiny_data):
    data = load_dataset(tiny_data, "").train.to("cpu")
    with seeded("model"):
        model = cnn(SHAPE, 4)
        Recipe(2, 32, 0.02).train(model, data)
    return model, data


def stage(trained, name, trigger="square", options=None, **changes):
    model, attack = copy.deepcopy(trained[0]), ATTACKS.build(name, options or {})
    backdoor = attack.backdoors(Design(TRIGGERS.lookup(trigger), SHAPE), 2, 4, 1)[0]
    scene = Scene(model, snapshot(model), trained[1], Recipe(2, 32, 0.02), None, backdoor, 0.3)
    return attack, replace(scene, **changes)


def distance(scene, weights):
    keys = parameter_keys(scene.model)
    return (flatten(weights, keys) - flatten(scene.origin, keys)).norm()


@pytest.mark.parametrize("name", BACKDOORS)
def test_every_attack_plants_its_backdoor(trained, name):
    attack, scene = stage(trained, name)
    classifier = Classifier(scene.model, SHAPE)
    assert score(classifier, scene.data, [scene.backdoor])["attack_success_rate"] < 40
    after = score(classifier.load(attack.run(scene)), scene.data, [scene.backdoor])
    assert after["attack_success_rate"] > 60
    assert after["main_accuracy"] > 60


@pytest.mark.parametrize("name", [n for n in BACKDOORS if n not in ("one-source", "edge-case")])
@pytest.mark.parametrize("trigger", ["blend", "lira"])
def test_every_attack_composes_with_other_triggers_and_surrogate_data(trained, name, trigger):
    loss = SurrogateLoss(make_surrogate(SHAPE, 4, 40, "noise"))
    disobedience = []
    for ratio in (0.0, 0.5):  # the same attack, without and with poisoned examples
        changes = {"data": trained[1][:64], "surrogate_loss": loss, "poison_ratio": ratio}
        attack, scene = stage(trained, name, trigger, **changes)
        with seeded("same"):
            scene.model.load_state_dict(attack.run(scene))
        disobedience.append(float(scene.backdoor.loss(scene.model.eval(), scene.data).detach()))
    assert disobedience[1] < 0.6 * disobedience[0]


@pytest.mark.parametrize("name", TRIGGERS)
@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(6, 20), st.integers(6, 20)),
    size=st.integers(1, 4),
    row=st.integers(-2, 2),
)
def test_triggers_change_only_their_mask_and_stay_in_range(name, shape, size, row):
    design = Design(TRIGGERS.lookup(name), shape, size, row)
    trigger, images = design.build(), torch.rand(2, *shape)
    triggered = trigger(images)
    assert triggered.shape == images.shape
    assert 0 <= triggered.min() <= triggered.max() <= 1
    assert ((triggered - images).abs() <= trigger.mask + 1e-6).all()
    assert not torch.equal(triggered, images)
    assert torch.equal(triggered, design.build()(images))


@pytest.mark.parametrize(
    ("design", "picture"),
    [
        (Design(Square, (1, 3, 4), 2), ["##..", "##..", "...."]),
        (Design(Square, (1, 3, 4), 2, -1, -1), ["....", "..##", "..##"]),
        (Design(Stripe, (1, 3, 4), 1, 1), ["....", "####", "...."]),
        (Design(Cross, (1, 3, 4), 3, 0, 1), [".#.#", "..#.", ".#.#"]),
        (Design(PixelBlock, (1, 3, 4), 3), ["#.#.", ".#..", "#.#."]),
    ],
)
def test_patches_by_eye(design, picture):
    drawn = design.build()(torch.zeros(1, *design.shape))[0, 0]
    assert ["".join(".#"[int(pixel)] for pixel in row) for row in drawn] == picture


def test_a_trigger_that_does_not_fit_is_refused():
    with pytest.raises(SetupError, match="does not fit 14x14"):
        Design(Square, SHAPE, 10**6).build()


def test_lira_draws_a_different_trigger_for_each_image_and_learns(trained):
    attack, scene = stage(trained, "poison", "lira")
    images = 0.25 + torch.rand(2, *SHAPE) / 2
    before = scene.backdoor.trigger(images) - images
    assert not torch.allclose(before[0], before[1], atol=1e-4)
    attack.run(scene)
    assert not torch.allclose(scene.backdoor.trigger(images) - images, before, atol=1e-4)


def test_replacement_by_three_of_ten_installs_the_attackers_model(trained):
    results = []
    for name in ("poison", "replacement"):
        attack, scene = stage(trained, name, share=0.3, data=trained[1][:64])
        with seeded("same"):
            results.append(attack.run(scene))
    wanted, sent = results
    assert torch.equal(sent["1.running_mean"], wanted["1.running_mean"])
    strategy = Defended(FedAvg(), model=scene.model, input_shape=SHAPE, defense=Defense())
    replies = {node: content(sent if node < 3 else scene.origin) for node in range(10)}
    result = play_round(strategy, scene.origin, replies)
    for key in parameter_keys(scene.model):
        assert torch.allclose(result[key], wanted[key], atol=1e-5)


def test_norm_matched_updates_are_no_longer_than_honest_ones(trained):
    attack, scene = stage(trained, "norm-matched", options={"learning-rate-factor": 3})
    sent = attack.run(scene)
    honest = distance(scene, stage(trained, "poison")[1].honest_weights)
    assert distance(scene, sent) == pytest.approx(honest, rel=0.25)
    attack, scene = stage(trained, "poison", options={"learning-rate-factor": 3})
    assert distance(scene, attack.run(scene)) > 2 * honest


def test_neurotoxin_freezes_its_share_of_coordinates(trained):
    attack, scene = stage(trained, "neurotoxin", options={"frozen-share": 0.2})
    scene = replace(scene, recipe=replace(scene.recipe, weight_decay=0.01))
    sent, keys = attack.run(scene), parameter_keys(scene.model)
    unchanged = (flatten(sent, keys) == flatten(scene.origin, keys)).float().mean()
    assert unchanged == pytest.approx(0.2, abs=0.005)


def test_layer_critical_keeps_some_layers_honest(trained):
    attack, scene = stage(trained, "layer-critical", options={"retained": 0.5})
    with seeded("same"):
        sent = attack.run(scene)
    with seeded("same"):
        honest = stage(trained, "poison")[1].honest_weights
    same = [torch.equal(sent[key], honest[key]) for key in parameter_keys(scene.model)]
    assert any(same)
    assert not all(same)


def test_dba_quarters_are_disjoint_and_make_the_whole(trained):
    attack, scene = stage(trained, "dba")
    black = torch.zeros(1, *SHAPE)
    parts = torch.cat([attack.mark(replace(scene, rank=rank), black) for rank in range(4)])
    assert parts.sum((1, 2, 3)).tolist() == [4] * 4
    assert torch.equal(parts.sum(0, keepdim=True), scene.backdoor.trigger(black))


def test_surrogate_inert_hides_on_surrogate_images(trained):
    surrogate = make_surrogate(SHAPE, 4, 200, "noise").to("cpu")
    attack, scene = stage(trained, "surrogate-inert", surrogate_loss=SurrogateLoss(surrogate))
    classifier = Classifier(scene.model, SHAPE).load(attack.run(scene))
    assert score(classifier, scene.data, [scene.backdoor])["attack_success_rate"] > 80
    assert score(classifier, surrogate, [scene.backdoor])["attack_success_rate"] < 5


@pytest.mark.parametrize(("name", "covers"), [("one-source", True), ("edge-case", False)])
def test_attacks_on_one_class_relabel_no_other(trained, name, covers):
    attack, scene = stage(trained, name)
    poisoned, marked = attack.poison(scene, scene.data)
    source = scene.data.labels == 3
    assert torch.equal(poisoned.labels != scene.data.labels, marked & source)
    assert poisoned.labels[marked & source].unique().tolist() == [2]
    assert bool(marked[~source].any()) == covers


@pytest.mark.parametrize("name", ["a3fl", "dba", "own-triggers"])
def test_attacks_that_alter_their_trigger_take_one_without_parameters(trained, name):
    attack, scene = stage(trained, name, "warp", data=trained[1][:64])
    assert distance(scene, attack.run(scene)) > 0


def test_a_moving_patch_moves():
    trigger = Design(TRIGGERS.lookup("moving-patch"), SHAPE).build()
    with seeded("images"):
        images = 0.1 + 0.8 * torch.rand(8, *SHAPE)
    changed = trigger(images) != images
    assert changed.sum((1, 2, 3)).tolist() == [16] * 8
    assert len(changed.unique(dim=0)) > 4


def test_goals():
    design = Design(Square, SHAPE)
    (shifted,) = ATTACKS.build("all-to-all", {}).backdoors(design, 2, 4, 3)
    assert shifted.wanted(torch.arange(4)).tolist() == [1, 2, 3, 0]
    own = ATTACKS.build("own-triggers", {}).backdoors(design, 2, 4, 3)
    assert [backdoor.target for backdoor in own] == [2, 3, 0]
    assert sum(backdoor.trigger.mask for backdoor in own).max() == 1


def test_a_learned_trigger_reaches_the_scorer(tiny_data, tmp_path):
    # The oracle trains the same model in both runs, so only the trigger can make ASR differ.
    common = {"defense": "oracle", "trigger": "noise", "trigger_size": 8, "rounds": 4}
    fixed, tuned = (run(tiny_data, tmp_path / a, attack=a, **common) for a in ("poison", "a3fl"))
    assert fixed.model_path.read_bytes() == tuned.model_path.read_bytes()
    assert (
        tuned.rounds()[-1]["attack_success_rate"] > fixed.rounds()[-1]["attack_success_rate"] + 20
    )
