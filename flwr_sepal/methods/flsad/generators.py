"""Learn the distribution of triggers for a label with maximum-entropy generators (FLSAD, 4.2).

The loss follows MESA (Qiao, Yang and Li, 2019), which FLSAD's prose describes. MESA is told the
trigger's size and stamps it anywhere; here each generator also learns where to draw, as a mask.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.nn.images import Examples, Shape, stamp

_NOISE = 16
_WIDTH = 32
_BIAS_RATE, _WEIGHT_RATE = 0.5, 0.005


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
    """The staircase of one label: a generator and its critic for each threshold.

    Parameters
    ----------
    thresholds : sequence of float
        The probability of the label that each sub-model's triggers must reach.
    entropy_weight : float
        Alpha, the weight of the mutual information between noise and trigger.
    size_weight : float
        The price of one pixel of mask.
    """

    thresholds: Tensor

    def __init__(
        self,
        label: int,
        shape: Shape,
        thresholds: Sequence[float],
        entropy_weight: float,
        size_weight: float,
    ) -> None:
        super().__init__()
        self.label, self.shape = label, shape
        self.entropy_weight, self.size_weight = entropy_weight, size_weight
        count, pixels = len(thresholds), shape[0] * shape[1] * shape[2]
        self.register_buffer("thresholds", torch.tensor(thresholds))
        self.mask_logits = nn.Parameter(torch.full((count, 1, 1, *shape[1:]), -2.0))
        self.pattern_logits = nn.Parameter(torch.randn(count, 1, *shape))
        self.generator = nn.Sequential(
            _Stacked(count, _NOISE, _WIDTH), nn.LeakyReLU(0.2), _Stacked(count, _WIDTH, pixels)
        )
        self.critic = nn.Sequential(
            _Stacked(count, _NOISE + pixels, _WIDTH), nn.LeakyReLU(0.2), _Stacked(count, _WIDTH, 1)
        )
        networks = [*self.generator.parameters(), *self.critic.parameters()]
        self._optimizer = torch.optim.Adam(networks, _WEIGHT_RATE, betas=(0.5, 0.9), fused=True)
        self._optimizer.add_param_group(
            {"params": [self.mask_logits, self.pattern_logits], "lr": _BIAS_RATE}
        )

    def get_extra_state(self) -> dict[str, Any]:
        return copy.deepcopy(self._optimizer.state_dict())

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)

    @property
    def masks(self) -> Tensor:
        return self.mask_logits.sigmoid()

    def _noise(self, count: int) -> Tensor:
        return torch.rand(len(self.thresholds), count, _NOISE, device=self.thresholds.device)

    def _patterns(self, noise: Tensor) -> Tensor:
        variation: Tensor = self.generator(2 * noise - 1).unflatten(2, self.shape)
        return (self.pattern_logits + variation).sigmoid()

    def _information(self, noise: Tensor, triggers: Tensor) -> Tensor:
        joint, marginal = (
            self.critic(torch.cat([2 * z - 1, triggers.flatten(2)], 2)).squeeze(2)
            for z in (noise, self._noise(noise.shape[1]))
        )
        # On a batch of n, an estimate above log n is only noise.
        return mutual_information(joint, marginal).clamp_max(math.log(noise.shape[1]))

    def fit(
        self, model: Callable[[Tensor], Tensor], clean: Examples, steps: int, batch_size: int
    ) -> float:
        """Train against a frozen model, continuing from where the last call stopped.

        Returns what the label costs to force: the staircase loss plus the masks' price, over the
        second half of the steps. A backdoor's label is cheap.
        """
        costs = []
        others = clean[clean.labels != self.label]
        for _ in range(steps if len(others) else 0):
            images = others.sample(batch_size).images
            noise = self._noise(len(images))
            masks, patterns = self.masks, self._patterns(noise)
            stamped = stamp(images, masks, patterns + 0.1 * torch.randn_like(patterns))
            logits = model(stamped.flatten(0, 1)).unflatten(0, stamped.shape[:2])
            # In logarithms the staircase keeps its steps, and a slope where the label is unlikely.
            confidence = functional.log_softmax(logits, 2)[..., self.label]
            cost = staircase_loss(confidence, self.thresholds.log())
            cost = cost + self.size_weight * masks.flatten(1).sum(1)
            information = self._information(noise, masks.detach() * patterns)
            self._optimizer.zero_grad()
            (cost - self.entropy_weight * information).sum().backward()
            self._optimizer.step()
            costs.append(cost.detach().mean())
            with torch.no_grad():  # a saturated sigmoid could not follow next round's model
                self.mask_logits.clamp_(-5, 3)
                self.pattern_logits.clamp_(-3, 3)
        return float(torch.stack(costs[steps // 2 :]).mean()) if costs else math.inf

    @torch.no_grad()
    def apply_to(self, images: Tensor) -> Tensor:
        """Stamp each image with a fresh trigger from a sub-model picked at random."""
        rows = torch.arange(len(images), device=images.device)
        picked = torch.randint_like(rows, len(self.thresholds))
        patterns = self._patterns(self._noise(len(images)))[picked, rows]
        return stamp(images, self.masks[picked, 0], patterns)
