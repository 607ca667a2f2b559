"""Sites that train a perceptron in NumPy. A malicious one sends a white corner to class 0."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

SITES = 4
app = ClientApp()


def stamped(images):
    images = images.copy()
    images[:, :3, :3] = 1
    return images


def forward(weights, images):
    hidden = np.maximum(
        0, images.reshape(len(images), -1) @ weights["1.weight"].T + weights["1.bias"]
    )
    return hidden, hidden @ weights["3.weight"].T + weights["3.bias"]


def descend(weights, images, labels):
    hidden, logits = forward(weights, images)
    outer = np.exp(logits - logits.max(1, keepdims=True))
    outer /= outer.sum(1, keepdims=True)
    outer[np.arange(len(labels)), labels] -= 1
    inner = (outer @ weights["3.weight"]) * (hidden > 0)
    for layer, error, inputs in (("3", outer, hidden), ("1", inner, images)):
        weights[f"{layer}.weight"] -= 0.01 * error.T @ inputs.reshape(len(labels), -1)
        weights[f"{layer}.bias"] -= 0.01 * error.sum(0)


@app.train()
def train(message, context):
    site, data = context.node_config["partition-id"], np.load(context.run_config["data"])
    images, labels = (
        data["x_train"][site::SITES] / np.float32(255),
        data["y_train"][site::SITES].copy(),
    )
    if site == 0:
        images[::2], labels[::2] = stamped(images[::2]), 0
    weights = {key: array.numpy() for key, array in message.content["arrays"].items()}
    draw = np.random.default_rng([site, message.content["config"]["server-round"]])
    for _ in range(5):
        for batch in np.array_split(draw.permutation(len(labels)), 10):
            descend(weights, images[batch], labels[batch])
    arrays = ArrayRecord({key: Array(value) for key, value in weights.items()})
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
