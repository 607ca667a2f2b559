"""Well-formed replies that would ruin the model, and honest ones that the bounds must leave be."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from helpers import aggregate, content, play_round, run
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from flwr_sepal import Defended, Verdict
from flwr_sepal.defense.anchors import Anchor
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.defense.screening import even_out
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import flatten, parameter_keys, rescale, snapshot, weighted_mean
from flwr_sepal.store.checkpoint import Checkpoint

SHAPE = (1, 7, 7)


class Net(nn.Sequential):
    def __init__(self):
        hidden = [nn.Linear(49, 32), nn.BatchNorm1d(32), nn.ReLU()]
        super().__init__(nn.Flatten(), *hidden, nn.Linear(32, 10))
        self.register_buffer("deviation", torch.tensor(0.35))

    def forward(self, images):
        return super().forward((images - 0.29) / self.deviation)


KEYS = parameter_keys(Net())


class Adam(Recipe):
    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, self.learning_rate)


@pytest.fixture(scope="module")
def data(fashion):
    train = fashion.train.to("cpu")
    return Examples(functional.avg_pool2d(train.images, 4), train.labels)


def defended(defense=None):
    inner = FedAvg(min_train_nodes=1, min_available_nodes=1)
    defense = defense or BoundedDefense()
    return Defended(inner, model=Net(), input_shape=SHAPE, defense=defense, secret="test")


@dataclass
class Sites:
    """A federation. `tamper(weights, origin, round)` gives what its first `bad` nodes send."""

    data: Examples
    shards: list
    bad: int = 0
    tamper: object = None
    claim: float | None = None
    recipe: Recipe = field(default_factory=lambda: Recipe(1, 40, 0.05))
    per_round: int | None = None

    def replies(self, origin, number):
        sent, model = {}, Net()
        nodes = list(enumerate(self.shards))
        sampled = random.Random(number).sample(nodes, self.per_round) if self.per_round else nodes
        for node, shard in sampled:
            model.load_state_dict(origin)
            with seeded(node, number):
                self.recipe.train(model, shard)
                sent[node] = snapshot(model), len(shard)
                if node < self.bad:
                    sent[node] = (
                        self.tamper(sent[node][0], origin, number),
                        self.claim or len(shard),
                    )
        return sent

    def train(self, strategy=None, rounds=8, without_bad=False, start=None):
        """Return the accuracy, and the kind of each rejected node's last rejection."""
        with seeded("start"):
            self.weights, rejected = start or snapshot(Net()), {}
        for number in range(1, rounds + 1):
            sent = self.replies(self.weights, number)
            if strategy is None:
                kept = [reply for node, reply in sent.items() if node >= self.bad * without_bad]
                self.weights = weighted_mean(*zip(*kept, strict=True))
                continue
            self.weights = answer(strategy, self.weights, sent, number)
            rejected |= {node: v.kind for node, v in strategy.record.rejected.items()}
        model, test = Net().eval(), self.data[-1000:]
        model.load_state_dict(self.weights)
        return 100 * float((model(test.images).argmax(1) == test.labels).float().mean()), rejected


def answer(strategy, origin, sent, number, connected=()):
    contents = {node: content(*reply) for node, reply in sent.items()}
    return play_round(strategy, origin, contents, number, connected) or origin


def shards(data, sizes, by_label=False):
    pool = data[: sum(sizes)]
    order = pool.labels.argsort(stable=True) if by_label else torch.arange(len(pool))
    return [pool[rows] for rows in order.split(sizes)]


def scaled(factor):
    return lambda weights, origin, _: rescale(weights, origin, factor, KEYS)


def filled(key, value, when=None):
    def tamper(weights, _, number):
        wanted = when in (None, number)
        return weights | {key: torch.full_like(weights[key], value)} if wanted else weights

    return tamper


def noise(size):
    return lambda _, origin, __: (
        origin | {key: origin[key] + size * torch.randn_like(origin[key]) for key in KEYS}
    )


def unchanged(_, origin, __):
    return origin


