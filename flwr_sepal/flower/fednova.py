"""FedNova (Wang et al., 2020), which Flower does not have."""

from collections.abc import Iterable
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flwr_sepal.defense.screening import bound_claims
from flwr_sepal.flower.arrays import to_record, to_weights
from flwr_sepal.nn.weights import Weights, is_statistic, rescale, weighted_mean

STEPS_KEY = "local-steps"


def normalized_mean(
    origin: Weights, models: list[Weights], examples: list[float], steps: list[float]
) -> Weights:
    """Average the changes per local step, then take the clients' mean number of steps.

    BatchNorm statistics and counters do not come from gradients, and are plainly averaged.
    """
    mean_steps = sum(n * tau for n, tau in zip(examples, steps, strict=True)) / sum(examples)
    keys = [key for key in origin if origin[key].is_floating_point() and not is_statistic(key)]
    rescaled = [
        rescale(model, origin, mean_steps / tau, keys)
        for model, tau in zip(models, steps, strict=True)
    ]
    return weighted_mean(rescaled, examples)


class FedNova(FedAvg):
    """FedAvg that corrects for unequal local work. Clients report the metric ``local-steps``."""

    required_metrics = (STEPS_KEY,)
    _origin: ArrayRecord

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._origin = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        valid, _ = self._check_and_log_replies(replies, is_train=True)
        if not valid:
            return None, None
        contents = [reply.content for reply in valid]
        metrics = [next(iter(content.metric_records.values())) for content in contents]
        mean = normalized_mean(
            to_weights(self._origin),
            [to_weights(next(iter(content.array_records.values()))) for content in contents],
            [cast(float, record[self.weighted_by_key]) for record in metrics],
            bound_claims([max(1.0, cast(float, record[STEPS_KEY])) for record in metrics]),
        )
        return to_record(mean), self.train_metrics_aggr_fn(contents, self.weighted_by_key)
