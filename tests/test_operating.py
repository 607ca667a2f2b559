"""Watch mode, the folder, names, alerts, bans and pardons, under both of Flower's APIs."""

import json
import random
import stat
from contextlib import closing
from functools import partial

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.common import ndarrays_to_parameters
from helpers import Vector, blocks, content, nudged, play_round
from pydantic import PrivateAttr
from test_inner_strategies import (
    EVERY,
    OPTIMIZERS,
    SIZE,
    START,
    Sites,
    _quick,  # noqa: F401
    change,
    new,
    old,
    same,
    spoiling,
    wrapped,
)
from typer.testing import CliRunner

from flwr_sepal import Defended, Defense, SetupError, SuDA
from flwr_sepal.cli import app
from flwr_sepal.defense import ModelStatus, Removed, Repair, Verdict, VerdictKind
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.models import cnn
from flwr_sepal.report import pages
from flwr_sepal.store import folder as folders
from flwr_sepal.store.audit import AuditFolder

NAMES = {3: "clinic", "4": "St. Mary's <b>"}
PUSH = torch.eye(SIZE)[0]
APIS = pytest.mark.parametrize("api", [new, old])
_write_reports = pages.write_reports


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr(pages, "write_reports", lambda _: None)
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0)


class Strikes(Defense):
    """Suspects a node that pushes the first weight, and excludes it for good the second time."""

    _strikes: dict[int, int] = PrivateAttr(default_factory=dict)

    @property
    def retracts(self):
        return True

    def pardon(self, node):
        self._strikes.pop(node, None)

    def preferences(self, nodes):
        return [1e-9 if self._strikes.get(node, 0) > 1 else 1.0 for node in nodes]

    def judge(self, round):
        for update, moved in zip(round.updates, round.changes, strict=True):
            self._strikes[update.node] = self._strikes.get(update.node, 0) + int(moved[0] > 0.5)
        verdicts = [Verdict(), Verdict(reason="pushed", kind=VerdictKind.SUSPECTED)]
        verdicts.append(Verdict(False, "pushed again", trigger=torch.ones(1, 2, 2)))
        return [verdicts[min(2, self._strikes[update.node])] for update in round.updates]

    def purify(self, round, aggregate):
        lots = round.account.lots([node for node, n in self._strikes.items() if n > 1])
        if not any(lot.kept for lot in lots):
            return Repair(aggregate, model=ModelStatus.NONE_FOUND)
        removed = [Removed(0, torch.ones(1, 2, 2), lambda images: images)]
        weights = round.account.retract(aggregate, lots)
        return Repair(weights, {"retracted": len(lots)}, removed, ModelStatus.BACKDOOR_REMOVED)


ATTACKED = Sites(lambda node, number, weights: weights + PUSH * (node == 3), equal=True)
HONEST = Sites(equal=True)


