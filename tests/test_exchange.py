"""`Defended` with models that are partly exchanged, narrow, or no image classifiers."""

import copy

import numpy as np
import pytest
import torch
from flwr import server as older
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.common import Code, GetParametersRes, Status, ndarrays_to_parameters
from flwr.serverapp.strategy import FedAdam, FedAvg
from helpers import QUICK, Nodes, content, play_round
from test_drop_in import PRIVATE, Client, older_run
from torch import nn

from flwr_sepal import FLSAD, Defended, Defense, Repair, Sepal, SetupError
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.nn.batchnorm import Calibration
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.listing import guessed_keys, listed_keys
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import parameter_keys, snapshot
from strategies.mars import MARS

SHAPE = (1, 8, 8)
APIS = ["messages", "older"]
PARTS = {
    "whole": lambda key: True,
    "head": lambda key: key.startswith("head"),
    "fedbn": lambda key: "bn" not in key,
    "norms": lambda key: not key.startswith("conv"),
}


class Net(nn.Module):
    def __init__(self, part="whole"):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4)
        self.head = nn.Linear(64, 3)
        for key, weight in self.named_parameters():
            weight.requires_grad_(part == "fedbn" or PARTS[part](key))

    def forward(self, images):
        features = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu())).relu()
        return self.head(features.flatten(1))


def part_of(model, part):
    return {key: value for key, value in snapshot(model).items() if PARTS[part](key)}


def moved(weights, scale=0.01):
    return {
        key: value + scale * torch.rand_like(value) if value.is_floating_point() else value + 1
        for key, value in weights.items()
    }


def clean():
    return torch.rand(12, *SHAPE), torch.arange(12) % 3


def play(api, origin, replies, **options):
    """Play one round under either API. Returns the new global arrays and the strategy."""
    if api == "messages":
        strategy = Defended(FedAvg(), secret="test", **options)
        return play_round(strategy, origin, dict(enumerate(map(content, replies)))), strategy
    first = ndarrays_to_parameters([value.numpy() for value in origin.values()])
    strategy = Defended(older.strategy.FedAvg(initial_parameters=first), secret="test", **options)
    clients = [
        Client(str(node), lambda _, reply=reply: [value.numpy() for value in reply.values()])
        for node, reply in enumerate(replies)
    ]
    arrays, _ = older_run(strategy, clients)
    return dict(zip(origin, map(torch.from_numpy, arrays), strict=True)), strategy


def assert_mean(result, replies, **tolerance):
    assert list(result) == list(replies[0])
    for key, value in result.items():
        mean = torch.stack([reply[key].double() for reply in replies]).mean(0)
        torch.testing.assert_close(value.double(), mean, **{"rtol": 0, "atol": 1e-5} | tolerance)


@pytest.mark.parametrize("part", ["head", "fedbn", "norms"])
def test_a_fixed_part_is_left_out_and_never_changes(part):
    model, (images, labels) = Net(), clean()
    model(images)
    weights = moved(part_of(model, part))
    classifier = copy.deepcopy(Classifier(model, SHAPE).fix_all_but(weights))
    assert list(snapshot(classifier.model)) == list(weights)
    assert parameter_keys(classifier.model) == [k for k in parameter_keys(model) if k in weights]
    calibration = Calibration(classifier, images)
    with classifier.load(weights).trainable():
        optimizer = Recipe(1, 12, 0.1).optimizer(list(classifier.parameters()))
        nn.functional.cross_entropy(classifier(images), labels).backward()
        optimizer.step()
    trained = snapshot(calibration.apply(classifier).model)
    assert not trained["head.weight"].equal(weights["head.weight"])
    model.load_state_dict(trained, strict=False)
    torch.testing.assert_close(classifier.logits(images), model.eval()(images))


@pytest.mark.parametrize("part", ["head", "fedbn", "norms"])
def test_the_engine_runs_a_part_on_the_rest_of_the_model(part):
    model, (images, _) = Net(), clean()
    model(images)
    weights = moved(part_of(model, part), 0.3)
    engine = Engine(Classifier(model, SHAPE).fix_all_but(weights))
    model.load_state_dict(weights, strict=False)
    torch.testing.assert_close(engine.model(weights)(images), model.eval()(images))
    assert len(engine.folded.pairs) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("api", "part"), [("messages", "fedbn"), ("older", "head")])
