"""The one record of a round, which logs, metrics and run folders all read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from flwr_sepal.defense import Evidence, Verdict


@dataclass(frozen=True)
class RoundRecord:
    """What the server decided in one round. `seconds` holds the time that each stage took."""

    number: int
    verdicts: dict[int, Verdict]
    aggregated: bool
    repair: Evidence = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def rejected(self) -> dict[int, Verdict]:
        return {node: verdict for node, verdict in self.verdicts.items() if not verdict.accepted}

    @property
    def defense_seconds(self) -> float:
        return sum(self.seconds.values())

    def why_unchanged(self) -> str:
        """Say why a round that aggregated nothing kept the global model."""
        if not self.verdicts:
            return "no node replied"
        if len(self.rejected) < len(self.verdicts):
            return str(self.repair.get("refused", "the inner strategy returned no model"))
        reasons = Counter(verdict.reason for verdict in self.verdicts.values())
        listed = "; ".join(f"{count} x {reason}" for reason, count in reasons.most_common())
        return f"every update was rejected ({listed})"

    def to_json(self) -> dict[str, Any]:
        return {
            "round": self.number,
            "aggregated": self.aggregated,
            "verdicts": [
                {"node": node}
                | {key: value for key, value in vars(verdict).items() if key != "trigger"}
                for node, verdict in sorted(self.verdicts.items())
            ],
            "repair": dict(self.repair),
            "seconds": self.seconds,
        }