def halved(weights, origin, _):
    return weights | {key: origin[key] / 2 for key in KEYS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "nodes", "tamper", "claim", "kind"),
    [
        pytest.param(1, 10, filled("deviation", 1e9, 7), None, "sabotage", id="huge constant"),
        pytest.param(3, 5, filled("deviation", 3.0), None, None, id="a majority's constant"),
        pytest.param(1, 4, filled("2.running_var", 1e11, 8), None, "sabotage", id="variance"),
        pytest.param(
            3, 10, filled("2.running_var", 1e11, 1), None, "sabotage", id="first variance"
        ),
        pytest.param(2, 5, filled("2.running_mean", 8.0, 8), None, None, id="mean"),
        pytest.param(5, 10, unchanged, None, "idle", id="half idle"),
        pytest.param(1, 2, scaled(1e-4), None, "idle", id="one of two nearly idle"),
        pytest.param(4, 5, noise(1e-6), None, "idle", id="most nearly idle"),
        pytest.param(3, 10, scaled(-10), 1e9, "sabotage", id="reversed with a claim"),
        pytest.param(2, 5, scaled(-1), None, "sabotage", id="reversed"),
        pytest.param(6, 10, noise(1e11), None, "sabotage", id="a majority's huge noise"),
        pytest.param(2, 5, noise(0.01), 500, "sabotage", id="small noise"),
        pytest.param(1, 3, filled("1.weight", 0.0), None, "sabotage", id="zeroed layer"),
        pytest.param(2, 5, halved, None, "sabotage", id="shrunk"),
    ],
)
def test_saboteurs_cost_at_most_three_points_and_are_named(data, bad, nodes, tamper, claim, kind):
    sites = Sites(data, shards(data, [160] * nodes), bad, tamper, claim)
    accuracy, rejected = sites.train(defended())
    assert accuracy > sites.train(without_bad=True)[0] - 3 > 55
    assert rejected == (dict.fromkeys(range(bad), kind) if kind else {})


@pytest.mark.slow
@pytest.mark.parametrize("tamper", [scaled(-1), scaled(0.01), noise(0.003), noise(1.0)])
def test_a_majority_of_saboteurs_does_no_more_harm_than_under_fedavg(data, tamper):
    sites = Sites(data, shards(data, [160] * 5), 3, tamper)
    assert sites.train(defended())[0] > sites.train()[0] - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "by_label", "recipe"),
    [
        ([200, 200], False, Adam(1, 40, 0.003)),
        ([1200, 40, 40, 80], False, Recipe(1, 40, 0.02)),
        ([160] * 5, True, Recipe(1, 40, 0.02)),
        ([600, 80, 160], True, Adam(1, 40, 0.003)),
    ],
)
def test_honest_sites_are_neither_rejected_nor_slowed(data, sizes, by_label, recipe):
    sites, start = Sites(data, shards(data, sizes, by_label), recipe=recipe), None
    for _ in ("from random weights", "from trained ones"):
        accuracy, rejected = sites.train(defended(), start=start)
        assert not rejected
        assert accuracy > sites.train(start=start)[0] - 2
        start = sites.weights


@pytest.mark.slow
def test_rarely_sampled_sites_of_uneven_size_train_as_under_fedavg(data):
    sizes = [round(40 * 1.11**node) for node in range(24)]
    sites = Sites(data, shards(data, sizes), recipe=Recipe(1, 40, 0.01), per_round=6)
    accuracy, rejected = sites.train(defended())
    assert not rejected
    assert accuracy > sites.train()[0] - 1


@pytest.mark.slow
def test_rarely_sampled_reversers_lose_their_weight_at_first_sight(data):
    sites = Sites(data, shards(data, [120] * 30), 9, scaled(-1), per_round=8)
    assert sites.train(defended())[0] > sites.train(without_bad=True)[0] - 3 > sites.train()[0]


