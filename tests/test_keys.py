"""Names are matched against the model's, whatever wrapped either side."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from odd_models import WEIGHT_NORMS, weight_normed
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.keys import match_keys

with torch.device("meta"):
    RESNET = ResNet(BasicBlock, [2, 1, 1, 1], num_classes=7)
STATE = RESNET.state_dict()
WRAPPERS = st.lists(
    st.sampled_from(["module", "_module", "_orig_mod", "model", "0", "fc"]), max_size=3
)


def nested(layers):
    """Make a model from dotted names and their layers."""
    root = nn.Module()
    for name, layer in layers.items():
        *path, last = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, layer)
    return root


@given(WRAPPERS, WRAPPERS, st.sets(st.sampled_from(list(STATE)), min_size=1))
def test_any_part_of_a_state_is_matched_through_any_wrappers(saved, built, keys):
    model = nested({".".join(built): RESNET}) if built else RESNET
    for part in (sorted(keys), STATE):
        names = {".".join([*saved, key]): ".".join([*built, key]) for key in part}
        assert match_keys(dict(zip(names, map(STATE.get, part), strict=True)), model) == names


def test_a_wrapper_in_the_middle():
    inner = {key: key.replace("layer1.", "layer1._orig_mod.") for key in STATE}
    found = match_keys({inner[key]: value for key, value in STATE.items()}, RESNET)
    assert found == {name: key for key, name in inner.items()}
    model = nested({n.replace("layer1", "layer1._orig_mod"): m for n, m in RESNET.named_children()})
    assert match_keys(STATE, model) == inner


def test_adapters_under_pefts_names():
    layers = {f"{block}.query.base_layer": nn.Linear(4, 4) for block in "01"}
    layers["classifier.original_module"] = nn.Linear(4, 3)
    for layer in layers.values():
        layer.requires_grad_(False)
    for block in "01":
        layers[f"{block}.query.lora_A.default"] = nn.Linear(4, 2, bias=False)
        layers[f"{block}.query.lora_B.default"] = nn.Linear(2, 4, bias=False)
    layers["classifier.modules_to_save.default"] = nn.Linear(4, 3)
    model = nested({f"base_model.model.{name}": layer for name, layer in layers.items()})
    trained = {key: each for key, each in model.named_parameters() if each.requires_grad}
    names = {key.replace(".modules_to_save", "").replace(".default", ""): key for key in trained}
    assert match_keys({name: trained[key] for name, key in names.items()}, model) == names
    with pytest.raises(SetupError, match=r"could be the model's .*modules_to_save"):
        match_keys({name: trained[key] for name, key in names.items()}, model.requires_grad_(False))


def test_the_state_of_a_head_alone():
    assert match_keys(RESNET.fc.state_dict(), RESNET) == {"weight": "fc.weight", "bias": "fc.bias"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_two_kinds_of_weight_norm_match():
    old, new = map(weight_normed, WEIGHT_NORMS.values())
    assert match_keys(old.state_dict(), new)["conv.weight_g"].endswith("weight.original0")
    assert match_keys(new.state_dict(), old)["head.parametrizations.weight.original1"] == (
        "head.weight_v"
    )


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"head.weight": STATE["fc.weight"]}, "the model has no 'head.weight'"),
        ({"layer1.2.conv1.weight": STATE["layer1.0.conv1.weight"], **STATE}, "has no 'layer1.2"),
        ({"layer9.0.conv2.weight": STATE["layer4.0.conv2.weight"]}, "has no 'layer9"),
        ({"fc.weight": torch.zeros(3, 512)}, r"shape \[3, 512\], and \[7, 512\] in the model"),
        ({"conv2.weight": STATE["layer1.0.conv2.weight"]}, "could be"),
        ({"fc.bias": STATE["fc.bias"], "ema.fc.bias": STATE["fc.bias"]}, "are both"),
    ],
)
def test_nothing_is_guessed(tensors, cause):
    with pytest.raises(SetupError, match=cause):
        match_keys(tensors, RESNET)