def test_the_default_defense_searches_a_partly_exchanged_model(api, part):
    origin = part_of(model := Net(part), part)
    replies = [moved(origin) for _ in range(3)]
    result, strategy = play(api, origin, replies, model=model, input_shape=SHAPE)
    assert type(strategy.defense) is Sepal
    assert not strategy.record.rejected
    assert_mean(result, replies, atol=5e-3)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("part", ["head", "fedbn"])
def test_a_repair_touches_only_what_is_exchanged(api, part):
    origin = part_of(model := Net(part), part)
    before, replies = snapshot(model), [moved(origin)] * 2
    options = {"clean_data": clean(), "defense": FLSAD(**QUICK["flsad"])}
    result, strategy = play(api, origin, replies, model=model, input_shape=SHAPE, **options)
    assert list(result) == list(origin)
    assert not result["head.weight"].allclose(replies[0]["head.weight"])
    searched = dict(strategy.guard.bench.classifier.model.named_parameters())
    assert all(searched[key].equal(before[key]) for key in searched.keys() - origin.keys())
    assert all(value.equal(before[key]) for key, value in model.state_dict().items())
    assert list(strategy.latest_weights) == list(origin)


def test_statistics_that_nodes_keep_are_estimated_and_never_go_out():
    class Looks(Defense):
        def purify(self, round, aggregate):
            logits = round.bench.classifier.load(round.updates[0].weights).logits(images)
            torch.testing.assert_close(logits, model.train()(images), atol=1e-4, rtol=0)
            return Repair({key: value + 1 for key, value in aggregate.items()})

    origin, (images, labels) = part_of(model := Net("fedbn"), "fedbn"), clean()
    options = {"clean_data": (images, labels), "defense": Looks()}
    inner = older.strategy.FedAvgM(
        server_momentum=0.5,
        initial_parameters=ndarrays_to_parameters([value.numpy() for value in origin.values()]),
    )
    strategy = Defended(inner, model=model, input_shape=SHAPE, **options)
    arrays, _ = older_run(strategy, [Client(name, lambda arrays: arrays) for name in "12"])
    assert_mean(
        dict(zip(origin, map(torch.from_numpy, arrays), strict=True)),
        [{key: value + 1 for key, value in origin.items()}],
    )


@pytest.mark.slow
def test_a_partly_exchanged_model_is_remembered_across_a_restart(tmp_path):
    weights = part_of(model := Net("fedbn"), "fedbn")
    for number, nodes in ((1, [1, 2]), (2, [3, 4])):
        options = {"defense": BoundedDefense(), "folder": tmp_path}
        strategy = Defended(FedAvg(), model=model, input_shape=SHAPE, **options)
        replies = {node: content(moved(weights)) for node in nodes}
        weights = play_round(strategy, weights, replies, number)
        strategy.close()
    assert sorted(strategy.defense.history.members) == [1, 2, 3, 4]


def test_more_layers_may_be_exchanged_later():
    model = Net("head")
    strategy = Defended(FedAvg(), model=model, input_shape=SHAPE, defense=BoundedDefense())
    for number, part in enumerate(["head", "whole", "head"], 1):
        replies = [moved(part_of(model, part))] * 2
        contents = dict(enumerate(map(content, replies)))
        assert_mean(play_round(strategy, part_of(model, part), contents, number), replies)


@pytest.mark.parametrize("part", ["whole", "head", "fedbn"])
def test_older_clients_show_which_part_they_exchange_but_not_where_to_start(part):
    class Listing(Client):
        def get_parameters(self, ins, timeout, group_id):
            listed = part_of(model, "head" if self.cid == "1" else part).values()
            arrays = [np.full(value.shape, np.nan) for value in listed]
            return GetParametersRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays))

    model = Net(part)
    strategy = Defended(older.strategy.FedAvg(), model=model, defense=Defense())
    clients = [kind(str(node), lambda a: a) for node, kind in enumerate([Client, Listing, Listing])]
    arrays, _ = older_run(strategy, clients)
    origin = part_of(model, part)
    assert_mean(dict(zip(origin, map(torch.from_numpy, arrays), strict=True)), [origin])


def test_a_list_is_named_by_its_shapes_or_refused():
    model = Net()
    assert listed_keys([*model.head.parameters()], model) == ["head.weight", "head.bias"]
    with pytest.raises(SetupError, match="freeze what is not exchanged"):
        listed_keys([*model.bn1.state_dict().values()], model)
    guessed = guessed_keys([*model.state_dict().values()])
    assert guessed[2:7] == ["2", "3.running_mean", "3.running_var", "3.num_batches_tracked", "6"]


