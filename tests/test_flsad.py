import math

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from helpers import QUICK, backdoored_cnn, content, nudged, play_round, with_square
from odd_models import OUTPUTS, SHAPE, Net
from torch import nn

from flwr_sepal import FLSAD, Defended, SetupError
from flwr_sepal.defense import Round, Workbench
from flwr_sepal.methods.flsad.attention import attention_loss, attention_map, stage_outputs
from flwr_sepal.methods.flsad.distillation import distillation_loss, pull
from flwr_sepal.methods.flsad.generators import (
    TriggerGenerators,
    mutual_information,
    staircase_loss,
)
from flwr_sepal.methods.flsad.rectangles import find_rectangles
from flwr_sepal.methods.flsad.samples import TriggerSamples
from flwr_sepal.models import MODELS, cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import snapshot


def test_staircase_by_hand():
    confidence = torch.tensor([[0.4, 0.6], [0.4, 0.6]])
    assert staircase_loss(confidence, torch.tensor([0.5, 0.9])).tolist() == pytest.approx(
        [0.05, 0.4]
    )


def test_mutual_information_by_hand():
    # The mean of the joint scores is 2, and the mean of exp over the others is (1 + 3) / 2.
    bound = mutual_information(torch.tensor([1.0, 3]), torch.tensor([0, math.log(3)]))
    assert bound.item() == pytest.approx(2 - math.log(2))


def test_the_entropy_term_spreads_the_triggers():
    def variety(weight):
        torch.manual_seed(1)
        generators = TriggerGenerators([0], (1, 4, 4), [0.9], 1, weight, size_weight=0.0)
        clean = Examples(torch.zeros(32, 1, 4, 4), torch.ones(32))
        generators.fit(
            lambda x: torch.stack([x.sum((1, 2, 3)), 5 + 0 * x[:, 0, 0, 0]], 1), clean, 300
        )
        return generators.samples().apply_to(clean.images).std(0).mean()

    assert variety(0.1) > 1.5 * variety(0.0)


def test_attention_by_hand():
    assert attention_map(torch.tensor([[[[1.0, 2]], [[3, 0]]]])).flatten().tolist() == [10, 4]
    # The shallow map is (1, 0, 0, 0); the resized deep one is (0.5, 0.5, 0.5, 0.5).
    shallow, deep = torch.tensor([[[[7.0, 0], [0, 0]]]]), torch.ones(1, 5, 1, 1)
    assert attention_loss([shallow, deep]).item() == pytest.approx(4 * 0.25)


def test_attention_alone_teaches_deep_layers_and_not_the_teacher():
    model = cnn((1, 28, 28), 10)
    with stage_outputs(model) as stages:
        model(torch.rand(4, 1, 28, 28))
    attention_loss(list(stages.values())).backward()
    assert model[6].weight.grad.abs().sum() > 0
    maps = [torch.rand(1, 2, side, side, requires_grad=True) for side in (4, 2)]
    attention_loss(maps).backward()
    assert maps[0].grad is None


def test_the_whole_loss_is_cross_entropy_plus_lambda_attention():
    classifier = Classifier(cnn((1, 8, 8), 3), (1, 8, 8))
    batch = torch.rand(4, 1, 8, 8), torch.tensor([0, 1, 2, 0])
    plain, once, thrice = (distillation_loss(classifier, *batch, w)[0].item() for w in (0, 1, 3))
    assert plain == pytest.approx(
        nn.functional.cross_entropy(classifier(batch[0]), batch[1]).item()
    )
    assert thrice - plain == pytest.approx(3 * (once - plain), rel=1e-4)
    assert once > plain


@pytest.mark.parametrize(
    ("name", "sides"), [("cnn", [16, 8, 4]), ("resnet10", [32, 16, 8, 4]), ("vgg9", [32, 16, 8, 4])]
)
def test_stages_are_found_without_naming_layers(name, sides):
    model = MODELS[name]((3, 32, 32), 10)
    with stage_outputs(model) as stages:
        model(torch.rand(2, 3, 32, 32))
    assert [size[0] for size in stages] == sides


def test_pull_by_hand():
    # Centred, the first image's logits move by (2, -1, -1), and the second's by (-2, 1, 1).
    stamped, bare = torch.tensor([[3.0, 0, 0], [0, 3, 3]]), torch.zeros(2, 3, requires_grad=True)
    value = pull(bare, stamped, torch.tensor([0, 0]))
    assert value.item() == pytest.approx(1)
    value.backward()
    assert bare.grad[0, 0] < 0  # or the class would be pressed down on every image


def test_triggers_are_drawn_stronger_and_keep_their_labels():
    masks = torch.tensor([0.1, 0.5]).view(2, 1, 1, 1)
    drawn = TriggerSamples(torch.tensor([4, 7]), masks, masks).draw(200, strongest=3)
    faint, strong = (drawn.leading_to([label]).masks for label in (4, 7))
    assert 0.1 <= faint.min() < 0.25 < faint.max() <= 0.3
    assert (strong.min() >= 0.5, strong.max()) == (True, 1)


def test_a_label_that_was_far_cheaper_stays_a_suspect_beside_the_cheapest():
    defense = FLSAD(suspects=2)
    assert defense._choose([4, 2, 4, 5])[0] == 1
    for _ in range(10):
        assert defense._choose([4, 9, 4.2, 3.9]) == [3, 1]


