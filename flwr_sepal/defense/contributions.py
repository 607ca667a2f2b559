"""Turn judged replies into what the inner strategy receives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from flwr_sepal.defense import Round, Update, Verdict
from flwr_sepal.defense.screening import Metrics, Reply, bound_claims, encode, even_out
from flwr_sepal.nn.weights import Weights, rescale


@dataclass(frozen=True)
class Contribution:
    """What the inner strategy gets of a reply: the checked parts, in the dtypes of `as_floats`."""

    node: int
    arrays: dict[str, bytes]
    metrics: Metrics
    weights: Weights


@dataclass(frozen=True)
class Terms:
    """What the inner strategy needs of replies."""

    count: str = "num-examples"
    """The metric that weights a reply."""
    positive: tuple[str, ...] = ()
    """Other metrics that enter its arithmetic. They must be positive, and are bounded."""
    flags: tuple[str, ...] = ()
    """Metrics that it only needs to be there."""
    private: bool = False
    """Under differential privacy, no reply's treatment may depend on another reply."""


@dataclass(frozen=True)
class Handover:
    terms: Terms
    claim_limit: float

    def evened(
        self, records: Sequence[Metrics], bounded: Sequence[str]
    ) -> list[tuple[Metrics, list[str]]]:
        records = [dict(record) for record in records]
        for key in bounded:
            claims = bound_claims([record[key] for record in records], self.claim_limit)
            for record, claim in zip(records, claims, strict=True):
                record[key] = claim
        return even_out(records)

    def rebuilt(
        self,
        round: Round,
        verdicts: dict[int, Verdict],
        replies: Mapping[int, Reply],
        sent: Mapping[int, Weights],
    ) -> list[Contribution]:
        """Weight and scale the accepted updates as their verdicts say."""
        accepted = [update for update in round.updates if verdicts[update.node].accepted]
        count = self.terms.count
        reported = [replies[u.node].metrics | {count: u.examples} for u in accepted]
        contributions = []
        for update, (metrics, replaced) in zip(
            accepted, self.evened(reported, self.terms.positive), strict=True
        ):
            verdict, weights = verdicts[update.node], update.weights
            if verdict.scale != 1:
                weights = rescale(weights, round.model, verdict.scale, round.bench.parameter_keys)
            if verdict.weight is not None:
                metrics[count] = verdict.weight
            if replaced:
                evidence = {**verdict.evidence, "metrics-replaced": replaced}
                verdicts[update.node] = replace(verdict, evidence=evidence)
            arrays = {
                key: replies[update.node].arrays[key]
                if value is sent[update.node][key]
                else encode(value)
                for key, value in as_floats(weights).items()
            }
            contributions.append(Contribution(update.node, arrays, metrics, weights))
        return contributions

    def equalized(
        self,
        model: Weights,
        updates: Sequence[Update],
        asked: Collection[int],
        replies: Mapping[int, Reply],
    ) -> list[Contribution]:
        """Give every sampled node the same weight, and let a dropped one count as no change.

        The noise is sized for that. Any other course would let one node move the mean further.
        """
        sent = {update.node: update.weights for update in updates}
        nodes = [*sent, *sorted(set(asked) - sent.keys())]
        fixed = dict.fromkeys(self.terms.flags, 0)
        reported = [replies[node].metrics if node in sent else {} for node in nodes]
        reported = [
            metrics | {key: int(bool(metrics.get(key))) for key in fixed} | {self.terms.count: 1}
            for metrics in reported
        ]
        models = (_distinct(sent.get(node, model), model) for node in nodes)
        return [
            Contribution(node, _encoded(weights), metrics, weights)
            for node, weights, (metrics, _) in zip(nodes, models, even_out(reported), strict=True)
        ]


def as_floats(weights: Weights) -> Weights:
    """Some strategies do arithmetic in place, which fails on a model's integer counters."""
    return {k: v if v.is_floating_point() else v.double() for k, v in weights.items()}


def _encoded(weights: Weights) -> dict[str, bytes]:
    return {key: encode(value) for key, value in as_floats(weights).items()}


def _distinct(weights: Weights, model: Weights) -> Weights:
    """Flower's clipping divides by an update's length, so one of none gets a millionth."""
    keys = [key for key, value in model.items() if value.is_floating_point() and value.numel()]
    if any((weights[key] - model[key]).abs().max() > 1e-15 for key in keys):
        return weights
    return weights | {keys[0]: model[keys[0]] + 1e-6 * (1 + model[keys[0]].abs())}