def narrowed(weights, dtype):
    return {k: v.to(dtype) if v.is_floating_point() else v for k, v in weights.items()}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("own", "out", "back"),
    [
        (torch.float16, torch.float16, torch.float16),
        (torch.float32, torch.float32, torch.float16),
        (torch.float32, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float64, torch.float64, torch.float64),
        (None, torch.float16, torch.float16),
    ],
    ids=str,
)
def test_arrays_go_out_in_the_dtype_that_they_had(api, own, out, back):
    origin = snapshot(model := Net())
    good = [narrowed(moved(origin), back) for _ in range(2)]
    bad = good[0] | {"head.bias": torch.full((3,), torch.inf, dtype=back)}
    options = {"model": model.to(own), "input_shape": SHAPE} if own else {}
    result, strategy = play(api, narrowed(origin, out), [*good, bad], defense=Defense(), **options)
    assert_mean(result, good, atol=1e-3)
    assert {value.dtype for value in result.values()} == {out, torch.int64}
    assert "infinite" in strategy.record.verdicts[2].reason


def test_a_server_optimizer_steps_in_float32_and_cannot_overflow_the_wire():
    origin = {"w": torch.tensor([65000.0, 1.0], dtype=torch.float16)}
    strategy = Defended(FedAdam(eta=1e5), defense=Defense())
    result = play_round(strategy, origin, dict.fromkeys([1, 2], content({"w": origin["w"] + 64})))
    assert result["w"].isfinite().all()
    assert result["w"][0] == 65504


@pytest.mark.parametrize("given", [{}, {"model": nn.Linear(2, 2, bias=False)}])
@pytest.mark.parametrize("dtype", ["V2", "int16"])
def test_the_bits_of_bfloat16_are_refused_before_anything_is_sent(given, dtype):
    arrays = ArrayRecord({"weight": Array(np.zeros((2, 2), dtype))})
    with pytest.raises(SetupError, match=r"cannot carry bfloat16: call \.float"):
        Defended(FedAvg(), **given).configure_train(1, arrays, ConfigRecord(), Nodes([1, 2]))


def tabular():
    return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2))


class Rounds(Net):
    def forward(self, images):
        return super().forward(torch.tensor(images.tolist()))


OTHERS = {
    "alone": (tabular, False, None, "model= and input_shape="),
    "text": (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), True, None, "input_shape"),
    "table": (tabular, True, (5,), "no image's"),
    "volumes": (lambda: nn.Conv3d(1, 2, 3), True, (1, 4, 4, 4), "no image's"),
    "segmentation": (lambda: nn.Conv2d(1, 2, 3), True, SHAPE, "no column for each class"),
    "no gradient": (Rounds, True, SHAPE, "needs the gradient"),
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_model_is_screened_and_bounded(api, name, caplog):
    make, given, shape, reason = OTHERS[name]
    origin = snapshot(model := make())
    good = [moved(origin)] * 3
    huge = {k: v + 1e4 if v.ndim > 1 else v for k, v in origin.items()}
    options = {"model": model if given else None, "input_shape": shape}
    result, strategy = play(api, origin, [*good, huge, moved(origin, torch.nan)], **options)
    assert_mean(result, good)
    kinds = {node: verdict.kind for node, verdict in strategy.record.rejected.items()}
    assert kinds == {3: "sabotage", 4: "malformed"}
    (line,) = [line for line in caplog.messages if "no trigger search" in line]
    assert reason in line
    with pytest.raises(SetupError, match=reason):
        Defended(FedAvg(), defense=Sepal(), **options)


@pytest.mark.parametrize("api", APIS)
def test_statistics_of_raw_columns_are_not_taken_for_sabotage(api):
    origin = snapshot(tabular())
    reply = moved(origin) | {"0.running_var": torch.full((5,), 1e6)}
    _, strategy = play(api, origin, [reply] * 3)
    assert not strategy.record.rejected


def test_under_privacy_another_model_is_only_screened(caplog):
    assert type(Defended(PRIVATE["server-fixed"]()).defense) is Defense
    assert "replies are screened:" in caplog.text


