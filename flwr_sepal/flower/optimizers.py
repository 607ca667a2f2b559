"""Follow Flower's server optimizers, in both APIs, and carry repairs into their state.

FedAvgM, and the older FedAdam, FedYogi and FedAdagrad, step from their own copy of the model
rather than from the one that went out. A repair that missed the copy would come back to them as
an update. They replace their arrays and never write to them, so keeping the old ones is an undo.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as older
from flwr.server.strategy.fedopt import FedOpt as OlderFedOpt
from flwr.serverapp import strategy as newer
from flwr.serverapp.strategy.fedopt import FedOpt
from torch import Tensor

from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.flower.inner import layers
from flwr_sepal.nn.weights import Weights, flatten, unflatten
from flwr_sepal.repair.retraction import Optimizer, Step

_STATE = ("momentum_vector", "m_t", "v_t")
_FIT = 0.05  # a subclass whose step lies further from its momentum has a rule of its own


def optimizer_of(strategy: object) -> FlowerOptimizer | None:
    for each in layers(strategy):
        if isinstance(each, newer.FedAvgM | older.FedAvgM) and each.server_opt:
            return FlowerOptimizer(each)
        if isinstance(each, FedOpt | OlderFedOpt):
            return FlowerOptimizer(each)
    return None


class FlowerOptimizer(Optimizer):
    """Momentum is counted here in changes of the model, whatever the strategy's sign and scale."""

    def __init__(self, strategy: Any) -> None:
        self._strategy, self._adaptive = strategy, isinstance(strategy, FedOpt | OlderFedOpt)
        self._momentum = "m_t" if self._adaptive else "momentum_vector"
        copies = {
            newer.FedAvgM: "current_arrays",
            older.FedAvgM: "initial_parameters",
            OlderFedOpt: "current_weights",
        }
        self._copy = [name for kind, name in copies.items() if isinstance(strategy, kind)]
        self._floor: Tensor | float = 0.0

    def begin(
        self, server_round: int, model: Weights, names: Mapping[str, str], keys: Sequence[str]
    ) -> None:
        """Note the state before a round. `names` gives the model's key for each global array."""
        self._names, self._keys, strategy = names, keys, self._strategy
        if isinstance(strategy, older.FedAvgM):
            # It starts afresh in round 1, and asserts later that round 1 was aggregated.
            if server_round == 1 or strategy.momentum_vector is None:
                strategy.momentum_vector = None
                if server_round > 1 and strategy.server_momentum > 0:
                    zeros = (np.zeros(model[key].shape, np.float32) for key in names.values())
                    strategy.momentum_vector = list(zeros)
            if strategy.initial_parameters is None:
                arrays = [model[key].numpy() for key in names.values()]
                strategy.initial_parameters = ndarrays_to_parameters(arrays)
        self._before = {name: getattr(strategy, name, None) for name in (*_STATE, *self._copy)}

    def step(self, moved: Tensor, largest: Callable[[], Tensor]) -> Step:
        strategy, now = self._strategy, getattr(self._strategy, self._momentum)
        if not now:
            return Step(moved)
        momentum = inflow = self._vector(now) / self._intake
        decay = strategy.beta_1 if self._adaptive else strategy.server_momentum
        if earlier := self._before[self._momentum]:
            inflow = momentum - decay * self._vector(earlier) / self._intake
        second = self._vector(strategy.v_t) if self._adaptive else None
        direction = momentum if second is None else momentum / (second.sqrt() + strategy.tau)
        rate = float(moved.double() @ direction.double() / direction.double().square().sum())
        if not (moved - rate * direction).norm() <= _FIT * moved.norm():
            return Step(moved)
        if second is None:
            return Step(inflow, decay, rate, afresh=not earlier)
        # Where updates cancel, the second moment is tiny and each one's part would seem enormous.
        # Without any one of them the step could at most reverse, which gives this floor.
        newest = (1 - strategy.beta_2) * (largest() / 2).square()
        self._floor = newest.clamp(min=(strategy.beta_2 or 1.0) * torch.as_tensor(self._floor))
        gain = rate / (second.maximum(self._floor).sqrt() + strategy.tau)
        return Step(inflow, decay, gain, afresh=not earlier)

    def amend(self, repair: Weights, momentum: Tensor | None) -> None:
        for name in self._copy if repair else ():
            self._add(name, repair)
        if momentum is not None and (now := getattr(self._strategy, self._momentum)):
            like = {key: value for key, value in self._read(now).items() if key in self._keys}
            self._add(self._momentum, unflatten(momentum * self._intake, like, self._keys))

    def undo(self) -> None:
        for name, value in self._before.items():
            if hasattr(self._strategy, name) and (value is not None or name in _STATE):
                setattr(self._strategy, name, value)

    @property
    def _intake(self) -> float:
        """What a change of the model is multiplied by as it enters the strategy's momentum."""
        return float(1 - self._strategy.beta_1) if self._adaptive else -1.0

    def _vector(self, arrays: Any) -> Tensor:
        return flatten(self._read(arrays), self._keys).float()

    def _read(self, arrays: Any) -> Weights:
        if isinstance(arrays, ArrayRecord):
            arrays = to_weights(arrays)
        elif isinstance(arrays, Parameters):
            arrays = parameters_to_ndarrays(arrays)
        named = arrays if isinstance(arrays, dict) else dict(zip(self._names, arrays, strict=True))
        return {key: torch.as_tensor(named[name]) for name, key in self._names.items()}

    def _add(self, attribute: str, change: Weights) -> None:
        old = getattr(self._strategy, attribute)
        values = self._read(old)
        values |= {key: (values[key] + more).to(values[key].dtype) for key, more in change.items()}
        named = {name: values[key] for name, key in self._names.items()}
        arrays = {name: value.numpy() for name, value in named.items()}
        new: Any = arrays if isinstance(old, dict) else list(arrays.values())
        if isinstance(old, ArrayRecord):
            new = to_record(named)
        elif isinstance(old, Parameters):
            new = ndarrays_to_parameters(new)
        setattr(self._strategy, attribute, new)
