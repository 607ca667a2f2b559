import tomllib
from importlib.metadata import version

import pytest
from helpers import ROOT

from flwr_sepal import SetupError
from flwr_sepal.lab import check
from flwr_sepal.lab.config_files import read_experiment
from flwr_sepal.lab.launch import federation_config
from flwr_sepal.lab.settings import Settings


def test_pyproject_mirrors_the_schema():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["flwr"]["app"]["config"] == Settings().run_config()
    assert project["tool"]["uv"]["dependency-metadata"][0]["version"] == version("flwr-sepal")


def test_all_problems_come_together_with_their_remedies():
    values = {
        "rouns": 3,
        "alpha": "high",
        "seed": True,
        "clients": 5,
        "per_round": 6,
        "attackers": 9,
        "defense": "normclip",
        "defense-options": {"clip_nrom": 2},
        "attack": "posion",
        "target": 10,
        "trigger-size": 29,
    }
    with pytest.raises(SetupError) as raised:
        check(values)
    assert len(raised.value.problems) == 9
    for expected in [
        "rouns is not a setting; did you mean 'rounds'?",
        "alpha='high' should be a valid number",
        "seed='true' should be a valid integer",
        "defense-options.clip-nrom is not a setting; did you mean 'clip-norm'?",
        "did you mean 'poison'?",
        "per-round=6 exceeds the 5 clients",
        "attackers=9 exceeds the 5 clients",
        "target=10 is no class; choose 0 to 9",
        "does not fit 28x28",
    ]:
        assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"defense": "fltrust", "clean-size": 0}, "FLTrust needs"),
        ({"clients": 9000}, "too few for 9000 clients"),
        ({"participation": "single-shot", "rounds": 6, "per-round": 4}, "more than 6 rounds"),
        ({"participation": "fixed"}, "needs 10 honest clients"),
        ({"attack-start": 11}, "after the last round"),
        ({"attack-start": 5, "attack-end": 4}, "before attack-start"),
        ({"initial-model": "absent.pt"}, "initial-model: there is no file or folder"),
        ({"defense": "suda+flsad", "defense-options": "{suda: {step: 1}}"}, "suda.step is not a"),
        ({"defense-options": "{a: "}, "not valid YAML"),
        ({"learning-rate": ".nan"}, "learning-rate"),
    ],
)
def test_impossible_settings(values, cause):
    with pytest.raises(SetupError, match=cause):
        check({"defense": "fedavg"} | values)


@pytest.mark.parametrize(
    "text",
    [
        b"learning-rate: 0.001\nper-round: 10\n",
        b"\xef\xbb\xbflearning_rate: 1e-3\r\nper_round: 010\r\n",
        "learning-rate: '0.001'\nper-round: 10.0  # ten\n".encode("utf-16"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "e.yaml").write_bytes(text)
    settings = Settings.parse(read_experiment([str(tmp_path / "e.yaml")]))
    assert settings == Settings(learning_rate=0.001, per_round=10)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("per-round: 2\nper_round: 3\n", "line 2: per-round is given twice"),
        ("rounds=3\n", "key: value"),
        ("", "key: value"),
        ("a:\xa01\nb: 2\n", "no-break space"),
        ("a: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("format-version: 2\n", "upgrade Sepal"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "e.yaml").write_text(text, "utf-8")
    with pytest.raises(SetupError, match=cause):
        read_experiment([str(tmp_path / "e.yaml")])


def test_aliases_within_the_limits_work(tmp_path):
    (tmp_path / "e.yaml").write_text("a: &shared {steps: 5}\nb: {<<: *shared, samples: 6}\n")
    assert read_experiment([str(tmp_path / "e.yaml")])["b"] == {"steps": 5, "samples": 6}


def test_pairs_override_the_file_and_paths_start_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    text = "dataset: d.npz\ndefense: suda\ndefense-options: {steps: 5, samples: 6}\n"
    (tmp_path / "sub" / "e.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    values = read_experiment(["sub/e.yaml", "defense_options.steps=7", "data-dir=a #1: b"])
    assert values["dataset"] == str(tmp_path / "sub" / "d.npz")
    assert values["data-dir"] == str(tmp_path / "a #1: b")
    assert values["defense-options"] == {"steps": "7", "samples": 6}
    assert "defense-options" not in read_experiment(["sub/e.yaml", "defense=krum"])


@pytest.mark.parametrize(("nodes", "sampled", "malicious"), [(1, 1, 0), (2, 2, 1), (50, 10, 12)])
def test_auto_follows_the_nodes(nodes, sampled, malicious):
    settings = Settings().on_nodes(nodes)
    assert (settings.per_round, settings.attackers) == (sampled, malicious)


def test_simulated_clients_share_the_gpus():
    assert federation_config(Settings(), cpus=2, gpus=0).endswith("num-gpus=0.0")
    assert federation_config(Settings(), cpus=16, gpus=1).endswith("num-gpus=0.1")
    assert federation_config(Settings(), cpus=6, gpus=2).endswith("num-gpus=0.333")