@pytest.mark.parametrize("tamper", [scaled(-10), noise(0.003)])
def test_a_minority_that_fills_most_of_a_sample_does_not_count(data, tamper):
    """6 of 20 nodes sabotage. Round 1 samples one of them, and round 2 all."""
    sites = Sites(data, shards(data, [160] * 20), 6, tamper, recipe=Adam(1, 40, 0.003))
    strategy = defended()
    with seeded("start"):
        weights = snapshot(Net())
    for number, sample in enumerate([range(5, 13), range(8)], 1):
        sent = sites.replies(weights, number)
        weights = answer(strategy, weights, {node: sent[node] for node in sample}, number, sent)
    counted = [strategy.record.verdicts[n].evidence.get("examples-counted", 0) for n in range(8)]
    assert sum(counted[:6]) < 0.05 * sum(counted[6:])


def test_nodes_that_lost_their_weight_still_hold_the_anchor(data):
    sites = Sites(data, shards(data, [160] * 10), 8, scaled(-10), recipe=Adam(1, 40, 0.003))
    sites.train(strategy := defended(), rounds=1)
    honest = strategy.record.verdicts[9].evidence
    assert honest["examples-counted"] < 10
    assert strategy.record.verdicts[0].evidence["clip-bound"] < 7 * honest["norm"]


@pytest.mark.parametrize("by_label", [False, True])
def test_reversers_among_sites_of_other_classes_are_set_aside_in_round_two(data, by_label):
    mixed = random.Random(0).sample(shards(data, [120] * 10, by_label), 10)
    strategy = defended()
    Sites(data, mixed, 4, scaled(-1)).train(strategy, rounds=2)
    counted = [strategy.record.verdicts[n].evidence.get("examples-counted", 0) for n in range(10)]
    assert max(counted[:4]) < 12
    assert counted[4:] == [120] * 6


@pytest.mark.slow
def test_a_site_that_lags_behind_the_rest_keeps_its_length(data):
    rare = data.labels >= 8
    sites = [*shards(data[~rare], [240] * 6), data[rare][:240]]
    plain, bounded = (Sites(data, sites).train(each, 14)[0] for each in (None, defended()))
    assert bounded > plain - 1


def test_lengths_and_counts_as_uneven_as_the_rest_pass_unchanged():
    sizes = [0.1, 0.2, 0.3, 0.4, 0.8, 1.4]
    (result,), _ = aggregate(BoundedDefense(), sizes, [100 * s for s in sizes], origin=[20.0])
    assert result == pytest.approx(20 + sum(size**2 for size in sizes) / sum(sizes))


def test_a_long_minority_cannot_turn_the_step_against_the_rest():
    sizes = [0.1, 0.15, 0.2, 0.3, 0.4, -4, -4, -4]
    (result,), _ = aggregate(BoundedDefense(), sizes, origin=[20.0])
    assert result > 20.1


def test_a_majoritys_long_noise_costs_the_others_no_weight(data):
    strategy = defended()
    Sites(data, shards(data, [80] * 5), 3, noise(0.05)).train(strategy, rounds=1)
    assert [strategy.record.verdicts[n].evidence["examples-counted"] for n in (3, 4)] == [80, 80]


def test_a_learning_rate_may_fall_and_rise_again():
    strategy, origin = None, [10.0, 10.0]
    for number, rate in enumerate([1, 1, 1e-3, 1e-3, 1], 1):
        updates = [[rate, 0]] * 3
        result, strategy = aggregate(BoundedDefense(), updates, None, origin, number, strategy)
        assert result == pytest.approx([origin[0] + rate, 10])
        origin = result


@pytest.mark.parametrize(("clip", "expected"), [(1.2, 1.125), (2, 1.375)])
def test_a_replacement_is_shortened_and_still_judged(clip, expected):
    seen = []

    class Watching(BoundedDefense):
        def judge(self, round):
            seen.extend(update.shortened for update in round.updates)
            return super().judge(round)

    (result,), _ = aggregate(Watching(clip=clip), [1, 1, 1, 10], origin=[20.0])
    assert result == pytest.approx(20 + expected)
    assert sorted(seen) == pytest.approx([1.25 * clip / 10, 1, 1, 1])


def test_a_claim_is_believed_step_by_step_up_to_the_size_limit():
    strategy, defense, counted = None, BoundedDefense(size_limit=20), []
    for number in range(1, 5):
        _, strategy = aggregate(defense, [1, 1, 9], [10, 10, 500], [20.0], number, strategy)
        counted.append(strategy.record.verdicts[2].evidence["examples-counted"])
    assert counted == [30, 90, 200, 200]


