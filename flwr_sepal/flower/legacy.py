"""The same defense for strategies of Flower's older API, `flwr.server.strategy`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging import WARNING
from typing import Any, Unpack

from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    Parameters,
    Scalar,
    Status,
    log,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import Strategy
from torch import Tensor, nn

from flwr_sepal.defense.contributions import Contribution
from flwr_sepal.defense.screening import LARGEST_VALUE, Metrics, Reply
from flwr_sepal.errors import SetupError
from flwr_sepal.flower import inner
from flwr_sepal.flower.arrays import NUMPY, to_tensors
from flwr_sepal.flower.deployed import forgiving
from flwr_sepal.flower.setup import PATIENCE, too_few_nodes
from flwr_sepal.flower.wrapper import TWICE, DefendedOptions, Wrapper
from flwr_sepal.nn.runtime import derive_seed
from flwr_sepal.nn.weights import Weights

_COUNT, _LOSS = "num-examples", "sepal-loss"
_MOST_ASKED = 10
_OK = Status(Code.OK, "")
_HIDDEN = "secure aggregation hides single updates"


def _node(client: ClientProxy) -> int:
    return int(client.cid) if client.cid.isdecimal() else derive_seed(client.cid)


def _numbered(parameters: Parameters) -> Weights:
    arrays = parameters_to_ndarrays(parameters)
    return to_tensors((str(index), array) for index, array in enumerate(arrays))


def _parameters(weights: Weights) -> Parameters:
    return ndarrays_to_parameters([value.numpy() for value in weights.values()])


def _result(parameters: Parameters, metrics: Metrics) -> FitRes:
    """A weight that a defense gives may be a fraction, which Flower's arithmetic allows."""
    metrics = dict(metrics)
    return FitRes(_OK, parameters, _count(metrics), metrics)


def _count(metrics: Metrics) -> Any:
    count = metrics.pop(_COUNT)
    return int(count) if count == int(count) else count


def _needs_messages(defense: object, need: str) -> str:
    return (
        f"{type(defense).__name__} {need}, which needs Flower's Message API; "
        "use the default defense, or a strategy from flwr.serverapp.strategy"
    )


@dataclass(frozen=True)
class _Clients:
    """A `Federation` whose nodes have no query handlers."""

    manager: ClientManager
    defense: object

    def nodes(self) -> list[int]:
        return sorted(map(_node, self.manager.all().values()))

    def ask(self, action: str, models: Mapping[int, Any]) -> dict[int, dict[str, object]]:
        raise SetupError(_needs_messages(self.defense, "consults nodes"))


