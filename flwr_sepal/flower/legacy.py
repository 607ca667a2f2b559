"""The same defense for strategies of Flower's older API, `flwr.server.strategy`."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from torch import nn

from flwr_sepal.defense import Round
from flwr_sepal.defense.rounds import Contribution
from flwr_sepal.defense.screening import LARGEST_VALUE, Metrics, Reply
from flwr_sepal.flower import inner
from flwr_sepal.flower.arrays import NUMPY
from flwr_sepal.flower.controls import Controls
from flwr_sepal.flower.setup import PATIENCE, GuardOptions, array_names, make_guard, too_few_nodes
from flwr_sepal.nn.images import Shape
from flwr_sepal.nn.runtime import derive_seed
from flwr_sepal.nn.weights import Weights, conform

_COUNT, _LOSS = "num-examples", "sepal-loss"
_OK = Status(Code.OK, "")


def _node(client: ClientProxy) -> int:
    return int(client.cid) if client.cid.isdecimal() else derive_seed(client.cid)


def _numbered(parameters: Parameters) -> Weights:
    arrays = parameters_to_ndarrays(parameters)
    return {str(index): torch.from_numpy(array) for index, array in enumerate(arrays)}


def _parameters(weights: Weights) -> Parameters:
    return ndarrays_to_parameters([value.numpy() for value in weights.values()])


def _count(metrics: Metrics) -> int:
    return max(1, round(metrics.pop(_COUNT)))


class LegacyDefended(Controls, Strategy):
    """What `Defended` returns for an older strategy. It takes the same arguments, and one more.

    With `secure_aggregation`, the server sees no single update, so the defense only purifies.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        model: nn.Module,
        input_shape: Shape,
        node_timeout: float = PATIENCE,
        secure_aggregation: bool = False,
        **options: Unpack[GuardOptions],
    ) -> None:
        defense, problems = options.get("defense"), []
        if not isinstance(strategy, Strategy):
            problems.append("strategy must be an instance of a Flower strategy, not its class")
        if secure_aggregation and getattr(defense, "needs_updates", True):
            problems.append(f"secure aggregation hides single updates; {inner.PURIFY_INSTEAD}")
        if getattr(defense, "sends_data", False):
            problems.append(
                f"{type(defense).__name__} sends data to nodes, which needs Flower's Message API; "
                "use the default defense, or a strategy from flwr.serverapp.strategy"
            )
        self.strategy, self._secure, self._node_timeout = strategy, secure_aggregation, node_timeout
        self.guard = make_guard(strategy, model, input_shape, problems, **options)
        self._round = Round(0, {}, [], self.guard.bench)
        self._asked: dict[int, ClientProxy] = {}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Start from the server's own model rather than ask a client, who may be hostile."""
        state = self.guard.bench.classifier.model.state_dict()
        own = _parameters({key: value.cpu() for key, value in state.items()})
        return self.strategy.initialize_parameters(client_manager) or own

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if not self._round.number:
            inner.refuse_outer_privacy(self._secure)
        bench, sent = self.guard.bench, _numbered(parameters)
        weights = {key: sent[name] for name, key in array_names(sent, bench).items()}
        # Clients load these into the model and send its state back, so they use the model's dtypes.
        weights = conform(weights, bench.classifier.model.state_dict())
        self._round = Round(server_round, weights, [], bench)
        self._wait(client_manager, "min_fit_clients")
        orders = self.strategy.configure_fit(server_round, parameters, client_manager)
        clients = {_node(client): client for client in client_manager.all().values()}
        chosen = self.guard.choose(server_round, sorted(clients), len(orders))
        if chosen and inner.samples_uniformly(self.strategy, "configure_fit"):
            orders = [(clients[n], order) for n, (_, order) in zip(chosen, orders, strict=True)]
        self._asked = {_node(client): client for client, _ in orders}
        return orders

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Sequence[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        keys, metrics = list(self._round.model), {}

        def combine(results: list[tuple[ClientProxy, FitRes]]) -> Weights | None:
            parameters, reported = self.strategy.aggregate_fit(server_round, results, [])
            metrics.update(reported)
            if parameters is None:
                return None
            return dict(zip(keys, _numbered(parameters).values(), strict=True))

        def aggregate(contributions: list[Contribution]) -> Weights | None:
            return combine(
                [
                    (
                        self._asked[c.node],
                        FitRes(
                            _OK,
                            Parameters([*c.arrays.values()], NUMPY),
                            _count(c.metrics),
                            c.metrics,
                        ),
                    )
                    for c in contributions
                ]
            )

        if self._secure:  # every result holds the same sum
            claims = {_node(c): Reply({**r.metrics, _COUNT: 1}) for c, r in results}
            shared = [
                (self._asked[node], FitRes(_OK, results[0][1].parameters, _count(each), each))
                for node, each in self.guard.evaluate(claims, claims).items()
            ]
            weights = self.guard.conclude(self._round, combine(shared) if shared else None, {})
        else:
            replies = _failed(failures) | {_node(c): _read(r, keys) for c, r in results}
            weights = self.guard.train(self._round, self._asked, replies, aggregate)
        assert self.record is not None
        return None if weights is None else _parameters(weights), metrics | self.record.metrics()

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if inner.setting(self.strategy, "fraction_evaluate", 1):
            self._wait(client_manager, "min_evaluate_clients")
        orders = self.strategy.configure_evaluate(server_round, parameters, client_manager)
        self._asked = {_node(client): client for client, _ in orders}
        return orders

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: Sequence[Any],
    ) -> tuple[float | None, dict[str, Scalar]]:
        replies = _failed(failures) | {
            _node(client): Reply(
                {**result.metrics, _COUNT: result.num_examples, _LOSS: result.loss}
            )
            if abs(result.loss) <= LARGEST_VALUE
            else Reply(fault="the loss is NaN, infinite or enormous")
            for client, result in results
        }
        usable = [
            (self._asked[node], EvaluateRes(_OK, metrics.pop(_LOSS), _count(metrics), metrics))
            for node, metrics in self.guard.evaluate(self._asked, replies).items()
        ]
        return self.strategy.aggregate_evaluate(server_round, usable, [])

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self.strategy.evaluate(server_round, parameters)

    def _wait(self, clients: ClientManager, minimum: str) -> None:
        needed = max(
            inner.setting(self.strategy, key, 1) for key in (minimum, "min_available_clients")
        )
        if not clients.wait_for(needed, max(1, round(self._node_timeout))):
            raise too_few_nodes(clients.num_available(), self._node_timeout)


def _read(result: FitRes, keys: Sequence[str]) -> Reply:
    tensors = result.parameters.tensors
    if len(tensors) != len(keys):
        return Reply(fault=f"the reply holds {len(tensors)} arrays, and the model {len(keys)}")
    arrays = dict(zip(keys, tensors, strict=True))
    return Reply({**result.metrics, _COUNT: result.num_examples}, arrays)


def _failed(failures: Sequence[Any]) -> dict[int, Reply]:
    """An exception does not say whose it is, so that node counts as silent."""
    pairs = (failure for failure in failures if isinstance(failure, tuple))
    return {_node(client): Reply.failure(result.status.message) for client, result in pairs}
