"""All that one report is made from, and the plain statements that follow from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from flwr_sepal.errors import SetupError
from flwr_sepal.report.exhibits import Exhibits
from flwr_sepal.report.nodes import KINDS, UNJUDGED, NodeHistory
from flwr_sepal.report.watching import as_it_happened, watched
from flwr_sepal.report.wording import abridged, count, numbered, ranges, share
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.folder import Row, RunFolder, summarize
from flwr_sepal.store.migrations import upgraded_round

_LETTERS, _MOST_REMOVED = "ABCDEFGHJKLM", 8
_ORDERS = {"ban": "banned", "pardon": "pardoned"}
_REPAIRS = {
    "updates-retracted": "Earlier updates were taken back out of the model",
    "updates-given-back": "Retracted updates were put back",
    "triggers-unlearned": "The model was trained to ignore a trigger",
}


@dataclass(frozen=True)
class Recovered:
    """A trigger's picture, and the nodes whose latest verdict for its target shows it."""

    letter: str
    png: bytes
    target: int | None
    nodes: Sequence[int]


@dataclass(frozen=True)
class Story:
    """`settings` is None outside the app, where nothing is known of attackers or a test set.
    `events` are the lines of an audit log."""

    name: str
    defense: str
    records: Sequence[Row]
    pictures: Mapping[str, bytes]
    exhibits: Exhibits = field(default_factory=Exhibits)
    settings: Row | None = None
    events: Sequence[Row] = ()

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Read the folder of a run, or that of a `Defended` strategy."""
        log = AuditFolder(folder.path)
        events = [event for _, event in log.events()]
        if log.holds_log:
            settings, rows = None, [event for event in events if event["event"] == "round"]
            defense = next((e["defense"] for e in reversed(events) if "defense" in e), "")
        else:
            settings, rows = folder.config(), folder.rounds()
            defense = settings["defense"]
        if not rows:
            raise SetupError(f"the run in {folder.path} has not finished a round yet")
        stored = folder.exhibits()
        exhibits = Exhibits.model_validate_json(stored) if stored else Exhibits()
        return cls(folder.path.name, defense, rows, folder.triggers(), exhibits, settings, events)

    @cached_property
    def rows(self) -> list[Row]:
        return [as_it_happened(upgraded_round(record)) for record in self.records]

    @cached_property
    def watched(self) -> list[int]:
        """The rounds in watch mode."""
        return [row["round"] for row in self.rows if watched(row)]

    @cached_property
    def names(self) -> dict[int, str]:
        """A name belongs to the last node that had it."""
        given = (each.get("names", {}) for each in self.events or self.rows)
        holders = {name: int(node) for names in given for node, name in names.items()}
        return {node: name for name, node in holders.items()}

    def who(self, node: int) -> str:
        return self.names.get(node, f"node {node}")

    def listed(self, nodes: Iterable[int], most: int = 12) -> str:
        """Name the nodes that have names, and give the others' ids as ranges."""
        distinct = set(nodes)
        named = abridged(sorted(self.names[node] for node in distinct & self.names.keys()), most)
        return ", ".join(filter(None, [named, ranges(distinct - self.names.keys(), most)]))

    def whom(self, nodes: Sequence[int]) -> str:
        return self.listed(nodes) if self.names.keys() & nodes else numbered("node", nodes)

    def orders(self, node: int | None = None) -> list[Row]:
        """The operator's bans and pardons of one node or of all, each `after` some round."""
        orders, after = list[Row](), 0
        for event in self.events:
            if event["event"] == "round":
                after = event["round"]
            elif event["event"] in _ORDERS and node in (None, event["node"]):
                orders.append({**event, "verb": _ORDERS[event["event"]], "after": after})
        return orders

    @cached_property
    def banned(self) -> list[int]:
        """The nodes whose latest order is a ban."""
        latest = {order["node"]: order["event"] for order in self.orders()}
        return [node for node, event in latest.items() if event == "ban"]

    @cached_property
    def summary(self) -> Row | None:
        return summarize(self.rows) if self.settings else None

    @property
    def unfinished(self) -> bool:
        return bool(self.settings and len(self.rows) < self.settings["rounds"])

    @cached_property
    def verdicts(self) -> list[Row]:
        return [{"round": row["round"], **each} for row in self.rows for each in row["verdicts"]]

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds of verdict that occur, the gravest first."""
        return sorted({verdict["kind"] for verdict in self.verdicts}, key=list(KINDS).index)

    @property
    def accuses(self) -> bool:
        return any(node.accused for node in self.nodes)

    @cached_property
    def nodes(self) -> list[NodeHistory]:
        """Every node that took part, attackers first."""
        sent = defaultdict(list)
        for verdict in self.verdicts:
            sent[verdict["node"]].append(verdict)
        histories = [NodeHistory(node, own) for node, own in sent.items()]
        return sorted(histories, key=lambda e: (e.role, self.names.get(e.node, ""), e.node))

    def noted(self) -> list[NodeHistory]:
        """The nodes with any verdict but acceptance, the gravest and the most frequent first."""

        def gravity(node: NodeHistory) -> tuple[int, int]:
            times = sum(verdict["kind"] == node.kinds[0] for verdict in node.verdicts)
            return list(KINDS).index(node.kinds[0]), -times

        return sorted((node for node in self.nodes if node.kinds != ["accepted"]), key=gravity)

    def aim(self, label: int | None) -> str:
        """Name a class as the data does."""
        if label is None:
            return "each class's own target"
        names = self.exhibits.classes
        named = 0 <= label < len(names) and names[label] != str(label)
        return f"class {label} ({names[label]})" if named else f"class {label}"

    def judged(self, role: str) -> list[Row]:
        """The verdicts on the well-formed updates of attackers, or of honest nodes."""
        return [v for v in self.verdicts if v.get("role") == role and v["kind"] not in UNJUDGED]

    def headline(self) -> str:
        """Count the nodes that had each kind of verdict at least once."""
        counts = {k: sum(k in node.kinds for node in self.nodes) for k in self.kinds}
        parts = [
            f"{number} {KINDS[kind].of_nodes.format(were='was' if number == 1 else 'were')}"
            for kind, number in counts.items()
            if kind != "accepted"
        ]
        if not parts:
            return f"Every update of the {count(len(self.nodes), 'node')} was accepted."
        return f"Of {count(len(self.nodes), 'node')}, {', '.join(parts)}, in at least one round."

    def remarks(self) -> Iterator[str]:
        if self.defense in ("fedavg", "oracle", "Defense"):
            yield "No defense judged the updates."
        if self.defense == "oracle":
            yield "As a reference, this run drops the attackers' replies, so they show as absent."
        for role, start in (("attacker", "Attackers' updates"), ("honest", "Honest updates")):
            if judged := self.judged(role):
                out = [verdict for verdict in judged if not verdict["accepted"]]
                some, of = (len({verdict["node"] for verdict in each}) for each in (out, judged))
                nodes = f", from {some} of {count(of, 'node')}" if out else ""
                alarms = " (false alarms)" * (role == "honest")
                yield f"{start} left out{alarms}: {share(len(out), len(judged))}{nodes}."
        if self.banned:
            yield f"Banned at present: {self.whom(self.banned)}."
        if self.accuses:
            yield self.false_alarms()
        if repaired := [row["round"] for row in self.rows if row["repaired"]]:
            yield f"The defense changed the aggregate in {numbered('round', repaired)}."
        for key, sentence in _REPAIRS.items():
            if rounds := [row["round"] for row in self.rows if row["repair"].get(key)]:
                yield f"{sentence} in {numbered('round', rounds)}."
        if stalled := [row["round"] for row in self.rows if not row["aggregated"]]:
            yield f"Nothing was aggregated in {numbered('round', stalled)}."

    def false_alarms(self) -> str:
        start = "A verdict can be a false alarm."
        if not (measured := self.rows[-1].get("false-alarms")):
            return f"{start} How often that happens was not measured for this defense."
        return (
            f"{start} With its default options, this defense was measured to exclude an honest "
            f"node at least once in {share(*measured)} federations without attackers."
        )

    def pictures_of(self, node: NodeHistory) -> dict[int | None, str]:
        """Name the latest picture for each target that a node's verdicts show."""
        shown = (verdict for verdict in node.verdicts if verdict.get("trigger") in self.pictures)
        return {verdict["target"]: verdict["trigger"] for verdict in shown}

    @cached_property
    def recovered(self) -> list[Recovered]:
        """The pictures that concern the most nodes."""
        nodes = defaultdict(list)
        for history in self.nodes:
            for target, name in self.pictures_of(history).items():
                nodes[name, target].append(history.node)
        ranked = sorted(nodes.items(), key=lambda pair: -len(pair[1]))
        return [
            Recovered(letter, self.pictures[name], target, own)
            for letter, ((name, target), own) in zip(_LETTERS, ranked, strict=False)
        ]

    def removed(self) -> list[tuple[bytes, str]]:
        """The pictures that the latest repair was aimed at, each with a caption."""
        return [
            (png, f"For {self.aim(each['target'])}; repaired against in round {row['round']}")
            for row in [row for row in self.rows if row["removed"]][-1:]
            for each in row["removed"][:_MOST_REMOVED]
            if (png := self.pictures.get(each["trigger"]))
        ]

    def seconds(self) -> dict[str, float]:
        spent: dict[str, float] = defaultdict(float)
        for row in self.rows:
            if "client_seconds" in row:
                spent["clients' training"] += row["client_seconds"]
            for stage, seconds in row["seconds"].items():
                spent[f"server: {stage}"] += seconds
        return dict(spent)
