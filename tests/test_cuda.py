import pytest
import torch
from helpers import backdoored_cnn, run

from attacks import ATTACKS
from flwr_sepal import purify, scan
from strategies import DEFENSES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    "settings",
    [{"defense": name} for name in DEFENSES]
    + [{"attack": name, "trigger": "lira", "defense": "suda"} for name in ATTACKS],
    ids=str,
)
def test_a_run_uses_the_gpu(tiny_data, tmp_path, settings):
    folder = run(tiny_data, tmp_path, **settings)
    assert folder.summary()["device"] == "cuda"
    assert not [v for row in folder.rounds() for v in row["verdicts"] if "error" in v["reason"]]


def test_scan_purify_and_the_report_use_it_too(fashion, tmp_path):
    clean, model = fashion.train[7000:].to("cpu"), backdoored_cnn(fashion.train[:7000], 9)
    assert scan(model, clean.images, clean.labels).target == 9
    assert not scan(
        purify(model, clean.images, clean.labels), clean.images, clean.labels
    ).backdoored
    assert run("fashion-mnist-sample", tmp_path, report=True, defense="flsad").report_path.exists()
