"""Each baseline's rule, on numbers that can be checked by hand."""

import math

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg
from helpers import Nodes, Vector, aggregate, run
from pytest import approx  # noqa: PT013
from torch import nn

from flwr_sepal import Defended, SetupError
from flwr_sepal.defense import Round, Workbench
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.weights import snapshot
from strategies.alignins import AlignIns, deviation, sign_agreement
from strategies.baffle import Baffle, class_errors, is_outlier
from strategies.contra import Contra
from strategies.flame import Flame
from strategies.fltrust import FLTrust, trust_verdicts
from strategies.foolsgold import FoolsGold, pardon
from strategies.krum import Krum, MultiKrum
from strategies.mars import MARS, split_in_two
from strategies.median import Median
from strategies.normclip import NormClip
from strategies.rfa import RFA
from strategies.rlr import RLR


def rejected(strategy):
    return sorted(strategy.record.rejected)


def test_krum():
    # With f = 1 each score sums two squared distances: 10, 5, 13, 34 and a huge one.
    assert aggregate(Krum(), [0, 1, 3, 6, 100])[0] == [1]
    result, strategy = aggregate(MultiKrum(), [0, 1, 3, 6, 100], [10, 30, 10, 10, 10])
    assert (result, rejected(strategy)) == ([0.5], [2, 3, 4])


def test_median():
    assert aggregate(Median(), [[1, 9], [2, -50], [70, 3]])[0] == [2, 3]


def test_normclip():
    assert aggregate(NormClip(clip_norm=6), [2, 4, 12])[0] == approx([4])
    assert aggregate(NormClip(), [2, 4, 12])[0] == approx([10 / 3])


def test_rfa():
    # From the mean 4 the distances are 4, 2 and 6, so the weights go as 3 : 6 : 2.
    assert aggregate(RFA(steps=1), [0, 2, 10])[0] == approx([32 / 11])
    assert aggregate(RFA(steps=50), [0, 2, 10])[0] == approx([2], abs=1e-3)


def test_flame_clips_to_the_median_of_all_norms():
    updates = [[1, 0], [2, 0], [3, 0], [0, 100], [0, -100]]
    result, strategy = aggregate(Flame(noise=0), updates, examples=[10, 20, 30, 10, 10])
    assert rejected(strategy) == [3, 4]
    assert strategy.record.repair["clip-bound"] == 3
    assert result == approx([2, 0])


def test_flame_noise_is_lambda_times_the_bound():
    result, _ = aggregate(Flame(noise=0.5), [[0.04] * 2500] * 3)
    assert np.std(result) == approx(0.5 * 2, rel=0.05)


def test_fltrust():
    changes, server = torch.tensor([[-1.0, 0], [10, 0], [3, 4]]), torch.tensor([2.0, 0])
    opposite, along, aslant = trust_verdicts(changes, server)
    assert (opposite.accepted, opposite.weight) == (False, 0)
    assert (along.weight, along.scale) == approx((1, 0.2))
    assert (aslant.weight, aslant.scale) == approx((0.6, 0.4))


def test_fltrust_without_root_data_is_an_error():
    with pytest.raises(SetupError, match="FLTrust needs labelled clean images"):
        Defended(FedAvg(), model=Vector(1), input_shape=(1, 2, 2), defense=FLTrust())


def test_foolsgold_drops_sybils_and_remembers():
    result, strategy = aggregate(FoolsGold(), [[1, 0, 0], [2, 0, 0], [0, 4, 0], [0, 0, 6]])
    assert (result, rejected(strategy)) == ([0, 2, 3], [0, 1])
    slight = [[0, 0.01, 0], [0, 0, 0.01], [0, 1, 0], [0, 0, 1]]
    assert rejected(aggregate(None, slight, strategy=strategy, number=2)[1]) == [0, 1]


def test_foolsgold_with_matching_histories_keeps_the_model():
    assert aggregate(FoolsGold(), [[1, 1], [2, 2]])[0] is None


def test_pardoning():
    similarity = torch.tensor([[0, 0.4], [0.4, 0]])
    assert pardon(similarity, torch.tensor([0.4, 0.8])).flatten().tolist() == approx(
        [0, 0.2, 0.4, 0]
    )


