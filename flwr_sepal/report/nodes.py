"""What became of each node's updates, and the words for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from flwr_sepal.report.wording import abridged, numbered
from flwr_sepal.store.folder import Row


@dataclass(frozen=True)
class Kind:
    """A kind of verdict: what it says of some nodes, what it means, and what its node can do."""

    of_nodes: str
    meaning: str
    advice: str


_CHECK_DATA = (
    "Check the site's training images for a repeated mark or pattern that goes with one class, and "
    "its training code for changes. Then tell the operator what you found."
)
KINDS = {
    "excluded": Kind(
        "{were} excluded",
        "The defense judged the update and left it out. It is a measurement, not proof of intent.",
        _CHECK_DATA,
    ),
    "flagged": Kind(
        "{were} flagged",
        "The defense would have left the update out. It was only watching, so the update was used.",
        _CHECK_DATA,
    ),
    "banned": Kind(
        "{were} banned",
        "The operator ordered the node's updates to be left out, which watch mode does not do.",
        "Ask the operator why, and for a pardon once the cause is mended.",
    ),
    "suspected": Kind(
        "{were} suspected",
        "The update was used. It looked unusual, but too little so to be left out.",
        _CHECK_DATA,
    ),
    "sabotage": Kind(
        "sent weights that training does not produce",
        "The update was left out: it was well formed, but unlike anything that training produces.",
        "Check that training starts from the model that the server sent, and does not diverge.",
    ),
    "malformed": Kind(
        "sent a malformed reply",
        "The reply could not be used: it had a wrong shape or a number such as NaN. It is no "
        "accusation.",
        "Check that the site trains the server's architecture, and that its loss stays finite.",
    ),
    "idle": Kind(
        "returned the model unchanged",
        "The node returned the model unchanged, or nearly so. It is no accusation.",
        "Check that the site finds its data, and that its learning rate is not zero.",
    ),
    "absent": Kind(
        "did not reply",
        "The node did not reply in time, or reported an error. It is no accusation.",
        "Check the site's log and its connection.",
    ),
    "accepted": Kind("{were} accepted", "The update was used.", "Nothing is needed."),
}
"""By the value of a `VerdictKind`, the gravest first. Only watch mode flags."""

_ACCUSING = ("excluded", "flagged", "suspected", "sabotage")
UNJUDGED = ("banned", "malformed", "absent")


def reading(verdict: Row, name: str) -> float | None:
    """Return a verdict's score, or a number of its evidence."""
    value = verdict["score"] if name == "score" else verdict["evidence"].get(name)
    return value if isinstance(value, int | float) else None


@dataclass(frozen=True)
class NodeHistory:
    """A node's verdicts in order, each with its `round`."""

    node: int
    verdicts: Sequence[Row]

    @property
    def role(self) -> str:
        """The truth about the node, or nothing outside an experiment."""
        roles = {verdict.get("role", "") for verdict in self.verdicts}
        return "attacker" if roles & {"attacker", "dormant"} else min(roles)

    @property
    def kinds(self) -> list[str]:
        """The kinds of its verdicts, the gravest first."""
        own = {verdict["kind"] for verdict in self.verdicts}
        return [kind for kind in KINDS if kind in own]

    @property
    def accused(self) -> bool:
        return any(kind in _ACCUSING for kind in self.kinds)

    def latest(self, kind: str) -> Row:
        return next(verdict for verdict in reversed(self.verdicts) if verdict["kind"] == kind)

    def causes(self) -> list[Row]:
        """The latest verdict of each kind but acceptance, and each reason only once."""
        latest = [self.latest(kind) for kind in self.kinds if kind != "accepted"]
        return list({verdict["reason"]: verdict for verdict in reversed(latest)}.values())[::-1]

    def course(self, most: int = 6) -> str:
        """Join the verdicts of one kind that follow each other, across rounds that it sat out."""
        stretches = []
        for kind, verdicts in groupby(self.verdicts, lambda verdict: verdict["kind"]):
            rounds = [verdict["round"] for verdict in verdicts]
            times = f" ({len(rounds)} times)" * (len(rounds) != rounds[-1] - rounds[0] + 1)
            stretches.append(
                f"{kind} in {numbered('round', range(rounds[0], rounds[-1] + 1))}{times}"
            )
        return abridged(stretches, most, "; ")
