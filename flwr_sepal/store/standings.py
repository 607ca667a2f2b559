"""Where each site and the model stand, as follows from the events of an audit log.

A running server and `sepal status` read the same events here, so alerts and status agree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.folder import Row

ORDERS = ("ban", "pardon")
STALLED_ROUNDS = 3

_STANDINGS = {"accepted": "accepted", "suspected": "suspected"}
_STANDINGS |= dict.fromkeys(("excluded", "sabotage"), "excluded")
_FINDINGS = {
    "backdoor found": "the global model has a backdoor",
    "backdoor removed": "a backdoor was found in the global model, and removed",
}


class AlertKind(StrEnum):
    SUSPECTED = "suspected"
    EXCLUDED = "excluded"
    CLEARED = "cleared"
    BACKDOOR_FOUND = "backdoor found"
    BACKDOOR_REMOVED = "backdoor removed"
    STALLED = "stalled"


@dataclass(frozen=True)
class Alert:
    """What `on_alert` is called with. `node`, and `name` if it has one, say whom it concerns."""

    kind: AlertKind
    round: int
    message: str
    node: int | None = None
    name: str | None = None


@dataclass
class Site:
    standing: str = "unjudged"
    """Or accepted, suspected, excluded or banned. A silent or malformed reply changes nothing."""
    since: int = 0
    reason: str = ""
    enforced: bool = False
    """Whether the standing has been acted on."""
    latest: str | None = None
    """The kind of its latest verdict."""
    latest_round: int | None = None


@dataclass
class Standings:
    mode: str = "enforce"
    names: dict[int, str] = field(default_factory=dict)
    sites: dict[int, Site] = field(default_factory=dict)
    round: int = 0
    time: str | None = None
    """When the latest round ended."""
    model: str = "not examined"
    examined_in: int | None = None
    fruitless: int = 0
    """How many of the latest rounds have trained nothing."""
    why_fruitless: str = ""

    @classmethod
    def read(cls, folder: AuditFolder) -> Self:
        standings = cls()
        for _, event in folder.events():
            standings.follow(event)
        return standings

    @property
    def stalled(self) -> bool:
        return self.fruitless >= STALLED_ROUNDS

    def follow(self, event: Row) -> list[Alert]:
        """Take in one event, and return an alert for each change that an operator should know."""
        self.mode = event.get("mode", self.mode)
        for node, name in event.get("names", {}).items():
            self.names = {n: old for n, old in self.names.items() if old != name}
            self.names[int(node)] = name
            self.sites.setdefault(int(node), Site())
        if event["event"] == "round":
            self.round, self.time = event["round"], event.get("time")
            return [*self._verdicts(event), *self._model(event)]
        return list(self._order(event)) if event["event"] in ORDERS else []

    def find(self, wanted: int | str) -> int:
        """Return the id of the site with this name or id."""
        text = str(wanted).strip()
        known = {str(node): node for node in self.sites} | {v: k for k, v in self.names.items()}
        if text not in known:
            remedy = suggest(text, known) if known else "no site has taken part or been named yet"
            raise SetupError(f"no site has the name or id {text!r}; {remedy}")
        return known[text]

    def _verdicts(self, row: Row) -> Iterator[Alert]:
        enforced = self.mode == "enforce"
        for site in self.sites.values():
            if site.standing == "banned":
                site.enforced = enforced
        for verdict in row["verdicts"]:
            node, kind, reason = verdict["node"], verdict["kind"], verdict["reason"]
            site = self.sites.setdefault(node, Site())
            site.latest, site.latest_round = kind, self.round
            if site.standing == "banned":
                site.enforced &= kind == "banned"  # else the order came in this very round
            elif standing := _STANDINGS.get(kind):
                changed = standing != site.standing
                if standing == "accepted" and site.standing in ("suspected", "excluded"):
                    yield self._alert(AlertKind.CLEARED, "is cleared", node)
                elif standing == "suspected" and changed:
                    yield self._alert(AlertKind.SUSPECTED, f"is suspected: {reason}", node)
                elif standing == "excluded" and (changed or enforced != site.enforced):
                    verb = "is" if enforced else "would be"
                    yield self._alert(AlertKind.EXCLUDED, f"{verb} excluded: {reason}", node)
                site.since = self.round if changed else site.since
                site.standing, site.reason, site.enforced = standing, reason, enforced

    def _model(self, row: Row) -> Iterator[Alert]:
        if (found := row["model"]) != "not examined":
            if found != self.model and found in _FINDINGS:
                yield Alert(AlertKind(found), self.round, _FINDINGS[found])
            self.model, self.examined_in = found, self.round
        self.why_fruitless = row["fruitless"]
        self.fruitless = self.fruitless + 1 if self.why_fruitless else 0
        if self.fruitless == STALLED_ROUNDS:
            text = f"training has stalled for {STALLED_ROUNDS} rounds: {self.why_fruitless}"
            yield Alert(AlertKind.STALLED, self.round, text)

    def _order(self, event: Row) -> Iterator[Alert]:
        site = self.sites.setdefault(node := event["node"], Site())
        site.since, site.enforced = self.round + 1, False
        if event["event"] == "ban":
            site.standing, site.reason = "banned", "the operator's order"
            later = ", which has no effect in watch mode" * (self.mode == "watch")
            yield self._alert(AlertKind.EXCLUDED, f"is banned by the operator{later}", node)
        else:
            site.standing, site.reason = "accepted", "pardoned by the operator"
            yield self._alert(AlertKind.CLEARED, f"is {site.reason}", node)

    def _alert(self, kind: AlertKind, text: str, node: int) -> Alert:
        message = f"{label(node, self.names)} {text}".removesuffix(": ")
        return Alert(kind, self.round, message, node, self.names.get(node))


def label(node: int, names: Mapping[int, str]) -> str:
    return f"{names[node]} (node {node})" if node in names else f"node {node}"
