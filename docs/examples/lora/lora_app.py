"""Fine-tune a pretrained vision transformer by LoRA. Nodes exchange the adapters and the head."""

from importlib.resources import files

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from flwr_sepal import Defended

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

server = ServerApp()
client = ClientApp()


def make_model(context: Context) -> nn.Module:
    name = str(context.run_config["backbone"])
    backbone = AutoModelForImageClassification.from_pretrained(name, num_labels=10)
    lora = LoraConfig(r=4, target_modules="all-linear", modules_to_save=["classifier"])
    return get_peft_model(backbone, lora)


def received(message: Message, context: Context) -> nn.Module:
    model = make_model(context)
    set_peft_model_state_dict(model, message.content.array_records["arrays"].to_torch_state_dict())
    return model


def site_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    """Return this node's images, resized and normalized, and their labels."""
    run, node = context.run_config, context.node_config
    rows = slice(int(node["partition-id"]), None, int(node["num-partitions"]))
    with np.load(str(run["data"] or files("flwr_sepal.data") / "fashion-mnist-sample.npz")) as file:
        pixels, labels = (
            torch.tensor(file[f"{kind}_{split}"][rows][: int(run["examples"])]) for kind in "xy"
        )
    pixels = pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2) / 255
    pixels = nn.functional.interpolate(pixels, int(run["side"]), mode="bilinear")
    mean, std = torch.tensor([MEAN, STD]).view(2, 3, 1, 1)
    return (pixels - mean) / std, labels.flatten().long()


@client.train()
def train(message: Message, context: Context) -> Message:
    model, (images, labels) = received(message, context).train(), site_data(context, "train")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for batch in torch.randperm(len(labels)).split(16):
        optimizer.zero_grad()
        model(images[batch], labels=labels[batch]).loss.backward()
        optimizer.step()
    adapters = ArrayRecord(get_peft_model_state_dict(model))
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": adapters, "metrics": metrics}), reply_to=message)


@client.evaluate()
@torch.no_grad()
def evaluate(message: Message, context: Context) -> Message:
    model, (images, labels) = received(message, context).eval(), site_data(context, "test")
    right = model(images).logits.argmax(1) == labels
    metrics = MetricRecord({"num-examples": len(right), "accuracy": right.float().mean().item()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    model, side = make_model(context), int(context.run_config["side"])
    strategy = Defended(FedAvg(), model=model, input_shape=(3, side, side), mean=MEAN, std=STD)
    adapters = ArrayRecord(get_peft_model_state_dict(model))
    strategy.start(grid, adapters, int(context.run_config["rounds"]))
