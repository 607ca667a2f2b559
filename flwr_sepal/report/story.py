"""All that one report is made from, and the plain statements that follow from it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from flwr_sepal.errors import SetupError
from flwr_sepal.report.exhibits import Exhibits
from flwr_sepal.report.measures import WORKING_ATTACK
from flwr_sepal.store.folder import Row, RunFolder, summarize

_MOST_PICTURES = 8


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class NodeHistory:
    node: int
    role: str
    updates: int
    rejections: list[Row]


@dataclass(frozen=True)
class Story:
    """`settings` is None outside the app, where nothing is known of attackers or a test set."""

    name: str
    defense: str
    rows: Sequence[Row]
    pictures: Mapping[str, bytes]
    exhibits: Exhibits = field(default_factory=Exhibits)
    settings: Row | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        settings, rows, stored = folder.config(), folder.rounds(), folder.exhibits()
        if not rows:
            raise SetupError(f"the run in {folder.path} has not finished a round yet")
        exhibits = Exhibits.model_validate_json(stored) if stored else Exhibits()
        return cls(
            folder.path.name, settings["defense"], rows, folder.triggers(), exhibits, settings
        )

    @cached_property
    def summary(self) -> Row | None:
        return summarize(self.rows) if self.settings else None

    @cached_property
    def verdicts(self) -> list[Row]:
        return [{"round": row["round"], **each} for row in self.rows for each in row["verdicts"]]

    @cached_property
    def nodes(self) -> list[NodeHistory]:
        """Every node that took part, attackers first."""
        sent = defaultdict(list)
        for verdict in self.verdicts:
            sent[verdict["node"]].append(verdict)
        histories = [
            NodeHistory(node, _role(own), len(own), [v for v in own if not v["accepted"]])
            for node, own in sent.items()
        ]
        return sorted(histories, key=lambda each: (each.role, each.node))

    def aim(self, label: int | None) -> str:
        """Name a class as the data does."""
        if label is None:
            return "each class's own target"
        names = self.exhibits.classes
        named = 0 <= label < len(names) and names[label] != str(label)
        return f"class {label} ({names[label]})" if named else f"class {label}"

    @property
    def backdoored(self) -> bool:
        attacked = any(node.role == "attacker" for node in self.nodes)
        return bool(
            self.summary and attacked and self.summary["attack_success_rate"] >= WORKING_ATTACK
        )

    def headline(self) -> str:
        rejected = [verdict for verdict in self.verdicts if not verdict["accepted"]]
        total, sharing = len({verdict["node"] for verdict in rejected}), defaultdict(set)
        for verdict in filter(lambda each: each.get("trigger"), rejected):
            sharing[verdict["target"]].add(verdict["node"])
        if not total:
            return "No node was rejected"
        start = f"{count(total, 'node')} rejected"
        if not sharing:
            ((reason, _),) = Counter(each["reason"][:100] for each in rejected).most_common(1)
            return f"{start}; the usual reason: {reason}"
        target, nodes = max(sharing.items(), key=lambda pair: len(pair[1]))
        who = f"{len(nodes)} of them" if len(nodes) < total else "they" if total > 1 else "it"
        others = f", and there are triggers for {count(len(sharing) - 1, 'other target')}"
        verb = "share" if len(nodes) > 1 else "carries"
        return (
            f"{start}; {who} {verb} a trigger for {self.aim(target)}{others * (len(sharing) > 1)}"
        )

    def remarks(self) -> Iterator[str]:
        if self.settings and self.summary:
            if len(self.rows) < self.settings["rounds"]:
                yield f"This is unfinished: {len(self.rows)} of {self.settings['rounds']} rounds."
            attackers = [node for node in self.nodes if node.role == "attacker"]
            honest = sum(bool(node.rejections) for node in self.nodes if node.role == "honest")
            caught = sum(bool(node.rejections) for node in attackers)
            if attackers:
                yield (
                    f"In truth, the rejected nodes are {caught} of "
                    f"{count(len(attackers), 'attacker')} and {count(honest, 'honest node')}."
                )
            else:
                yield "No attacker's update reached the server."
        elif self.rows:
            yield f"This covers rounds {self.rows[0]['round']} to {self.rows[-1]['round']}."
        if self.defense in ("fedavg", "oracle", "Defense"):
            yield "No defense judged the updates."
        if repairs := sum(bool(row.get("repaired")) for row in self.rows):
            yield f"The defense changed the aggregate in {count(repairs, 'round')}."

    def recovered(self) -> list[dict[str, Any]]:
        """Return the pictures that rejected the most nodes, and those of the latest repair."""
        uses = defaultdict(list)
        for verdict in reversed(self.verdicts):
            if verdict.get("trigger") in self.pictures:
                uses[verdict["trigger"]].append(verdict)
        shown = {
            name: (
                own[0]["target"],
                f"rejected {count(len({v['node'] for v in own}), 'node')} "
                f"from round {own[-1]['round']}",
            )
            for name, own in sorted(uses.items(), key=lambda pair: -len(pair[1]))[:_MOST_PICTURES]
        }
        for row in [row for row in self.rows if row.get("removed")][-1:]:
            for each in row["removed"][:_MOST_PICTURES]:
                if each["trigger"] in self.pictures:
                    shown.setdefault(
                        each["trigger"], (each["target"], f"removed in round {row['round']}")
                    )
        return [
            {"png": self.pictures[name], "aim": self.aim(target), "use": use}
            for name, (target, use) in shown.items()
        ]

    def seconds(self) -> dict[str, float]:
        spent: dict[str, float] = defaultdict(float)
        for row in self.rows:
            if "client_seconds" in row:
                spent["clients' training"] += row["client_seconds"]
            for stage, seconds in row["seconds"].items():
                spent[f"server: {stage}"] += seconds
        return dict(spent)


def _role(verdicts: Sequence[Row]) -> str:
    roles = {verdict.get("role", "") for verdict in verdicts}
    return "attacker" if roles & {"attacker", "dormant"} else min(roles)
