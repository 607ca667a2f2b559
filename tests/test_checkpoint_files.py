"""The weights that `sepal scan` reads, as trainers and wrappers save them."""

import argparse
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from odd_models import SHAPE, Net, lived_in
from safetensors.torch import save_model
from torch import nn

from flwr_sepal.errors import SetupError
from flwr_sepal.lab.scan_weights import load_weights
from flwr_sepal.nn.weights import snapshot


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def other():
    return snapshot(Net())


def looped(weights):
    stored = {"weights": weights}
    stored["itself"] = stored
    return stored


SAVED = {
    "plain": lambda w: w,
    "nested": lambda w: {"net": w, "epoch": 3},
    "any name": lambda w: {"run": {"best": w, "loss": torch.ones(3)}},
    "opacus": lambda w: under("_module.", w),
    "lightning": lambda w: {
        "state_dict": under("model.module.", w) | {"loss.weight": torch.ones(5)}
    },
    "averaged": lambda w: {"n_averaged": torch.tensor(3)} | under("module.", w),
    "compiled part": lambda w: {k.replace("deep.", "deep._orig_mod."): v for k, v in w.items()},
    "with a moving average": lambda w: {"state_dict_ema": other(), "state_dict": w},
    "with a teacher": lambda w: {"state_dict": under("teacher.", other()) | under("model.", w)},
    "with settings": lambda w: {
        "model": w,
        "args": argparse.Namespace(out=Path("a")),
        "best": np.float64(0.9),
        "optimizer": {"state": {0: {"exp_avg": w["head.bias"]}}},
    },
    "in doubles": lambda w: {k: v.double() if v.ndim else v for k, v in w.items()},
    "without counters": lambda w: {k: v for k, v in w.items() if v.ndim},
    "looped": looped,
}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_checkpoints_as_trainers_save_them(tmp_path, name, wrapped):
    source, model = lived_in(Net(), SHAPE), Net()
    source.norm.num_batches_tracked.zero_()
    torch.save(SAVED[name](snapshot(source)), tmp_path / "w.PTH")
    load_weights(nn.Sequential(model, nn.Softmax(1)) if wrapped else model, tmp_path / "w.PTH")
    torch.testing.assert_close(snapshot(model), snapshot(source))


def test_a_file_may_leave_out_only_what_the_model_does_not_train(tmp_path):
    source, model = Net(), Net()
    torch.save(source.head.state_dict(prefix="head."), tmp_path / "w.pt")
    for trained in (True, False):
        with pytest.raises(SetupError, match=r"it lacks \['conv.weight'"):
            load_weights(model.requires_grad_(trained), tmp_path / "w.pt")
    model.head.requires_grad_()
    assert "2 of the model's 13 tensors" in load_weights(model, tmp_path / "w.pt")
    assert model.head.weight.equal(source.head.weight)


def test_tied_weights_are_stored_once(tmp_path):
    source, model = Net(), Net()
    source.side.weight, model.side.weight = source.head.weight, model.head.weight
    save_model(source, tmp_path / "w.safetensors")
    load_weights(model, tmp_path / "w.safetensors")
    torch.testing.assert_close(snapshot(model), snapshot(source))


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_what_a_checkpoint_would_call_is_skipped(tmp_path):
    torch.save(
        {"model": other(), "hook": Call(open, str(tmp_path / "ran"), "w")}, tmp_path / "w.pt"
    )
    load_weights(Net(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()
    assert not [each for each in torch.serialization.get_safe_globals() if "_Skipped" in str(each)]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(pickle.dumps(Call(sys.exit), 2)), "could run its code"),
        (lambda path: torch.save(Call(sys.exit), path), "could run its code"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "could run its code"),
        (lambda path: torch.save([1], path), "holds no state dict"),
        (
            lambda path: torch.save(snapshot(Net(classes=3)), path),
            r"shape \[3, 32\], and \[5, 32\]",
        ),
        (lambda path: torch.save(other() | {"more.bias": torch.ones(5)}, path), "no 'more.bias'"),
        (lambda path: torch.save({"a": {"b": torch.ones(7)}}, path), "has no 'a.b'"),
        (lambda path: torch.save({"best": other(), "last": other()}, path), "'best.' and 'last.'"),
        (lambda path: path.touch(), "damaged"),
        (lambda path: None, "no file"),
    ],
)
def test_an_unusable_checkpoint_is_refused(tmp_path, write, cause):
    write(tmp_path / "w.pt")
    with pytest.raises(SetupError, match=cause):
        load_weights(Net(), tmp_path / "w.pt")
