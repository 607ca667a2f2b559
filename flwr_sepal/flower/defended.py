"""The strategy that wraps another with a defense, for Flower's Message API."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from logging import INFO
from typing import Any, Unpack, cast

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

from flwr_sepal.defense.contributions import Contribution, as_floats
from flwr_sepal.defense.screening import Metrics, Reply
from flwr_sepal.errors import SetupError
from flwr_sepal.flower import inner
from flwr_sepal.flower.arrays import to_array, to_record, to_weights
from flwr_sepal.flower.contents import Naming
from flwr_sepal.flower.deployed import forgiving
from flwr_sepal.flower.federation import GridFederation
from flwr_sepal.flower.own_start import rerouted
from flwr_sepal.flower.setup import PATIENCE, too_few_nodes
from flwr_sepal.flower.surrogate import SurrogateSender
from flwr_sepal.flower.wrapper import TWICE, DefendedOptions, Wrapper, refuse_unknown
from flwr_sepal.nn.weights import Weights


class Defended(Wrapper, Strategy):
    """A Flower strategy that keeps backdoors out of the one inside it.

    Each round, replies are screened, the defense judges them, `strategy` aggregates those that
    are accepted, and the defense purifies the result. `record` holds the latest round's evidence.
    Given a strategy of the older `flwr.server.strategy` API, it returns one of that API.

    Parameters
    ----------
    strategy : Strategy
        Samples the nodes and aggregates their weights.
    model : torch.nn.Module, optional
        The model being trained, with the weights of any part that nodes do not exchange. It is
        never changed.
    input_shape : tuple of int, optional
        Channels, height and width of one image. Without an image classifier and its shape,
        replies are screened and bounded, and no trigger is searched.
    node_timeout : float
        Seconds for which `strategy` may wait for enough nodes to connect.
    defense : Defense, optional
        ``Sepal()`` by default; or ``SuDA()`` or ``FLSAD()``, for example.
    clean_data : (images, labels), optional
        Trusted examples, as the model takes them: float NCHW.
    mean, std : float or sequence of float
        The normalization that the model expects of pixels in 0..1.
    output : callable, optional
        Takes what the model returns and gives its class scores, where those are hard to tell.
    claim_limit : float
        A claimed example count is cut to this many times the round's lower median; 3 by default.
    secret : str, optional
        Seeds the defense's randomness. Clients must not learn it. The default is a fresh one.
    mode : {"enforce", "watch"}
        In watch mode the defense judges and reports, and training goes as it would without it.
    folder : path, optional
        Keeps the defense's memory across restarts, with `audit.jsonl` and `report.html`.
    names : mapping of node id to str, optional
        The names under which sites are shown, banned and pardoned.
    on_alert : callable, optional
        Called with an `Alert` when a site's or the model's standing changes, or training stalls.
    """

    strategy: Strategy

    def __new__(cls, strategy: Any = None, **options: Any) -> Any:
        if hasattr(strategy, "aggregate_fit"):
            from flwr_sepal.flower.legacy import LegacyDefended

            refuse_unknown(options, "secure_aggregation")
            return LegacyDefended(strategy, **options)
        refuse_unknown(options)
        return super().__new__(cls)

    def __init__(
        self,
        strategy: Strategy,
        *,
        model: nn.Module | None = None,
        input_shape: Sequence[int] | None = None,
        node_timeout: float = PATIENCE,
        **options: Unpack[DefendedOptions],
    ) -> None:
        wrong = "strategy must be an instance of a Flower strategy; pass FedAvg(), for example"
        problems: list[str] = [] if isinstance(strategy, Strategy) else [wrong]
        super().__init__(strategy, model, input_shape, node_timeout, problems, options)
        self._sender = self.guard.surrogate and SurrogateSender(self.guard.surrogate)
        self._sent: dict[int, Message] = {}

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        """Run the inner strategy's `start`, which may be its own, with every round defended."""
        self._outermost, earlier = True, self.record
        with closing(self._oversight):
            if type(self.strategy).start is Strategy.start:
                return super().start(forgiving(grid), *arguments, **options)
            with rerouted(self.strategy, self):
                result = self.strategy.start(forgiving(grid), *arguments, **options)
        if self.record is earlier and getattr(result, "arrays", None):
            raise SetupError(
                f"{type(self.strategy).__name__}.start() trained a model without the defense; "
                "it must call self.configure_train() and self.aggregate_train()"
            )
        return result

    def summary(self) -> None:
        log(INFO, "\t├──> Defense: %r", self.defense)
        log(INFO, "\t├──> Inner strategy: %s", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        federation = GridFederation(forgiving(grid))
        self._open(server_round, to_weights(arrays), federation)
        if self._sender:
            self._sender.announce(config)
        patient = self._patient(grid)
        messages = list(self.strategy.configure_train(server_round, arrays, config, patient))
        chosen = self.guard.choose(self._round.number, federation.nodes(), len(messages))
        # A strategy that chooses nodes in its own way may be leaving some out on purpose.
        if chosen and inner.is_built_in(self.strategy, "configure_train"):
            for message, node in zip(messages, chosen, strict=True):
                message.metadata.dst_node_id = node
        if self._sender:
            self._sender.attach(messages)
        return self._note(messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        answers, read = self._receive(replies, training=True)
        metrics = MetricRecord()
        if self._sender:
            self._sender.confirm(answers.values())

        def combine(contributions: list[Contribution]) -> Weights | None:
            if self.guard.watching:
                passed = [answers[each.node] for each in contributions]
                passed += [message for message in answers.values() if message.has_error()]
            else:
                checked = [(c.node, c.metrics, self._pass_on(c.arrays)) for c in contributions]
                passed = self._rewrite(checked, answers)
            arrays, reported = self.strategy.aggregate_train(server_round, passed)
            metrics.update(reported or {})
            return None if arrays is None else to_weights(arrays)

        arrays = self._train(self._sent, read, combine)
        assert self.record is not None
        metrics.update(self.record.metrics())
        return None if arrays is None else to_record(arrays), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        patient = self._patient(grid)
        return self._note(self.strategy.configure_evaluate(server_round, arrays, config, patient))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        answers, read = self._receive(replies)
        usable = self.guard.evaluate(self._sent, read)
        if self.guard.watching:
            passed = [m for node, m in answers.items() if node in usable or m.has_error()]
        else:
            passed = self._rewrite([(node, each, None) for node, each in usable.items()], answers)
        return self.strategy.aggregate_evaluate(server_round, passed)

    def _patient(self, grid: Grid) -> Grid:
        return cast(Grid, _PatientGrid(grid, self._node_timeout))

    def _note(self, messages: Iterable[Message]) -> list[Message]:
        messages = list(messages)
        self._sent = {message.metadata.dst_node_id: message for message in messages}
        return [each for each in messages if not self.guard.shuns(each.metadata.dst_node_id)]

    def _receive(
        self, replies: Iterable[Message], training: bool = False
    ) -> tuple[dict[int, Message], dict[int, Reply]]:
        """Return each node's message, and what it holds.

        A `forgiving` Grid has bound each reply to its node. From any other, a reply counts only if
        it names the message that went to its node, and is the only one that does.
        """
        own = [
            (node, reply)
            for reply in replies
            if (sent := self._sent.get(node := reply.metadata.src_node_id))
            and sent.metadata.message_id in ("", reply.metadata.reply_to_message_id)
        ]
        counts = Counter(node for node, _ in own)
        read = {n: self._read(reply, training) if counts[n] == 1 else TWICE for n, reply in own}
        return {node: reply for node, reply in own if counts[node] == 1}, read

    def _read(self, message: Message, training: bool) -> Reply:
        if message.has_error():
            return Reply.failure(message.error.reason)
        content = message.content
        if len(content.metric_records) != 1:
            return Reply(fault="the reply must hold one MetricRecord")
        if training and len(content.array_records) != 1:
            return Reply(fault="the reply must hold one ArrayRecord")
        (metrics,) = content.metric_records.values()
        names = self._names if training else {}
        arrays = {
            names.get(name, name): array.data
            for record in content.array_records.values()
            for name, array in record.items()
        }
        return Reply(dict(metrics), arrays)

    def _rewrite(
        self,
        checked: Sequence[tuple[int, Metrics, ArrayRecord | None]],
        answers: Mapping[int, Message],
    ) -> list[Message]:
        """Make replies of checked records, and add the errors, which a strategy may count."""
        nodes = {node for node, *_ in checked}
        sent = {n: m.content for n, m in answers.items() if n in nodes and m.has_content()}
        naming = Naming(sent.values(), inner.setting(self.strategy, "arrayrecord_key", "arrays"))
        bodies: list[tuple[int, Any]] = [
            (node, naming.content(sent.get(node, RecordDict()), MetricRecord(metrics), arrays))
            for node, metrics, arrays in checked
        ]
        bodies += [
            (node, Error(message.error.code, Reply.failure(message.error.reason).fault))
            for node, message in answers.items()
            if message.has_error() and node not in nodes
        ]
        return [Message(body, reply_to=self._sent[node]) for node, body in bodies]

    def _pass_on(self, arrays: Mapping[str, bytes]) -> ArrayRecord:
        like = as_floats(self._round.model)
        return ArrayRecord(
            {name: to_array(arrays[key], like[key]) for name, key in self._names.items()}
        )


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
