import pytest
import torch
from helpers import run

from attacks import ATTACKS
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