def test_the_state_of_release_0_1_is_taken_back():
    defense = FLSAD()
    defense.restore({"_costs": {0: 1.0}, "generators": [{}]})
    assert defense.state() == FLSAD().state()


def test_the_shallow_teacher_attends_to_the_trigger_too(fashion):
    """This is why self-attention cannot remove a visible trigger."""
    model, images = cnn((1, 28, 28), 10).eval(), fashion.test[:64].to("cpu").images
    with stage_outputs(model) as stages:
        model(torch.cat([images, with_square(images)]))
    bare, stamped = attention_map(stages[14, 14])[..., :2, :2].chunk(2)
    assert stamped.sum() > 10 * bare.sum()


def test_recovery_removes_a_backdoor_that_fine_tuning_leaves(fashion):
    model, test = backdoored_cnn(fashion.train[:3000], target=7), fashion.test[:500].to("cpu")
    bench = Workbench(Classifier(model, (1, 28, 28)), fashion.train[-600:].to("cpu"))
    victims = with_square(test.images[test.labels != 7])

    def purified(defense):
        defense.prepare(bench)
        repair = defense.purify(Round(1, snapshot(model), [], bench), snapshot(model))
        success = (bench.classifier.load(repair.weights).predict(victims) == 7).float().mean()
        return success, bench.classifier.accuracy(test), repair.evidence["suspects"]

    success, accuracy, suspects = purified(FLSAD())
    assert suspects[0] == 7
    assert success < 0.1
    assert accuracy > 0.7
    assert purified(FLSAD(recovery=False, attention_weight=0))[0] > 0.5


def test_the_rectangle_that_a_round_has_taught_is_found_with_its_edges():
    """The old model already favours class 0 for a bright last row. The new one also favours
    class 2 for a red block, and less so for whatever is red around it."""
    torch.manual_seed(0)
    block = torch.zeros(12, 16)
    block[2:8, 9:16] = 1

    def old(images):
        return 50 * images[:, :, -1].mean((1, 2))[:, None] * torch.eye(3)[0]

    def new(images):
        red = (images[:, 0] - images[:, 1:].mean(1)).relu() * (2 * block - 1)
        return old(images) + red.sum((1, 2)).relu()[:, None] * torch.eye(3)[2]

    images, known = torch.full((2, 3, 12, 16), 0.5), None
    for _ in range(3):
        known = find_rectangles(new, old, images, known).best(1)
    drawn = known.draw(51, (3, 12, 16), torch.device("cpu"))
    assert drawn.labels.unique().tolist() == [2]
    assert torch.equal(drawn.masks.median(0).values[0], block)
    assert drawn.patterns.mean((0, 2, 3)).round().tolist() == [1, 0, 0]


def test_a_plain_model_with_non_square_input_works():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.out = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3), nn.Linear(48, 3)

        def forward(self, x):
            return self.out(self.b(self.a(x).relu()).view(-1, 48)).softmax(1)

    model, clean = Plain(), (torch.rand(9, 1, 8, 10), torch.arange(9) % 3)
    strategy = Defended(
        FedAvg(),
        model=model,
        input_shape=(1, 8, 10),
        defense=FLSAD(**QUICK["flsad"]),
        clean_data=clean,
    )
    result = play_round(strategy, snapshot(model), {n: content(nudged(model)) for n in (1, 2)})
    assert all(value.isfinite().all() for value in result.values())


def test_an_mlp_and_missing_data_are_both_named_before_round_1():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    with pytest.raises(SetupError) as raised:
        Defended(FedAvg(), model=model, input_shape=(1, 4, 4), defense=FLSAD())
    assert "convolutional model" in str(raised.value)
    assert "clean_data=" in str(raised.value)


def defended(model):
    clean = torch.rand(9, *SHAPE), torch.arange(9) % 5
    defense = FLSAD(**QUICK["flsad"])
    return Defended(FedAvg(), model=model, input_shape=SHAPE, defense=defense, clean_data=clean)


def test_the_main_head_is_trained_and_an_auxiliary_one_left_alone():
    weights = snapshot(model := Net(OUTPUTS["auxiliary"]))
    sent = nudged(model)
    result = play_round(defended(model), weights, {n: content(sent) for n in (1, 2)})
    torch.testing.assert_close(result["side.weight"], sent["side.weight"])
    assert not result["head.weight"].allclose(sent["head.weight"])


def test_a_multi_label_model_is_refused():
    with pytest.raises(SetupError, match="multi-label"):
        defended(Net(OUTPUTS["sigmoids"]))


def test_recovery_takes_no_batched_outer_product():
    """On CUDA, torch would compile a kernel for it, and so need a C compiler."""
    generators = TriggerGenerators([0], (1, 2, 2), (0.5, 0.9), 1, 0.1, 0.04)
    clean = Examples(torch.rand(4, 1, 2, 2), torch.ones(4))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        generators.fit(nn.Flatten(), clean, 1)
    inner = [e.input_shapes[0][2] for e in profile.function_events if e.name == "aten::bmm"]
    assert 1 not in inner
    assert inner
