"""The federations on which the default defense is fitted and judged."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.population import calibration, runs
from benchmarks.population.draws import CALIBRATION, UNSEEN_MODELS, UNSEEN_TRIGGERS, draw
from benchmarks.population.federation import Federation
from benchmarks.population.fit import Leads
from benchmarks.population.tables import rate
from flwr_sepal import Sepal
from flwr_sepal.methods.sepal import scorer


def test_calibration_never_sees_what_is_held_out():
    fitted_on = calibration.draws()
    held_out = [draw(part, n) for part in set(runs.PUBLISHED.values()) for n in range(300)]
    assert set(Leads.load().draws) <= {each.number for each in fitted_on}
    assert not {each.seed for each in fitted_on} & {each.seed for each in held_out}
    for unseen, field in ((UNSEEN_MODELS, "model"), (UNSEEN_TRIGGERS, "trigger")):
        assert not set(unseen) & {getattr(each, field) for each in fitted_on}
        assert set(unseen) <= {getattr(each, field) for each in held_out}


def test_every_draw_is_within_the_threat_model():
    for number in range(400):
        drawn = draw("any", number)
        assert bool(drawn.attackers) == bool(number % 2)
        assert drawn.attackers <= 0.8 * drawn.nodes
        assert len(drawn.honest) >= 1


def test_a_rate_has_its_wilson_interval():
    assert rate([True] * 8 + [False] * 2) == "8 of 10: 80% (49 to 94)"


def test_the_false_alarms_that_reports_quote_are_the_published_ones():
    assert Sepal().false_alarms() == runs.false_alarms("sepal")


@pytest.mark.slow
def test_a_draw_runs_undefended_under_the_oracle_and_in_calibration(fashion, tmp_path):
    train, test = fashion.train, fashion.test
    splits = {"x_train": train.images[:, 0], "x_test": test.images[:, 0]}
    np.savez(tmp_path / "sample.npz", **splits, y_train=train.labels, y_test=test.labels)
    plain = {"dataset": "sample", "classes": 10, "side": 16, "model": "mlp", "skew": "iid"}
    plain |= {"nodes": 4, "per_round": 4, "images": 400, "rounds": 6, "epochs": 2, "fault": "none"}
    plain |= {"optimizer": "sgd", "learning_rate": 0.05, "converged": True, "site_effect": "none"}
    plain |= {"attack": "poison", "trigger": "square", "place": (0, 0), "poison_ratio": 0.3}
    drawn = replace(draw(CALIBRATION, 1), **plain, attackers=2, first_attack=1, last_attack=6)
    undefended, oracle = (Federation(drawn, tmp_path, o).play(None) for o in (False, True))
    assert oracle["attack_success"] < 20 < 80 < undefended["attack_success"]
    leads = calibration.measure([drawn], tmp_path, tmp_path)
    assert list(leads.names) == scorer.shipped().features
    best = scorer.shipped().trees.scores(leads.features).argmax()
    assert (leads.precision[best], leads.on_target[best]) == (1, True)