def test_a_head_that_nodes_keep_cannot_be_searched(caplog):
    model = Net()
    origin = {key: value for key, value in snapshot(model).items() if "head" not in key}
    replies, options = [moved(origin)] * 2, {"model": model, "input_shape": SHAPE}
    result, strategy = play("messages", origin, replies, **options)
    assert_mean(result, replies)
    assert (type(strategy.defense), "freeze it" in caplog.text) == (BoundedDefense, True)
    with pytest.raises(SetupError, match="freeze it"):
        play("messages", origin, replies, defense=Sepal(), **options)
    model.head.requires_grad_(False)
    assert play("messages", origin, replies, defense=MARS(), **options)[1].guard.bench.classifier


@pytest.mark.parametrize("api", APIS)
def test_output_picks_the_scores_where_that_is_unclear(api):
    class TwoTasks(Net):
        def __init__(self):
            super().__init__()
            self.age = nn.Linear(64, 7)

        def forward(self, images):
            return self.age(images.flatten(1)), super().forward(images)

    origin = snapshot(model := TwoTasks())
    options = {"model": model, "input_shape": SHAPE}
    with pytest.raises(SetupError, match="pass output="):
        play(api, origin, [], **options)
    options |= {"output": lambda outputs: outputs[1], "defense": Defense()}
    with torch.inference_mode():
        _, strategy = play(api, origin, [moved(origin)] * 2, **options)
    assert strategy.guard.bench.classifier.classes == 3


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"input_shape": SHAPE}, "needs model="),
        ({"model": Net}, r"Net\(\) rather than Net"),
        ({"model": Net(), "input_shape": (8, 8)}, "leave it out if the model takes no images"),
        ({"model": Net(), "input_shape": (3, 8, 8)}, "fails on images"),
        ({"model": Net(), "input_shape": SHAPE, "output": torch.flatten}, "no column"),
    ],
)
def test_a_mistake_is_refused_and_does_not_turn_the_search_off(options, remedy):
    with pytest.raises(SetupError, match=remedy):
        Defended(FedAvg(), **options)


def test_mars_needs_exchanged_filters():
    strategy = Defended(FedAvg(), model=Net("head"), input_shape=SHAPE, defense=MARS())
    head = to_record(part_of(Net(), "head"))
    with pytest.raises(SetupError, match="exchanged weights hold none"):
        strategy.configure_train(1, head, ConfigRecord(), Nodes([1, 2]))


def test_nodes_that_all_send_less_than_they_get_are_pointed_out(caplog):
    model = Net()
    assert play("messages", snapshot(model), [part_of(model, "fedbn")] * 2)[0] is None
    assert "start from only those arrays that they send" in caplog.text


def test_a_head_may_go_by_its_own_names():
    origin = snapshot((model := Net("head")).head)
    replies, options = [moved(origin)] * 2, {"input_shape": SHAPE, "defense": Defense()}
    result, strategy = play("messages", origin, replies, model=model, **options)
    assert_mean(result, replies)
    assert list(strategy.latest_weights) == ["weight", "bias"]
    assert strategy.guard.bench.parameter_keys == ["head.weight", "head.bias"]


class Awkward(Net):
    """Its backbone has `weight_norm`, runs under `no_grad`, and keeps its activations."""

    def __init__(self):
        super().__init__("head")
        nn.utils.weight_norm(self.conv1)

    def forward(self, images):
        with torch.no_grad():
            features = self.conv2(self.conv1(images).relu()).flatten(1)
        self.latest = self.head(features)
        return {"logits": self.latest, "features": features}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("api", "part", "mode"),
    [("messages", "head", torch.inference_mode), ("older", "whole", torch.no_grad)],
)
def test_an_awkward_model_is_searched_while_the_caller_has_gradients_off(api, part, mode):
    (model := Awkward())(torch.rand(2, *SHAPE))
    replies = [moved(origin := part_of(model, part))] * 2
    with mode():
        result, strategy = play(api, origin, replies, model=model, input_shape=SHAPE)
    assert type(strategy.defense) is Sepal
    assert_mean(result, replies, atol=5e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_model_may_be_partly_exchanged():
    replies = [moved(origin := part_of(model := Net("head"), "head"))] * 2
    options, (images, _) = {"input_shape": SHAPE, "defense": Defense()}, clean()
    result, strategy = play("messages", origin, replies, model=torch.compile(model), **options)
    searched = Engine(strategy.guard.bench.classifier).model(strategy.guard.books.model)
    model.load_state_dict(result, strict=False)
    torch.testing.assert_close(searched(images), model.eval()(images))
