"""Hugging Face's models and PEFT's adapters through `Defended`, from tiny random configs."""

import logging
import re
import runpy
import tomllib

import pytest
import torch
from helpers import QUICK, ROOT
from test_exchange import APIS, assert_mean, moved, play

from flwr_sepal import FLSAD, Defense
from flwr_sepal.flower.local import run_locally
from flwr_sepal.nn.engine import Engine

pytestmark = pytest.mark.slow

SHAPE = (3, 28, 28)
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}


def with_lora(dtype=torch.float32):
    from peft import LoraConfig, get_peft_model  # slow to import, so not while collecting
    from transformers import Dinov2Config, Dinov2ForImageClassification

    backbone = Dinov2ForImageClassification(Dinov2Config(num_labels=3, **TINY)).to(dtype)
    lora = LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"])
    return get_peft_model(backbone, lora).eval()


def adapters(model):
    from peft import get_peft_model_state_dict

    return {key: value.float().clone() for key, value in get_peft_model_state_dict(model).items()}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_server_computes_what_a_node_does_with_the_same_adapters(api, dtype):
    from peft import set_peft_model_state_dict

    origin = adapters(model := with_lora(dtype))
    replies, options = [moved(origin, 0.3)] * 2, {"input_shape": SHAPE, "defense": Defense()}
    result, strategy = play(api, origin, replies, model=model, **options)
    assert_mean(result, replies)
    guard, images = strategy.guard, torch.rand(4, *SHAPE)
    assert len(guard.bench.parameter_keys) == len(origin)
    searched = Engine(guard.bench.classifier).model(guard.books.model)
    set_peft_model_state_dict(model.float(), result)
    torch.testing.assert_close(searched(images), model(images).logits)


def test_a_repair_changes_the_adapters():
    origin, clean = adapters(model := with_lora()), (torch.rand(12, *SHAPE), torch.arange(12) % 3)
    options = {"defense": FLSAD(attention_weight=0, **QUICK["flsad"]), "clean_data": clean}
    result, _ = play("messages", origin, [origin] * 2, model=model, input_shape=SHAPE, **options)
    assert list(result) == list(origin)
    assert not any(result[name].equal(origin[name]) for name in origin if "lora_B" in name)


def test_the_lora_example_runs_under_the_default_defense(tmp_path, caplog):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(**TINY)).save_pretrained(tmp_path)
    folder = ROOT / "docs" / "examples" / "lora"
    app = runpy.run_path(str(folder / "lora_app.py"))
    config = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"]
    small = {"backbone": str(tmp_path), "side": 28, "examples": 32, "rounds": 1}
    with caplog.at_level(logging.INFO, "flwr"):
        run_locally(app["server"], app["client"], 2, config["config"] | small)
    assert re.search("'sepal-accepted': 2.*'accuracy'", caplog.text, re.DOTALL)
    assert "no trigger search" not in caplog.text