def test_contra_lowers_the_reputation_and_the_chances_of_aligned_nodes():
    defense, updates = Contra(neighbours=1, step=0.5), [[1, 0, 0], [2, 0, 0], [0, 4, 0], [0, 0, 6]]
    result, strategy = aggregate(defense, updates)
    assert (result, rejected(strategy)) == ([0, 2, 3], [0, 1])
    assert defense.preferences([0, 2, 99]) == approx([0.1 + 0.09 * 0.5, 0.19, 0.19])
    defense.pardon(0)
    assert defense.preferences([0, 1]) == approx([0.19, 0.1 + 0.09 * 0.5])
    assert sorted(defense.state()["_history"]) == [1, 2, 3]


class FirstTwo(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, config, Nodes([0, 1]))


@pytest.mark.parametrize(("inner", "expected"), [(FedAvg, [3, 8]), (FirstTwo, [0, 1])])
def test_preferences_steer_flowers_sampling_but_not_a_users_own(inner, expected):
    class Picky(Contra):
        def preferences(self, nodes):
            return [float(node in (3, 8)) for node in nodes]

    strategy = Defended(inner(0.1), model=Vector(1), input_shape=(1, 2, 2), defense=Picky())
    sent = strategy.configure_train(
        1, to_record({"w": torch.ones(1)}), ConfigRecord(), Nodes(range(20))
    )
    assert sorted(message.metadata.dst_node_id for message in sent) == expected


def test_rlr():
    # The signs sum to 5 and to 1, and theta is 2.
    result, _ = aggregate(RLR(), [[1, 3], [1, 3], [1, 6], [1, -1], [1, -1]], origin=[10.0, 10.0])
    assert result == approx([11, 8])


def test_alignins():
    changes = torch.tensor([[3.0, 2, 0.1], [3, 2, 0.1], [-3, 2, -0.1]])
    assert sign_agreement(changes, 2 / 3).tolist() == [1, 1, 0.5]
    assert deviation(torch.tensor([0.0, 0, 3])).tolist() == approx([0, 0, 3 / math.sqrt(2)])
    result, strategy = aggregate(AlignIns(), [[1, 0], [2, 0], [6, 0], [-5, 0]], origin=[1.0, 0.0])
    assert rejected(strategy) == [3]
    assert result == approx([1 + (1 + 2 + 2) / 3, 0])


def test_mars_energy():
    model = nn.Sequential(nn.Conv2d(1, 2, (1, 2)), nn.BatchNorm2d(2), nn.Flatten())
    weights = snapshot(model) | {
        "0.weight": torch.tensor([[3.0, 4], [1, 0]]).view(2, 1, 1, 2),
        "1.weight": torch.tensor([-2.0, 1]),
        "1.running_var": torch.tensor([4.0, 1]),
    }
    defense = MARS()
    defense.prepare(Workbench(Classifier(model, (1, 1, 2))))
    assert defense.energy(weights) == approx([5 * 2 / 2], rel=1e-4)


def test_mars_drops_the_higher_cluster_even_when_it_is_the_majority():
    high, gap = split_in_two(np.array([[1.0, 2], [5, 4], [4, 5], [4, 5]]))
    assert (high.tolist(), gap) == ([False, True, True, True], 3)


def test_baffle_class_errors():
    errors = class_errors(torch.tensor([0, 2, 2, 2]), torch.tensor([0, 0, 1, 2]), classes=3)
    assert errors.tolist() == [0.25, 0.25, 0, 0, 0, 0.5]


def test_baffle_flags_a_jump_and_not_a_typical_step():
    history = (0.01 * torch.randn(12, 6)).cumsum(0)
    assert is_outlier(torch.cat([history, history[-1:] + 0.3]))
    assert not is_outlier(torch.cat([history, history[-1:]]))


@pytest.mark.parametrize(("votes", "kept"), [([1, 1, 0, 0], False), ([1, 0, 0, 0], True)])
def test_baffle_quorum(votes, kept):
    class Voters:
        def nodes(self):
            return [0, 1, 2, 3]

        def ask(self, action, models):
            return {node: {"poisoned": votes[node]} for node in models}

    defense, model = Baffle(warm_up=4), {"w": torch.zeros(1)}
    repairs = [defense.purify(Round(n, model, [], None, Voters()), model) for n in range(1, 6)]
    assert [repair.weights is not None for repair in repairs] == [True] * 4 + [kept]


def test_baffle_is_validated_by_real_clients(tiny_data, tmp_path):
    folder = run(tiny_data, tmp_path, defense="baffle", defense_options={"warm-up": 4}, rounds=7)
    assert [row["repair"]["validators"] for row in folder.rounds()] == [0] * 4 + [4] * 3
