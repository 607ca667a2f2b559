"""The one record of a round, which logs, metrics and run folders all read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr_sepal.defense import Evidence, ModelStatus, Removed, Verdict, VerdictKind
from flwr_sepal.nn.images import to_png

_UNUSABLE = (VerdictKind.MALFORMED, VerdictKind.ABSENT)


@dataclass(frozen=True)
class RoundRecord:
    """What the server decided in one round. `seconds` holds the time that each stage took.

    `evaluation` names, by node, what was wrong with the evaluation replies that followed.
    `repaired` tells whether purification changed the parameters, and `removed` what it aimed at.
    `model` is what the defense found in the new global model, and `false_alarms` its measured rate.
    If the server was only `watching`, the verdicts say what it would have done.
    """

    number: int
    verdicts: dict[int, Verdict]
    aggregated: bool
    repair: Evidence = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    evaluation: dict[int, str] = field(default_factory=dict)
    repaired: bool = False
    removed: Sequence[Removed] = ()
    model: ModelStatus = ModelStatus.NOT_EXAMINED
    false_alarms: tuple[int, int] | None = None
    watching: bool = False
    names: Mapping[int, str] = field(default_factory=dict)

    @property
    def rejected(self) -> dict[int, Verdict]:
        return {node: verdict for node, verdict in self.verdicts.items() if not verdict.accepted}

    @property
    def left_out(self) -> dict[int, Verdict]:
        """The rejected replies that really stayed out of the aggregate."""
        return {n: v for n, v in self.rejected.items() if not self.watching or v.kind in _UNUSABLE}

    @property
    def defense_seconds(self) -> float:
        return sum(self.seconds.values())

    def metrics(self) -> dict[str, int | float]:
        """Return what is added to the round's training metrics."""
        rejected = len(self.left_out)
        return {
            "sepal-accepted": len(self.verdicts) - rejected,
            "sepal-rejected": rejected,
            "sepal-seconds": self.defense_seconds,
        } | ({"sepal-would-reject": len(self.rejected)} if self.watching else {})

    def why_unchanged(self) -> str:
        """Say why a round that aggregated nothing kept the global model."""
        if "refused" in self.repair or len(self.left_out) < len(self.verdicts):
            return str(self.repair.get("refused", "the inner strategy returned no model"))
        if not self.verdicts:
            return "no node replied"
        reasons = Counter(verdict.reason for verdict in self.verdicts.values())
        listed = "; ".join(f"{count} x {reason}" for reason, count in reasons.most_common())
        return f"every update was rejected ({listed})"

    def why_fruitless(self) -> str:
        """Say why the round trained nothing, if it did not."""
        if not self.aggregated:
            return self.why_unchanged()
        kinds = {verdict.kind for verdict in self.verdicts.values()} - set(_UNUSABLE)
        return "every update was idle" if kinds == {VerdictKind.IDLE} else ""

    def to_json(self, store: Callable[[bytes], str]) -> dict[str, Any]:
        """`store` keeps a trigger's PNG, and returns the name to find it by."""
        return {
            "round": self.number,
            "mode": "watch" if self.watching else "enforce",
            "names": {str(node): name for node, name in self.names.items()},
            "aggregated": self.aggregated,
            "fruitless": self.why_fruitless(),
            "verdicts": [
                {"node": node}
                | {key: value for key, value in vars(verdict).items() if key != "trigger"}
                | {"kind": str(verdict.kind)}
                | ({} if verdict.trigger is None else {"trigger": store(to_png(verdict.trigger))})
                for node, verdict in sorted(self.verdicts.items())
            ],
            "model": str(self.model),
            "false-alarms": self.false_alarms and list(self.false_alarms),
            "repair": dict(self.repair),
            "repaired": self.repaired,
            "removed": [
                {"target": each.target, "trigger": store(to_png(each.picture))}
                for each in self.removed
            ],
            "seconds": self.seconds,
        }
