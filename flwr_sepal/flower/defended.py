"""The strategy that wraps another with a defense."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging import INFO, WARNING

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from flwr_sepal.classifier import Classifier, Statistic
from flwr_sepal.defense import Defense, Repair, Round, Update, Verdict, Workbench
from flwr_sepal.defenses.sepal import Sepal
from flwr_sepal.errors import SetupError
from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.flower.federation import GridFederation
from flwr_sepal.flower.screening import MalformedError, bound_claims, read_update, shared_metrics
from flwr_sepal.flower.surrogate import SurrogateSender
from flwr_sepal.flower.vaccine import Vaccine
from flwr_sepal.images import Examples, Shape
from flwr_sepal.records import RoundRecord
from flwr_sepal.runtime import default_device, seeded
from flwr_sepal.weights import Weights, conform, is_variance, rescale


class Defended(Strategy):
    """A Flower strategy that keeps backdoors out of the one inside it.

    Each round, replies are screened, the defense judges them, `strategy` aggregates those that
    are accepted, and the defense purifies the result. `record` holds the latest round's evidence.

    Parameters
    ----------
    strategy : Strategy
        Samples the nodes and aggregates their weights.
    model : torch.nn.Module
        The architecture being trained. It is copied, never changed.
    input_shape : tuple of int
        Channels, height and width of one image.
    defense : Defense, optional
        ``Sepal()`` by default; or ``SuDA()`` or ``FLSAD()``, for example.
    clean_data : (images, labels), optional
        Trusted examples, as the model takes them: float NCHW.
    mean, std : float or sequence of float
        The normalization that the model expects of pixels in 0..1.
    claim_limit : float
        A claimed example count is cut to this many times the round's lower median.
    secret : str, optional
        Seeds the defense's randomness. Clients must not learn it. The default is a fresh one.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        model: nn.Module,
        input_shape: Shape,
        defense: Defense | None = None,
        clean_data: tuple[Tensor, Tensor] | None = None,
        mean: Statistic = 0.0,
        std: Statistic = 1.0,
        claim_limit: float = 3.0,
        secret: str | None = None,
    ) -> None:
        self.strategy = strategy
        self.defense = Sepal() if defense is None else defense
        if any(kind.__name__.startswith("DifferentialPrivacy") for kind in type(strategy).__mro__):
            raise SetupError(
                f"{type(strategy).__name__} cannot be defended: decisions that depend on single "
                "updates would weaken its privacy guarantee. Use one or the other."
            )
        self.record: RoundRecord | None = None
        self._claim_limit = claim_limit
        self._secret = secret or secrets.token_hex(32)
        self._seconds: dict[str, float] = {}
        self._model: Weights = {}
        self._federation: GridFederation | None = None
        self._asked: set[int] = set()
        self._count_key: str = getattr(strategy, "weighted_by_key", "num-examples")
        self._arrays_key: str = getattr(strategy, "arrayrecord_key", "arrays")
        classifier = Classifier(model, input_shape, mean, std).to(default_device())
        clean = None if clean_data is None else _as_pixels(*clean_data, classifier)
        self.bench = Workbench(classifier, clean)
        with self._stage("prepare", 0):
            self.defense.prepare(self.bench)
            surrogate = self.defense.surrogate()
            self._sender = None if surrogate is None else SurrogateSender(surrogate)

    def summary(self) -> None:
        log(INFO, "\t├──> Defense: %r", self.defense)
        log(INFO, "\t├──> Inner strategy: %s", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._model, self._federation = to_weights(arrays), GridFederation(grid)
        if odd := sorted(self._model.keys() ^ self.bench.classifier.model.state_dict().keys()):
            raise SetupError(
                f"{odd[0]!r} is in only one of the global arrays and the model; "
                "start from ArrayRecord(model.state_dict())"
            )
        if self._sender:
            self._sender.announce(config)
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        with self._stage("sample", server_round):
            self._steer(messages, self._federation.nodes())
        if self._sender:
            self._sender.attach(messages)
        if (patterns := self.defense.vaccine()) is not None:
            mean, std = self.bench.classifier.mean, self.bench.classifier.std
            Vaccine(patterns / std, -mean / std, (1 - mean) / std).attach(messages)
        self._asked = {message.metadata.dst_node_id for message in messages}
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        # Errors that the SuperLink makes carry its own id; their nodes count as silent.
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        by_node = {node: reply for node, reply in by_node.items() if node in self._asked}
        if self._sender:
            self._sender.confirm(by_node.values())
        with self._stage("screen", server_round):
            updates, verdicts = self._screen(by_node)
        round = Round(server_round, self._model, updates, self.bench, self._federation)
        if updates:
            with self._stage("judge", server_round):
                judged = self.defense.judge(round)
            verdicts |= {u.node: verdict for u, verdict in zip(updates, judged, strict=True)}

        arrays, metrics, repair = None, None, Repair(None)
        if accepted := [update for update in updates if verdicts[update.node].accepted]:
            arrays, metrics = self.strategy.aggregate_train(
                server_round, self._rewrite(accepted, verdicts, by_node)
            )
        if arrays is not None:
            with self._stage("purify", server_round):
                repair = self.defense.purify(round, self._sound(to_weights(arrays)))
        if repair.weights and not all(v.isfinite().all() for v in repair.weights.values()):
            repair = Repair(None, {"refused": "the new model has weights that are not finite"})

        self.record = RoundRecord(
            server_round, verdicts, repair.weights is not None, repair.evidence, self._seconds
        )
        self._seconds = {}
        arrays = None if repair.weights is None else to_record(self._sound(repair.weights))
        return arrays, _report(self.record, metrics or MetricRecord())

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    @contextmanager
    def _stage(self, name: str, server_round: int) -> Iterator[None]:
        started = time.perf_counter()
        with seeded(self._secret, name, server_round):
            yield
        self._seconds[name] = time.perf_counter() - started

    def _steer(self, messages: Sequence[Message], nodes: Sequence[int]) -> None:
        """Readdress the inner strategy's messages if the defense prefers some nodes."""
        chances = self.defense.preferences(nodes)
        # A strategy that chooses nodes in its own way may be leaving some out on purpose.
        stock = self.strategy.configure_train.__module__.startswith(("flwr.", "flwr_sepal."))
        if chances is not None and messages and stock:
            drawn = torch.tensor(chances).multinomial(len(messages))
            for message, index in zip(messages, drawn.tolist(), strict=True):
                message.metadata.dst_node_id = nodes[index]

    def _screen(self, replies: dict[int, Message]) -> tuple[list[Update], dict[int, Verdict]]:
        count_keys = [self._count_key, *getattr(self.strategy, "required_metrics", ())]
        dropped = {node: Verdict(False, "no reply") for node in self._asked - replies.keys()}
        updates = []
        for node, reply in replies.items():
            try:
                updates.append(read_update(reply, self._model, count_keys))
            except MalformedError as fault:
                dropped[node] = Verdict(False, str(fault))

        def content(update: Update) -> tuple[list[bytes], float]:
            (arrays,) = replies[update.node].content.array_records.values()
            return [arrays[key].data for key in self._model], update.examples

        updates.sort(key=content)  # neither node ids nor arrival order may change the result
        claims = bound_claims([update.examples for update in updates], self._claim_limit)
        return [replace(u, examples=n) for u, n in zip(updates, claims, strict=True)], dropped

    def _rewrite(
        self, updates: Sequence[Update], verdicts: dict[int, Verdict], replies: dict[int, Message]
    ) -> list[Message]:
        """Rebuild accepted replies from what was checked, as their verdicts weight and scale."""
        reported = [next(iter(replies[u.node].content.metric_records.values())) for u in updates]
        shared = sorted(shared_metrics(reported))
        messages = []
        for update, metrics in zip(updates, reported, strict=True):
            verdict, weights = verdicts[update.node], update.weights
            if verdict.scale != 1:
                weights = rescale(weights, self._model, verdict.scale, self.bench.parameter_keys)
            kept = MetricRecord({key: metrics[key] for key in shared})
            kept[self._count_key] = update.examples if verdict.weight is None else verdict.weight
            content = RecordDict({self._arrays_key: to_record(weights), "metrics": kept})
            messages.append(Message(content=content, metadata=replies[update.node].metadata))  # type: ignore[call-overload]
        return messages

    def _sound(self, weights: Weights) -> Weights:
        """Undo what strategies do to dtypes, and server optimizers to variances."""
        return {
            key: torch.where(value < 0, self._model[key], value) if is_variance(key) else value
            for key, value in conform(weights, self._model).items()
        }


def _as_pixels(images: Tensor, labels: Tensor, classifier: Classifier) -> Examples:
    images, labels = torch.as_tensor(images), torch.as_tensor(labels)
    problems = []
    if tuple(images.shape[1:]) != tuple(classifier.shape) or not images.is_floating_point():
        problems.append(
            f"clean_data holds {images.dtype} images of shape {tuple(images.shape[1:])}; "
            f"pass floats of shape {classifier.shape}, as the model takes them"
        )
    if labels.shape != images.shape[:1] or ((labels < 0) | (labels >= classifier.classes)).any():
        problems.append(f"clean_data needs one label from 0 to {classifier.classes - 1} an image")
    if problems:
        raise SetupError(*problems)
    clean = Examples(images, labels).to(classifier.device)
    return Examples(clean.images * classifier.std + classifier.mean, clean.labels)


def _report(record: RoundRecord, metrics: MetricRecord) -> MetricRecord:
    for node, verdict in sorted(record.rejected.items()):
        log(INFO, "Sepal rejected node %d: %s", node, verdict.reason)
    if not record.aggregated:
        log(WARNING, "Sepal keeps the global model: %s", record.why_unchanged())
    metrics["sepal-accepted"] = len(record.verdicts) - len(record.rejected)
    metrics["sepal-rejected"] = len(record.rejected)
    metrics["sepal-seconds"] = record.defense_seconds
    return metrics
