"""Learn the distribution of triggers for a label with maximum-entropy generators (FLSAD, 4.2).

The loss follows MESA (Qiao, Yang and Li, 2019), which FLSAD's prose describes. MESA is told the
trigger's size and stamps it anywhere; here each generator also learns where to draw, as a mask.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.methods.flsad.samples import TriggerSamples
from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Examples, Shape, stamp

_NOISE = 16
_WIDTH = 32
_BIAS_RATE, _WEIGHT_RATE = 0.5, 0.005
_BATCH, _SAMPLES = 8, 8


def staircase_loss(confidence: Tensor, thresholds: Tensor) -> Tensor:
    """Return each sub-model's mean shortfall of the target's probability from its threshold."""
    return (thresholds[:, None] - confidence).relu().mean(1)


def mutual_information(joint: Tensor, marginal: Tensor) -> Tensor:
    """Return the Donsker-Varadhan bound from a critic's scores on true and on mismatched pairs."""
    return joint.mean(-1) - (marginal.logsumexp(-1) - math.log(marginal.shape[-1]))


class _Stacked(nn.Module):
    """A separate linear layer for each sub-model, run as one batched product."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, values: Tensor) -> Tensor:
        if 1 in (*values.shape[1:], self.weight.shape[2]):
            # The backward pass would be an outer product. On CUDA torch compiles a kernel for
            # that one, which needs a C compiler.
            return self.bias + (values[..., None] * self.weight[:, None]).sum(2)
        return torch.baddbmm(self.bias, values, self.weight)


class TriggerGenerators(nn.Module):
    """The staircases of some labels: a generator and its critic for each label and threshold.

    Parameters
    ----------
    thresholds : sequence of float
        The probability of the label that each sub-model's triggers must reach.
    grain : int
        Triggers are drawn at this fraction of the resolution, and then enlarged.
    entropy_weight : float
        Alpha, the weight of the mutual information between noise and trigger.
    size_weight : float
        The price of one pixel of mask.
    """

    labels: Tensor
    thresholds: Tensor

    def __init__(
        self,
        labels: Sequence[int],
        shape: Shape,
        thresholds: Sequence[float],
        grain: int,
        entropy_weight: float,
        size_weight: float,
    ) -> None:
        super().__init__()
        self.sides, self.stairs = shape[1:], len(thresholds)
        self.drawn = (shape[0], *(math.ceil(side / grain) for side in self.sides))
        self.entropy_weight, self.size_weight = entropy_weight, size_weight
        count, pixels = len(labels) * self.stairs, math.prod(self.drawn)
        self.register_buffer("labels", torch.tensor(labels).repeat_interleave(self.stairs))
        self.register_buffer("thresholds", torch.tensor(thresholds).repeat(len(labels)))
        self.mask_logits = nn.Parameter(torch.full((count, 1, 1, *self.drawn[1:]), -2.0))
        self.pattern_logits = nn.Parameter(torch.zeros(count, 1, *self.drawn))
        self.generator = nn.Sequential(
            _Stacked(count, _NOISE, _WIDTH), nn.LeakyReLU(0.2), _Stacked(count, _WIDTH, pixels)
        )
        self.critic = nn.Sequential(
            _Stacked(count, _NOISE + pixels, _WIDTH), nn.LeakyReLU(0.2), _Stacked(count, _WIDTH, 1)
        )

    def _enlarged(self, logits: Tensor) -> Tensor:
        if logits.shape[3:] != self.sides:
            flat = functional.interpolate(logits.flatten(0, 1), self.sides, mode="bilinear")
            logits = flat.unflatten(0, logits.shape[:2])
        return logits.sigmoid()

    def _noise(self, count: int) -> Tensor:
        return torch.rand(len(self.labels), count, _NOISE, device=self.labels.device)

    def _draw(self, noise: Tensor) -> Tensor:
        variation: Tensor = self.generator(2 * noise - 1).unflatten(2, self.drawn)
        return self.pattern_logits + variation

    def _information(self, noise: Tensor, drawn: Tensor) -> Tensor:
        triggers = self.mask_logits.detach().sigmoid() * drawn.sigmoid()
        joint, marginal = (
            self.critic(torch.cat([2 * z - 1, triggers.flatten(2)], 2)).squeeze(2)
            for z in (noise, self._noise(noise.shape[1]))
        )
        # On a batch of n, an estimate above log n is only noise.
        return mutual_information(joint, marginal).clamp_max(math.log(noise.shape[1]))

    def fit(self, model: Model, clean: Examples, steps: int) -> Tensor:
        """Train against a frozen model, on each label's batches of the other labels' images.

        Returns what each label costs to force: the staircase loss plus the masks' price, over the
        last third of the steps. A backdoor's label is cheap.
        """
        networks = [*self.generator.parameters(), *self.critic.parameters()]
        optimizer = torch.optim.Adam(networks, _WEIGHT_RATE, betas=(0.5, 0.9), fused=True)
        biases = [self.mask_logits, self.pattern_logits]
        optimizer.add_param_group({"params": biases, "lr": _BIAS_RATE})
        costs = []
        for _ in range(steps):
            images = clean.images[_others(clean.labels, self.labels)]
            noise = self._noise(_BATCH)
            drawn = self._draw(noise)
            masks, patterns = self._enlarged(self.mask_logits), self._enlarged(drawn)
            logits = model(stamp(images, masks, patterns).flatten(0, 1))
            wanted = self.labels.repeat_interleave(_BATCH)
            # In logarithms the staircase keeps its steps, and a slope where the label is unlikely.
            confidence = -functional.cross_entropy(logits, wanted, reduction="none")
            cost = staircase_loss(confidence.view(-1, _BATCH), self.thresholds.log())
            cost = cost + self.size_weight * masks.flatten(1).sum(1)
            optimizer.zero_grad()
            (cost - self.entropy_weight * self._information(noise, drawn)).sum().backward()
            optimizer.step()
            costs.append(cost.detach().view(-1, self.stairs).mean(1))
        return torch.stack(costs[2 * steps // 3 :]).mean(0)

    @torch.no_grad()
    def samples(self) -> TriggerSamples:
        """Draw some triggers from each sub-model."""
        masks = self._enlarged(self.mask_logits).expand(-1, _SAMPLES, -1, -1, -1)
        patterns = self._enlarged(self._draw(self._noise(_SAMPLES)))
        labels = self.labels.repeat_interleave(_SAMPLES)
        return TriggerSamples(labels, masks.flatten(0, 1), patterns.flatten(0, 1))


def _others(labels: Tensor, targets: Tensor) -> Tensor:
    """Pick, for each target, a batch of places whose label is another, if there are any."""
    chances = (labels != targets[:, None]) + 1e-9
    return chances.multinomial(_BATCH, replacement=True)