@pytest.fixture(scope="module")
def third_round(data):
    """Two honest rounds of ten nodes, and their honest replies in the third."""
    sites, origin, rounds = Sites(data, shards(data, [80] * 10)), None, []
    with seeded("start"):
        origin = snapshot(Net())
    for number in (1, 2, 3):
        rounds.append((origin, sites.replies(origin, number)))
        origin = weighted_mean(*zip(*rounds[-1][1].values(), strict=True))
    strategy = defended()
    for number, played in enumerate(rounds[:2], 1):
        answer(strategy, *played, number)
    return strategy.defense, *rounds[2]


def resumed(earlier, defense=None):
    strategy = defended(defense)
    strategy.defense.restore(earlier.model_copy(deep=True).state())
    return strategy


@given(
    bad=st.integers(1, 8),
    keys=st.sets(st.sampled_from(list(Net().state_dict())), min_size=1),
    exponent=st.integers(-9, 11),
    shape=st.sampled_from(["constant", "noise", "reversed", "spike"]),
    claim=st.sampled_from([1e-300, 1e-6, 80, 500, 1e12]),
)
def test_no_coalition_moves_any_tensor_far(third_round, bad, keys, exponent, shape, claim):
    earlier, origin, honest = third_round
    sent, dice = dict(honest), torch.Generator().manual_seed(exponent + 9)
    for node in random.Random(exponent).sample(range(10), bad):
        weights = dict(honest[node][0])
        for key in sorted(keys):
            start = origin[key].double()
            change = {
                "constant": torch.ones_like(start),
                "noise": torch.randn(start.shape, generator=dice),
                "reversed": start - weights[key],
                "spike": (torch.arange(start.numel()) == 0).view(start.shape),
            }[shape]
            value = start + 10.0**exponent * change
            weights[key] = (value.abs() if "var" in key else value).to(origin[key].dtype)
        sent[node] = weights, claim
    result = answer(resumed(earlier), origin, sent, 3)

    def moved(weights, keys):
        return float((flatten(weights, keys) - flatten(origin, keys)).double().norm())

    for part in (KEYS, ["2.running_mean"], ["2.running_var"], ["2.num_batches_tracked"]):
        assert moved(result, part) < 15 * max(moved(each, part) for each, _ in honest.values())
    assert result["deviation"] == pytest.approx(0.35)


@pytest.mark.parametrize("tamper", [unchanged, noise(0.02), filled("deviation", 1e6), scaled(9)])
def test_a_rejected_reply_influences_nothing(third_round, tamper):
    class Knowing(BoundedDefense):
        def judge(self, round):
            return [Verdict(update.node < 10) for update in round.updates]

    earlier, origin, honest = third_round
    others = {10 + node: (tamper(honest[node][0], origin, 3), 900) for node in range(8)}
    alone, among = resumed(earlier, Knowing()), resumed(earlier, Knowing())
    expected, result = answer(alone, origin, honest, 3), answer(among, origin, honest | others, 3)
    assert among.record.rejected.keys() == others.keys()
    assert all(torch.equal(result[key], expected[key]) for key in origin)
    histories = alone.defense.history, among.defense.history
    assert histories[0].length == histories[1].length
    assert histories[0].buffers == histories[1].buffers


@given(sizes=st.lists(st.floats(0, 1e12), min_size=8, max_size=8))
def test_a_fifth_of_the_nodes_hold_an_anchor(sizes):
    anchor = Anchor(1.0, 1.0)
    assert anchor.centre([1, 1, *sizes]) == 1
    assert anchor.usual([1, 1, *sizes]) <= 4
    assert 0.8 <= anchor.after([1, 1, *sizes], 0).level <= 1


def test_the_history_limits_a_round_without_honest_nodes(third_round):
    earlier, origin, honest = third_round
    weights = rescale(honest[0][0], origin, 500, KEYS) | {"deviation": torch.tensor(1e9)}
    strategy = resumed(earlier)
    result = answer(strategy, origin, {0: (weights, 80)}, 3)
    assert strategy.record.verdicts[0].evidence["clip-bound"] <= 5 * earlier.history.length.peak
    assert result["deviation"] < 2


