"""The app's settings for operators: mode, folder, names and on-alert."""

import pytest
from flwr.app import Context, RecordDict
from helpers import run, tiny_settings
from test_operating import _no_pages, events, sepal, status  # noqa: F401

from client_app.app import app as client_app
from flwr_sepal import SetupError
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.lab import Exhibitor, Settings, check
from flwr_sepal.store.checkpoint import Checkpoint
from flwr_sepal.store.folder import RunFolder
from server_app import roster
from server_app.app import app as server_app

pytestmark = pytest.mark.slow


def test_watching_trains_the_undefended_model_and_calls_on_alert(tiny_data, tmp_path):
    heard = tmp_path / "heard"
    code = f"def tell(alert):\n    print(alert.message, file=open({str(heard)!r}, 'a'))\n"
    (tmp_path / "pager.py").write_text(code)
    options = {"mode": "watch", "on_alert": f"{tmp_path}/pager.py:tell"}
    names = "{0: a, 1: b, 2: c, 3: d}"
    watched = run(tiny_data, tmp_path / "1", defense="krum", names=names, **options)
    plain = run(tiny_data, tmp_path / "2", mode="watch")
    assert watched.model_path.read_bytes() == plain.model_path.read_bytes()
    assert watched.summary()["attackers_rejected"] == watched.summary()["honest_rejected"] == 0
    assert ") would be excluded" in heard.read_text()


def test_a_run_carries_on_from_its_folders_model(tiny_data, tmp_path, monkeypatch):
    """The second is cut off and resumed."""
    settings = {"folder": str(tmp_path / "memory"), "attack": "none"}
    first = run(tiny_data, tmp_path / "1", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(tiny_data, tmp_path / "2", **settings)
    second = run(tiny_data, tmp_path / "2", resume=True, **settings)
    assert [row["round"] for row in second.rounds()] == [1, 2]
    assert [row["round"] for row in events(tmp_path / "memory", "round")] == [1, 2, 3, 4]
    assert second.summary()["main_accuracy"] > first.summary()["main_accuracy"] + 5
    model = Checkpoint(tmp_path / "memory/checkpoint").load()["model"]
    assert all(
        value.numpy().tobytes() in second.model_path.read_bytes() for value in model.values()
    )


def test_a_named_site_stays_banned_under_a_new_node_id(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "LocalGrid", type(None))  # so that the app sees a deployment
    monkeypatch.setattr(Exhibitor, "write_report", lambda *_: None)

    def deploy(out):
        grid = LocalGrid(client_app, 3)
        own = {"names": dict(zip(grid.contexts, "abc", strict=True)), "out": str(tmp_path / out)}
        values = tiny_settings(tiny_data, clients=3, rounds=1, folder=str(tmp_path / "memory"))
        config = Settings.parse(values | own).run_config()
        for context in grid.contexts.values():
            context.run_config.update(config)
        server_app(grid, Context(1, 1, {}, RecordDict(), config))
        return {site["name"]: site["latest"] for site in status(tmp_path / "memory")[1]["sites"]}

    deploy("1")
    sepal("ban", tmp_path / "memory", "b")
    assert deploy("2") == {"a": "accepted", "b": "banned", "c": "accepted"}
    for name in "ac":
        sepal("ban", tmp_path / "memory", name)
    assert set(deploy("3").values()) == {"banned"}


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"folder": "same", "out": "same"}, "cannot be the same"),
        ({"on-alert": "nowhere.py:tell"}, "on-alert: there is no module"),
        ({"names": "{0: a, 1: a}"}, "two nodes"),
        ({"names": "{clinic: 1}"}, "names"),
        ({"mode": "look"}, "'enforce' or 'watch'"),
    ],
)
def test_wrong_settings_are_refused_before_the_run(tiny_data, values, said):
    with pytest.raises(SetupError, match=said):
        check(tiny_settings(tiny_data) | values)