def sepal(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def status(folder):
    result = sepal("status", folder, "--json")
    facts = json.loads(result.output)
    return result.exit_code, facts, {site["node"]: site for site in facts["sites"]}


def events(folder, kind):
    return [event for _, event in AuditFolder(folder).events() if event["event"] == kind]


def serve(api, folder, sites, rounds, defense=Strikes, **options):
    """One life of a server, which carries on from the folder's model. Returns the last model."""
    inner = api("FedAvg")()
    with closing(wrapped(inner, defense(), folder=folder, names=NAMES, **options)) as strategy:
        start = (strategy.latest_weights or {"w": START})["w"]
        inner.initial_parameters = ndarrays_to_parameters([start.numpy()])  # for the older API
        return sites.run(strategy, rounds, start)


class InOrder(Sites):
    """The older API's replies come from threads, in any order, which would change the rounding."""

    def run(self, strategy, rounds=4, start=START):
        if fit := getattr(strategy, "aggregate_fit", None):
            vars(strategy)["aggregate_fit"] = lambda number, results, failures: fit(
                number, sorted(results, key=lambda pair: pair[0].cid), failures
            )
        return super().run(strategy, rounds, start)


class Strict(Strikes, BoundedDefense):
    pass


@pytest.mark.parametrize("name", EVERY)
def test_watching_gives_the_very_model_of_the_unwrapped_strategy(name):
    def play(strategy):
        random.seed(0)
        return InOrder(lambda node, _, weights: weights + 9 * PUSH * (node == 3)).run(strategy, 3)

    watching = wrapped(
        EVERY[name](), Defense() if "Side" in name or "DP" in name else Strict(), mode="watch"
    )
    watching.ban(5)
    assert play(watching).equal(play(EVERY[name]()))


@APIS
def test_watching_leaves_the_sampling_alone_and_reports_nothing_as_removed(api, tmp_path):
    def play(wrap):
        asked, options = [], {"fraction_train" if api is new else "fraction_fit": 0.5}
        random.seed(1)
        sites = InOrder(lambda n, number, w: asked.append((number, n)) or w + PUSH * (n == 3))
        return sites.run(wrap(api("FedAvg", **options)()), 8).tolist(), sorted(asked)

    assert play(lambda s: wrapped(s, Strikes(), mode="watch", folder=tmp_path)) == play(lambda s: s)
    rows = events(tmp_path, "round")
    assert not any(
        row["repaired"] or row["removed"] or "retracted" in row["repair"] for row in rows
    )
    assert [alert["message"] for alert in events(tmp_path, "alert")] == [
        "node 3 is suspected: pushed",
        "node 3 would be excluded: pushed again",
        "the global model has a backdoor",
    ]


def test_watching_leaves_even_the_dtypes_of_batchnorm_as_flower_makes_them():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    replies = {node: content(nudged(model), 10 * node) for node in (1, 2, 3)}
    options = {"model": model, "input_shape": (1, 2, 2), "defense": BoundedDefense()}
    results = []
    for strategy in (new("FedAvg")(), Defended(new("FedAvg")(), mode="watch", **options)):
        first = play_round(strategy, model.state_dict(), replies)
        results.append(dict(play_round(strategy, first, replies, 2)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@APIS
def test_watching_drops_a_malformed_reply(api):
    strategy = wrapped(api("FedAvg")(), mode="watch")
    assert Sites(spoiling(2)).run(strategy, 1).isfinite().all()
    assert strategy.record.metrics()["sepal-rejected"] == 1


def mean_change(nodes, of, number):
    return sum(change(node, number) for node in nodes) / of


@APIS
def test_watch_enforce_pardon_and_ban_across_restarts(api, tmp_path, caplog):
    alerts, others = [], [1, 2, 4, 5, 6, 7]

    def life(sites, rounds, **options):
        alerts.clear()
        model = serve(api, tmp_path, sites, rounds, on_alert=alerts.append, **options)
        return model, [(alert.kind, alert.name) for alert in alerts]

    watched, heard = life(ATTACKED, 2, mode="watch")
    assert heard == [("suspected", "clinic"), ("excluded", "clinic"), ("backdoor found", None)]
    code, facts, sites = status(tmp_path)
    assert (code, facts["mode"], sites[3]["enforced"]) == (3, "watch", False)

    model, heard = life(HONEST, 1)  # the conviction is remembered, and the watched updates go
    own = (change(3, 1) + change(3, 2) + 2 * PUSH) / 7
    assert same(model, watched - own + mean_change(others, 6, 1), 1e-3)
    assert heard == [("excluded", "clinic"), ("backdoor removed", None)]
    code, facts, sites = status(tmp_path)
    assert (code, facts["round"], sites[3]["standing"]) == (4, 3, "excluded")

    assert sepal("pardon", tmp_path, "clinic").exit_code == 0
    pardoned, heard = life(HONEST, 1)
    assert same(pardoned, model + own + mean_change(range(1, 8), 7, 1), 1e-3)
    assert heard == [("cleared", "clinic")]
    assert status(tmp_path)[0] == 0

    assert sepal("ban", tmp_path, 3).exit_code == 0
    assert "banned (not yet in force)" in sepal("status", tmp_path).output
    banned, heard = life(HONEST, 1)
    assert same(banned, pardoned - own - change(3, 1) / 7 + mean_change(others, 6, 1), 1e-3)
    assert heard == [("excluded", "clinic")]
    assert life(HONEST, 1)[1] == []
    code, facts, sites = status(tmp_path)
    assert (code, sites[3]["latest"], sites[3]["enforced"]) == (0, "banned", True)
    assert [row["round"] for row in events(tmp_path, "round")] == [1, 2, 3, 4, 5, 6]
    warnings = [
        each.message
        for each in caplog.records
        if each.name == "flwr" and "Sepal" in each.message and each.levelname == "WARNING"
    ]
    assert len(warnings) == len(events(tmp_path, "alert")) == 7
    assert "Sepal, round 1: clinic (node 3) is suspected: pushed" in warnings


@pytest.mark.parametrize("name", ["FedAvg", "older FedAvg", "FedAvgM", "older FedAvgM"])
def test_a_ban_retracts_under_any_defense_and_a_pardon_gives_back(name):
    def play(orders, sent):
        asked, strategy = set(), wrapped(EVERY[name](), names=NAMES)

        def send(node, number, weights):
            asked.add((node, number))
            if node == 1 and number in orders:
                getattr(strategy, orders[number])("clinic")
            return sent(node, number, weights)

        return Sites(send).run(strategy, 9), asked

    def pushing(node, number, weights):
        return weights + PUSH * (node == 3 and number < 7)

    banned, asked = play({7: "ban"}, pushing)
    assert same(banned, play({7: "ban"}, lambda node, number, weights: weights)[0], 2e-3)
    assert [number for node, number in sorted(asked) if node == 3] == [1, 2, 3, 4, 5, 6, 7]
    unpushed = Sites(
        lambda node, number, w: (
            w * torch.nan if (node, number) in ((3, 7), (3, 8)) else pushing(node, number, w)
        )
    )
    assert same(
        play({7: "ban", 8: "pardon"}, pushing)[0], unpushed.run(wrapped(EVERY[name]()), 9), 2e-3
    )


@APIS
def test_a_banned_node_takes_no_place_in_a_sample(api):
    strategy = wrapped(api("FedAvg", **{"fraction_train" if api is new else "fraction_fit": 0.6})())
    for node in (1, 2, 3):
        strategy.ban(node)
    HONEST.run(strategy, 3)
    for row in strategy.guard.journal.rows:
        assert [verdict["node"] for verdict in row["verdicts"]] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    "name", ["Bulyan", "older Bulyan", "ServerSideFixed", "older ServerSideFixed"]
)
def test_a_ban_costs_no_strategy_its_quorum(name):
    (strategy := wrapped(EVERY[name]())).ban(3)
    assert same(
        HONEST.run(strategy, 2), Sites(spoiling(3), equal=True).run(wrapped(EVERY[name]()), 2)
    )
    assert strategy.record.aggregated


def test_a_ban_retracts_in_a_round_that_aggregates_nothing():
    strategy = wrapped(OPTIMIZERS["FedAvgM without momentum"]())
    model = HONEST.run(strategy, 1)
    strategy.ban(3)
    after = Sites(spoiling(*range(8))).run(strategy, 1, model)
    assert same(after, model - 1.5 * change(3, 1) / 7, 1e-3)


@APIS
def test_stalled_training_is_an_alert_and_a_failing_callback_ends_nothing(api, tmp_path, caplog):
    serve(api, tmp_path, Sites(spoiling(*range(8))), 4, on_alert=lambda alert: 1 / 0)
    (alert,) = events(tmp_path, "alert")
    assert (alert["kind"], alert["round"]) == ("stalled", 3)
    assert "every update was rejected" in alert["message"]
    assert "on_alert failed: ZeroDivisionError" in caplog.text
    assert status(tmp_path)[0] == 4
    serve(api, tmp_path, HONEST, 1)
    assert status(tmp_path)[0] == 0


def test_idle_nodes_stall_a_watched_run_too():
    alerts = []
    strategy = wrapped(EVERY["FedAvg"](), BoundedDefense(), mode="watch", on_alert=alerts.append)
    Sites(lambda *_: START).run(strategy, 3)
    assert [alert.kind for alert in alerts] == ["stalled"]


def test_a_crash_at_any_write_loses_at_most_one_round(tmp_path):
    serve(new, tmp_path, ATTACKED, 2)
    log = tmp_path / "audit.jsonl"
    whole = log.read_bytes()
    log.write_bytes(whole + b'{"format-version":1,"event":"rou')
    (tmp_path / "checkpoint/state.json.partial").write_text("{")
    sepal("ban", tmp_path, "St. Mary's <b>")
    serve(new, tmp_path, HONEST, 1)
    assert log.read_bytes().startswith(whole)
    sites = status(tmp_path)[2]
    assert (sites[3]["latest"], sites[4]["latest"]) == ("excluded", "banned")


@pytest.mark.parametrize(("name", "defense"), [("FedProx", Defense), ("FedAvgM", Strikes)])
def test_a_round_writes_less_than_its_replies(name, defense, tmp_path):
    size, draw = 20_000, torch.Generator().manual_seed(0)
    strategy = Defended(
        EVERY[name](), model=Vector(size), input_shape=(1, 2, 2), defense=defense(), folder=tmp_path
    )
    strategy.guard.books.budget = (2 << 30) * size // 11_689_512  # as for ResNet-18
    model, stored = {"w": torch.ones(size)}, set()
    for number in range(1, 13):
        sent = model["w"] + 0.01 * torch.randn(20, size, generator=draw)
        model = play_round(
            strategy, model, {n: content({"w": w}) for n, w in enumerate(sent)}, number
        )
        files = set(tmp_path.glob("checkpoint/*"))
        written = files - stored | {tmp_path / "checkpoint/state.json"}
        assert sent.nbytes / 2 < sum(file.stat().st_size for file in written) < sent.nbytes
        stored = files


def test_a_full_disk_does_not_end_training(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("flwr_sepal.store.checkpoint.write_whole", full)
    assert not serve(new, tmp_path, HONEST, 2).equal(START)
    assert caplog.text.count("falling behind") == 2


def test_secrets_are_private_and_stay_out_of_the_log(tmp_path):
    serve(new, tmp_path, ATTACKED, 2, secret="sesame")
    private = [tmp_path / "checkpoint", *tmp_path.glob("checkpoint/*")]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private)
    assert "sesame" not in (tmp_path / "audit.jsonl").read_text()
    (picture,) = tmp_path.glob("triggers/*.png")
    assert picture.name in (tmp_path / "audit.jsonl").read_text()
    assert wrapped(EVERY["FedAvg"](), folder=tmp_path).guard.secret == "sesame"


def test_another_defense_keeps_the_bans(tmp_path, caplog):
    serve(new, tmp_path, ATTACKED, 2)
    sepal("ban", tmp_path, 5)
    serve(new, tmp_path, ATTACKED, 1)
    serve(new, tmp_path, HONEST, 1, BoundedDefense)
    assert "starts without what Strikes knew" in caplog.text
    assert status(tmp_path)[2][5]["latest"] == "banned"


@APIS
def test_a_folder_in_use_or_of_something_else_is_refused(api, tmp_path):
    serve(api, tmp_path, HONEST, 1)
    with pytest.raises(SetupError, match="another model"):
        Defended(
            api("FedAvg")(),
            model=Vector(3),
            input_shape=(1, 2, 2),
            defense=Defense(),
            folder=tmp_path,
        )
    first = wrapped(api("FedAvg")(), folder=tmp_path)
    with pytest.raises(SetupError, match="another process"):
        wrapped(api("FedAvg")(), folder=tmp_path)
    del first
    wrapped(api("FedAvg")(), folder=tmp_path)
    (tmp_path / "mine/checkpoint").mkdir(parents=True)
    with pytest.raises(SetupError, match="holds checkpoint but no audit"):
        wrapped(api("FedAvg")(), folder=tmp_path / "mine")


def test_a_second_start_takes_up_what_happened_in_between(tmp_path):
    HONEST.run(first := wrapped(EVERY["FedAvg"](), Strikes(), folder=tmp_path), 1)
    HONEST.run(first, 1, serve(new, tmp_path, ATTACKED, 2))
    assert (first.record.number, list(first.record.rejected)) == (4, [3])


@APIS
def test_wrong_arguments_are_named(api):
    with pytest.raises(TypeError, match=r"^Defended\(\) got .* 'fodler'; did you mean 'folder'"):
        wrapped(api("FedAvg")(), fodler="x")
    with pytest.raises(SetupError, match=r"(?s)'watch'\?.*on_alert.*no node id.*two nodes"):
        wrapped(api("FedAvg")(), mode="Watch", on_alert="mail", names={"a": 1, 2: "b", 3: "b"})
    with pytest.raises(SetupError, match="did you mean 'clinic'"):
        wrapped(api("FedAvg")(), names=NAMES).ban("Clinic")


def test_a_defense_that_changes_what_nodes_train_on_cannot_watch():
    defense = SuDA(surrogate_size=80, source="noise")
    with pytest.raises(SetupError, match="cannot only watch"):
        Defended(
            EVERY["FedAvg"](),
            model=cnn((1, 14, 14), 4),
            input_shape=(1, 14, 14),
            defense=defense,
            mode="watch",
        )


def test_the_example_in_the_docs(tmp_path):
    (code,) = blocks("docs/operating.md", "python")
    code = code.replace("/srv/sepal", str(tmp_path)).replace("(1, 28, 28)", "(1, 2, 2)")
    names = {"Defended": partial(Defended, defense=Strikes()), "FedAvg": new("FedAvg")}
    for _ in range(2):
        exec(code, names | {"ArrayRecord": ArrayRecord, "model": Vector(SIZE), "grid": HONEST})
    assert status(tmp_path)[1]["round"] == 6


def test_the_commands_name_a_wrong_folder_or_site(tmp_path):
    with pytest.raises(SetupError, match=r"holds no audit\.jsonl"):
        sepal("status", tmp_path)
    serve(new, tmp_path, HONEST, 1)
    with pytest.raises(SetupError, match="no site has the name or id '33'"):
        sepal("ban", tmp_path, 33)
    assert not events(tmp_path, "ban")