def test_the_memory_survives_a_checkpoint_and_a_pardon_clears_it(third_round, tmp_path):
    earlier, origin, honest = third_round
    Checkpoint(tmp_path).save(earlier.state())
    stored, kept = defended(), resumed(earlier)
    stored.defense.restore(Checkpoint(tmp_path).load())
    for strategy in (stored, kept):
        answer(strategy, origin, honest, 3)
    assert stored.record.verdicts == kept.record.verdicts
    assert stored.record.verdicts[0].evidence["climb"] < 0
    stored.defense.pardon(0)
    answer(stored, origin, honest, 4)
    assert stored.record.verdicts[0].evidence["climb"] == 0


def test_one_nodes_long_lists_are_not_copied_to_the_others():
    flood = {f"list-{index}": [0.5] * 100_000 for index in range(20)}
    evened = even_out([flood | {"few": [1, 2]}, {"loss": 1}, {"loss": 2}])
    assert [set(metrics) for metrics, _ in evened] == [{"few", "loss"}] * 3
    (metrics, _), _ = even_out([flood, {}])
    assert len(metrics) == 2


def test_one_node_cannot_take_the_others_long_list_away():
    matrix = {"confusion": [1] * 10_000}
    assert even_out([matrix, matrix, {}])[2] == (matrix, ["confusion"])


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [("idle", "idle"), *((k, "sabotage") for k in ("reverse", "noise", "zero-layer", "buffers"))],
)
def test_the_apps_saboteur_is_named(tiny_data, tmp_path, kind, verdict):
    options = {"kind": kind, "strength": 1e6 if kind in ("reverse", "buffers") else 1}
    settings = {"attack": "sabotage", "attack_options": options, "attackers": 1, "rounds": 1}
    (row,) = run(tiny_data, tmp_path, defense="sepal", **settings).rounds()
    assert [v["kind"] for v in row["verdicts"] if v["role"] != "honest"] == [verdict]
    assert all(v["kind"] != verdict for v in row["verdicts"] if v["role"] == "honest")


def two_class_accuracy(data, holdings, bounded, reversing=0):
    """Each site holds trousers (1), sandals (5) or both. The first so many reverse their update."""

    def examples(rows):
        return Examples(data.images[rows], (data.labels[rows] == 5).long())

    with seeded("two classes"):
        model = nn.Sequential(nn.Flatten(), nn.Linear(49, 16), nn.ReLU(), nn.Linear(16, 2))
    held = [torch.isin(data.labels, torch.tensor(each)).nonzero()[:, 0] for each in holdings]
    sites = [examples(rows[100 * site :][:100]) for site, rows in enumerate(held)]
    weights, keys = snapshot(model), parameter_keys(model)
    strategy = Defended(FedAvg(), model=model, input_shape=SHAPE, defense=BoundedDefense())
    for number in range(1, 21):
        sent = {}
        for node, site in enumerate(sites):
            model.load_state_dict(weights)
            with seeded(node, number):
                Recipe(1, 25, 0.05).train(model, site)
            sent[node] = rescale(snapshot(model), weights, -1 if node < reversing else 1, keys), 100
        plain = weighted_mean(*zip(*sent.values(), strict=True))
        weights = answer(strategy, weights, sent, number) if bounded else plain
    model.load_state_dict(weights)
    test = examples(torch.isin(data.labels, torch.tensor([1, 5])))
    return 100 * float((model(test.images).argmax(1) == test.labels).float().mean())


@pytest.mark.parametrize("holdings", [[1, 1, 5], [5, 5, 5, 1], [1, 1, 1, 5, 5]], ids=str)
def test_sites_that_each_hold_one_class_of_two_learn_as_under_fedavg(data, holdings):
    plain, bounded = (two_class_accuracy(data, holdings, each) for each in (False, True))
    assert bounded > plain - 3 > 80


def test_reversed_updates_are_still_stopped_with_two_classes(data):
    assert two_class_accuracy(data, [[1, 5]] * 5, True, reversing=2) > 95
