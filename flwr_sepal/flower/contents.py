"""Put checked records into replies, under names that the inner strategy can work with."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, MetricRecord, RecordDict

_METRICS = "metrics"


class _Content(RecordDict):
    """Also answers to the names that other nodes gave its records."""

    aliases: Mapping[str, str] = {}

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name if name in self else self.aliases.get(name, name))


class Naming:
    """One name for the arrays of all replies, and another for their metrics.

    Strategies need that, and a subclass may expect the names that its own clients use. Nodes can
    use any, so the customary name wins if any node uses it, and otherwise the most frequent.
    """

    def __init__(self, contents: Iterable[RecordDict], arrays: str) -> None:
        contents = list(contents)
        for_arrays = Counter(name for each in contents for name in each.array_records)
        for_metrics = Counter(name for each in contents for name in each.metric_records)
        self._arrays = _choose(for_arrays, arrays, taken=_METRICS if arrays != _METRICS else None)
        self._metrics = _choose(for_metrics, _METRICS, taken=self._arrays)
        self._aliases = dict.fromkeys(for_arrays, self._arrays)
        self._aliases |= dict.fromkeys(for_metrics, self._metrics)

    def content(
        self, sent: RecordDict, metrics: MetricRecord, arrays: ArrayRecord | None = None
    ) -> RecordDict:
        """Keep the ConfigRecords that a node `sent`, unless their names are taken."""
        content = _Content({} if arrays is None else {self._arrays: arrays})
        content.aliases = self._aliases
        content[self._metrics] = metrics
        for name, record in sent.config_records.items():
            if name not in content:
                content[name] = record
        return content


def _choose(used: Counter[str], customary: str, taken: str | None) -> str:
    names = sorted(used.keys() - {taken}) or [customary if customary != taken else f"{taken}-2"]
    return max(names, key=lambda name: (name == customary, used[name]))
