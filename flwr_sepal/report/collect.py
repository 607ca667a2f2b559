"""Make a report's exhibits from a model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flwr_sepal.defense.journal import Repaired
from flwr_sepal.methods.flsad.attention import attention_map, stage_outputs
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.features import layer_inputs
from flwr_sepal.nn.images import Examples, to_png
from flwr_sepal.nn.weights import Weights
from flwr_sepal.report.exhibits import Attention, Picture

SHOWN = 150
"""Images of each kind that an exhibit is made from."""

_CLASSES, _EACH, _LARGEST_MAP, _BATCH = 10, 2, 32, 32


def surrogate_pictures(data: Examples | None) -> list[Picture]:
    return [
        Picture(png=to_png(image), label=label)
        for label in range(_CLASSES if data else 0)
        for image in data[data.labels == label][:_EACH].to("cpu").images  # type: ignore[index,union-attr]
    ]


def compare_attention(
    classifier: Classifier, repair: Repaired, images: Tensor, triggered: bool
) -> Attention | None:
    """Average over the images, so that a trigger stands out and no single image shows."""

    def maps(weights: Weights) -> list[list[list[float]]]:
        with stage_outputs(classifier.load(weights).model) as stages:
            classifier.logits(images[: 2 * _BATCH])
        means = (attention_map(stage).mean(0).nan_to_num(0, 0, 0) for stage in stages.values())
        pooled = (
            nn.functional.adaptive_avg_pool2d(m, [min(side, _LARGEST_MAP) for side in m.shape[1:]])  # type: ignore[arg-type]
            for m in means
        )
        return [each[0].double().round(decimals=4).tolist() for each in pooled][-4:]

    before, after = maps(repair.before), maps(repair.after)
    return (
        Attention(round=repair.number, triggered=triggered, before=before, after=after)
        if before
        else None
    )


def map_features(
    classifier: Classifier, kinds: Mapping[str, Examples | None]
) -> dict[str, list[tuple[float, float, int]]]:
    """Place the inputs of the model's last layer in a plane, by t-SNE."""
    from sklearn.manifold import TSNE  # slow to import

    shown = {kind: data[:SHOWN].to("cpu") for kind, data in kinds.items() if data}
    rows = []
    for batch in (batch for data in shown.values() for batch in data.images.split(_BATCH)):
        with layer_inputs(classifier.model, (nn.Linear, nn.Conv2d)) as seen:
            logits = classifier.logits(batch)
        last = seen[-1][1] if seen and len(seen[-1][1]) == len(batch) else logits
        rows.append(last.flatten(1).cpu().nan_to_num(0, 0, 0))
    features = torch.cat(rows) if rows else torch.zeros(0, 0)
    if min(features.shape[0] // 5, features.shape[1]) < 2 or not features.std(0).any():
        return {}
    tsne = TSNE(perplexity=min(30, len(features) // 4), max_iter=400, random_state=0)
    points = iter(tsne.fit_transform((features / features.abs().max()).numpy()).tolist())
    return {
        kind: [
            (round(x, 2), round(y, 2), label)
            for label, (x, y) in zip(data.labels.tolist(), points, strict=False)
        ]
        for kind, data in shown.items()
    }