class LegacyDefended(Wrapper, Strategy):
    """What `Defended` returns for an older strategy. It takes the same arguments, and one more.

    With `secure_aggregation`, the server sees no single update, so the defense only purifies.
    """

    strategy: Strategy

    def __init__(
        self,
        strategy: Strategy,
        *,
        model: nn.Module | None = None,
        input_shape: Sequence[int] | None = None,
        node_timeout: float = PATIENCE,
        secure_aggregation: bool = False,
        **options: Unpack[DefendedOptions],
    ) -> None:
        defense, problems = options.get("defense"), []
        if not isinstance(strategy, Strategy):
            problems.append("strategy must be an instance of a Flower strategy, not its class")
        if secure_aggregation and getattr(defense, "needs_updates", True):
            problems.append(f"{_HIDDEN}; {inner.PURIFY_INSTEAD}")
        if getattr(defense, "sends_data", False):
            problems.append(_needs_messages(defense, "sends data to nodes"))
        if getattr(defense, "consults_nodes", False):
            problems.append(_needs_messages(defense, "consults nodes"))
        super().__init__(strategy, model, input_shape, node_timeout, problems, options)
        self._secure = secure_aggregation
        self._asked: dict[int, ClientProxy] = {}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Start from the server's own model rather than ask a client, who may be hostile."""
        given = self.strategy.initialize_parameters(client_manager)
        if given or self.guard.watching:
            return given
        own = self.guard.first_arrays(self._listings(client_manager))
        return None if own is None else _parameters(own)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._open(server_round, _numbered(parameters), _Clients(client_manager, self.defense))
        self._wait(client_manager, "min_fit_clients")
        orders = self.strategy.configure_fit(server_round, parameters, client_manager)
        clients = {_node(client): client for client in client_manager.all().values()}
        chosen = self.guard.choose(self._round.number, sorted(clients), len(orders))
        if chosen and inner.is_built_in(self.strategy, "configure_fit"):
            orders = [(clients[n], order) for n, (_, order) in zip(chosen, orders, strict=True)]
        if orders and all(self.guard.shuns(_node(client)) for client, _ in orders):
            log(WARNING, "Sepal: training has stalled, since every sampled node is banned")
        return self._note(orders)

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Sequence[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        keys, metrics = list(self._names.values()), {}
        # A privacy wrapper refuses any failure, but gets no change in place of each.
        counted = not self.guard.terms.private or not inner.setting(
            self.strategy, "accept_failures", True
        )
        watching = self.guard.watching

        def aggregate(passed: list[tuple[ClientProxy, FitRes]]) -> Weights | None:
            failed = list(failures) if counted or watching else []
            parameters, reported = self.strategy.aggregate_fit(server_round, passed, failed)
            metrics.update(reported)
            return None if parameters is None else _numbered(parameters)

        def combine(contributions: list[Contribution]) -> Weights | None:
            if watching:
                own = {_node(client): (client, result) for client, result in results}
                return aggregate([own[each.node] for each in contributions])
            return aggregate(
                [
                    (
                        self._asked[c.node],
                        _result(Parameters([c.arrays[key] for key in keys], NUMPY), c.metrics),
                    )
                    for c in contributions
                ]
            )

        if self._secure:
            claims = {_node(c): Reply({**r.metrics, _COUNT: 1}) for c, r in results}
            shared = [
                (self._asked[node], _result(results[0][1].parameters, each))
                for node, each in self.guard.evaluate(claims, claims).items()
            ]
            total = aggregate(shared) if shared else None
            weights = self.guard.conclude(self._round, total and self.guard.inward(total), {})
            arrays = self._end(weights, total)
        elif _hold_one_sum(results):
            raise SetupError(
                f"{_HIDDEN}; pass secure_aggregation=True to Defended, and {inner.PURIFY_INSTEAD}"
            )
        else:
            replies = _replies(((client, _read(r, keys)) for client, r in results), failures)
            arrays = self._train(self._asked, replies, combine)
        assert self.record is not None
        return None if arrays is None else _parameters(arrays), metrics | self.record.metrics()

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if inner.setting(self.strategy, "fraction_evaluate", 1):
            self._wait(client_manager, "min_evaluate_clients")
        return self._note(
            self.strategy.configure_evaluate(server_round, parameters, client_manager)
        )

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: Sequence[Any],
    ) -> tuple[float | None, dict[str, Scalar]]:
        replies = _replies(((client, _read_evaluation(r)) for client, r in results), failures)
        checked = self.guard.evaluate(self._asked, replies)
        usable = [
            (self._asked[node], EvaluateRes(_OK, metrics.pop(_LOSS), _count(metrics), metrics))
            for node, metrics in checked.items()
        ]
        if self.guard.watching:
            usable = [(client, result) for client, result in results if _node(client) in checked]
        return self.strategy.aggregate_evaluate(server_round, usable, list(failures))

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self.strategy.evaluate(server_round, parameters)

    def _listings(self, clients: ClientManager) -> Iterator[list[Tensor]]:
        """Ask a few clients in turn for their arrays, to learn which part they exchange."""
        self._wait(clients, "min_fit_clients")
        for client in list(clients.all().values())[:_MOST_ASKED]:
            with suppress(Exception):  # it may lack the method, or send anything
                answer = client.get_parameters(GetParametersIns({}), self._node_timeout, 0)
                yield list(_numbered(answer.parameters).values())

    def _note(self, orders: list[tuple[ClientProxy, Any]]) -> list[tuple[ClientProxy, Any]]:
        self._asked = {_node(client): client for client, _ in orders}
        for client in self._asked.values():
            if isinstance(client, GridClientProxy):
                client.grid = forgiving(client.grid)
        return [(client, order) for client, order in orders if not self.guard.shuns(_node(client))]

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


def _read_evaluation(result: EvaluateRes) -> Reply:
    if not abs(result.loss) <= LARGEST_VALUE:
        return Reply(fault="the loss is NaN, infinite or enormous")
    return Reply({**result.metrics, _COUNT: result.num_examples, _LOSS: result.loss})


def _replies(
    read: Iterable[tuple[ClientProxy, Reply]], failures: Sequence[Any]
) -> dict[int, Reply]:
    """An exception does not say whose it is, so that node counts as silent."""
    failed = (failure for failure in failures if isinstance(failure, tuple))
    pairs = [*read, *((client, Reply.failure(result.status.message)) for client, result in failed)]
    counts = Counter(_node(client) for client, _ in pairs)
    return {_node(client): each if counts[_node(client)] == 1 else TWICE for client, each in pairs}


def _hold_one_sum(results: Sequence[tuple[ClientProxy, FitRes]]) -> bool:
    """Flower's secure aggregation puts the same object into every result, which no node can."""
    return len(results) > 1 and all(r.parameters is results[0][1].parameters for _, r in results)
