"""The strategy that wraps another with a defense, for Flower's Message API."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from logging import INFO
from typing import Any, Unpack, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import Tensor, nn

from flwr_sepal.defense import Round
from flwr_sepal.defense.rounds import Contribution, as_floats
from flwr_sepal.defense.screening import Reply
from flwr_sepal.flower import inner
from flwr_sepal.flower.arrays import to_array, to_record, to_weights
from flwr_sepal.flower.controls import Controls
from flwr_sepal.flower.deployed import forgiving
from flwr_sepal.flower.federation import GridFederation
from flwr_sepal.flower.setup import PATIENCE, GuardOptions, array_names, make_guard, too_few_nodes
from flwr_sepal.flower.surrogate import SurrogateSender
from flwr_sepal.flower.vaccine import Vaccine
from flwr_sepal.nn.images import Shape
from flwr_sepal.nn.weights import Weights


class Defended(Controls, Strategy):
    """A Flower strategy that keeps backdoors out of the one inside it.

    Each round, replies are screened, the defense judges them, `strategy` aggregates those that
    are accepted, and the defense purifies the result. `record` holds the latest round's evidence.
    Given a strategy of the older `flwr.server.strategy` API, it returns one of that API.

    Parameters
    ----------
    strategy : Strategy
        Samples the nodes and aggregates their weights.
    model : torch.nn.Module
        The architecture being trained. It is copied, never changed.
    input_shape : tuple of int
        Channels, height and width of one image.
    node_timeout : float
        Seconds for which `strategy` may wait for enough nodes to connect.
    defense : Defense, optional
        ``Sepal()`` by default; or ``SuDA()`` or ``FLSAD()``, for example.
    clean_data : (images, labels), optional
        Trusted examples, as the model takes them: float NCHW.
    mean, std : float or sequence of float
        The normalization that the model expects of pixels in 0..1.
    claim_limit : float
        A claimed example count is cut to this many times the round's lower median; 3 by default.
    secret : str, optional
        Seeds the defense's randomness. Clients must not learn it. The default is a fresh one.
    """

    def __new__(cls, strategy: Any = None, **options: Any) -> Any:
        if hasattr(strategy, "aggregate_fit"):
            from flwr_sepal.flower.legacy import LegacyDefended

            return LegacyDefended(strategy, **options)
        return super().__new__(cls)

    def __init__(
        self,
        strategy: Strategy,
        *,
        model: nn.Module,
        input_shape: Shape,
        node_timeout: float = PATIENCE,
        **options: Unpack[GuardOptions],
    ) -> None:
        wrong = "strategy must be an instance of a Flower strategy; pass FedAvg(), for example"
        problems: list[str] = [] if isinstance(strategy, Strategy) else [wrong]
        self.strategy, self._node_timeout = strategy, node_timeout
        self.guard = make_guard(strategy, model, input_shape, problems, **options)
        self._sender = self.guard.surrogate and SurrogateSender(self.guard.surrogate)
        self._round = Round(0, {}, [], self.guard.bench)
        self._names: dict[str, str] = {}
        self._sent: dict[int, Message] = {}

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        return super().start(forgiving(grid), *arguments, **options)

    def summary(self) -> None:
        log(INFO, "\t├──> Defense: %r", self.defense)
        log(INFO, "\t├──> Inner strategy: %s", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        bench, weights, federation = self.guard.bench, to_weights(arrays), GridFederation(grid)
        if not self._names:
            inner.refuse_outer_privacy()
        self._names = array_names(weights, bench)
        self._round = Round(server_round, self._named(weights), [], bench, federation)
        if self._sender:
            self._sender.announce(config)
        patient = self._patient(grid)
        messages = list(self.strategy.configure_train(server_round, arrays, config, patient))
        chosen = self.guard.choose(server_round, federation.nodes(), len(messages))
        if chosen and inner.samples_uniformly(self.strategy, "configure_train"):
            for message, node in zip(messages, chosen, strict=True):
                message.metadata.dst_node_id = node
        if self._sender:
            self._sender.attach(messages)
        if (patterns := self.defense.vaccine()) is not None:
            mean, std = bench.classifier.mean, bench.classifier.std
            Vaccine(patterns / std, -mean / std, (1 - mean) / std).attach(messages)
        return self._note(messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        answers, metrics = self._answers(replies), MetricRecord()
        encoded: dict[Tensor, Array] = {}  # what purification leaves alone is not encoded again
        if self._sender:
            self._sender.confirm(answers.values())

        def aggregate(contributions: list[Contribution]) -> Weights | None:
            arrays_key = inner.setting(self.strategy, "arrayrecord_key", "arrays")
            sent = (m.content.array_records for m in answers.values() if m.has_content())
            arrays_key = _usual_name(sent, arrays_key)
            records = {
                c.node: {arrays_key: self._pass_on(c.arrays), "": MetricRecord(c.metrics)}
                for c in contributions
            }
            arrays, reported = self.strategy.aggregate_train(
                server_round, self._rewrite(records, answers)
            )
            metrics.update(reported or {})
            if arrays is None:
                return None
            decoded = to_weights(arrays)
            encoded.update({decoded[name]: arrays[name] for name in decoded})
            return self._named(decoded)

        read = {node: self._read(message, training=True) for node, message in answers.items()}
        weights = self.guard.train(self._round, self._sent, read, aggregate)
        assert self.record is not None
        metrics.update(self.record.metrics())
        if weights is None:
            return None, metrics
        named = {name: weights[key] for name, key in self._names.items()}
        encoded = {tensor: array for tensor, array in encoded.items() if not tensor._version}
        fresh = to_record({name: value for name, value in named.items() if value not in encoded})
        return ArrayRecord({n: encoded.get(v) or fresh[n] for n, v in named.items()}), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        patient = self._patient(grid)
        return self._note(self.strategy.configure_evaluate(server_round, arrays, config, patient))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        answers = self._answers(replies)
        usable = self.guard.evaluate(self._sent, {n: self._read(m) for n, m in answers.items()})
        records = {node: {"": MetricRecord(metrics)} for node, metrics in usable.items()}
        return self.strategy.aggregate_evaluate(server_round, self._rewrite(records, answers))

    def _patient(self, grid: Grid) -> Grid:
        return cast(Grid, _PatientGrid(grid, self._node_timeout))

    def _note(self, messages: Iterable[Message]) -> list[Message]:
        messages = list(messages)
        self._sent = {message.metadata.dst_node_id: message for message in messages}
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[int, Message]:
        """Errors that the SuperLink makes carry its own id; their nodes count as silent."""
        return {m.metadata.src_node_id: m for m in replies if m.metadata.src_node_id in self._sent}

    def _read(self, message: Message, training: bool = False) -> Reply:
        if message.has_error():
            return Reply.failure(message.error.reason)
        content = message.content
        if len(content.metric_records) != 1:
            return Reply(fault="the reply must hold one MetricRecord")
        if training and len(content.array_records) != 1:
            return Reply(fault="the reply must hold one ArrayRecord")
        (metrics,) = content.metric_records.values()
        arrays = {
            self._names.get(name, name): array.data
            for record in content.array_records.values()
            for name, array in record.items()
        }
        return Reply(dict(metrics), arrays)

    def _rewrite(
        self, records: Mapping[int, dict[str, Any]], answers: Mapping[int, Message]
    ) -> list[Message]:
        """Make replies of checked records. The one named "" gets the nodes' name for metrics."""
        contents = {n: m.content for n, m in answers.items() if n in records and m.has_content()}
        metrics_key = _usual_name((c.metric_records for c in contents.values()), "metrics")
        messages = []
        for node, checked in records.items():
            content = RecordDict(dict(contents.get(node, RecordDict()).config_records))
            content.update({name or metrics_key: record for name, record in checked.items()})
            messages.append(Message(content, reply_to=self._sent[node]))
        return messages

    def _named(self, weights: Weights) -> Weights:
        return {key: weights[name] for name, key in self._names.items()}

    def _pass_on(self, arrays: Mapping[str, bytes]) -> ArrayRecord:
        like = as_floats(self._round.model)
        return ArrayRecord(
            {name: to_array(arrays[key], like[key]) for name, key in self._names.items()}
        )


def _usual_name(records: Iterable[Iterable[str]], default: str) -> str:
    """Strategies need all replies to name a record alike, and may expect their clients' name."""
    counts = Counter(name for names in records for name in names)
    return max(sorted({default, *counts}), key=lambda name: (counts[name], name == default))


class _PatientGrid:
    """A Grid that ends a strategy's wait for nodes, which Flower would keep up for ever."""

    def __init__(self, grid: Grid, seconds: float) -> None:
        self._grid, self._seconds, self._started = grid, seconds, time.monotonic()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> list[int]:
        nodes = list(self._grid.get_node_ids())
        if time.monotonic() - self._started > self._seconds:
            raise too_few_nodes(len(nodes), self._seconds)
        return nodes
