"""The Grid that the strategy sees. It keeps the experiment's knowledge away from the defense."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from client_app.protocol import BRIEFING, TRIGGER
from flwr_sepal.lab import (
    SHOT_LEAD,
    Campaign,
    ExchangeGrid,
    Layout,
    MalformedError,
    Reply,
    Row,
    to_record,
)
from flwr_sepal.toolkit import derive_seed, snapshot, weighted_mean
from server_app.roster import Member, Roster


class Harness(ExchangeGrid):
    """Shows nodes under their lasting names, briefs attackers on the way out, and takes what
    scoring needs off the replies on the way back."""

    def __init__(self, roster: Roster, campaign: Campaign, layout: Layout) -> None:
        self.roster, self.settings, self.campaign = roster, roster.settings, campaign
        self.client_seconds, self._layout = 0.0, layout
        self._members: dict[int, Member] = {}
        self._available: list[int] = []
        self._attacking = False
        self._updates_sent: Counter[int] = Counter()

    def begin_round(self, number: int) -> None:
        """Decide who can be sampled, and whether attackers attack."""
        settings = self.settings
        self._members = {member.name: member for member in self.roster.members()}
        self._available, self.client_seconds = list(self._members), 0.0
        if self.roster.simulated:  # Flower's strategies sample from the global generator
            random.seed(derive_seed(settings.seed, "sample", number))
        since = number - settings.attack_start
        within = since >= 0 and (settings.attack_end == "auto" or number <= settings.attack_end)
        self._attacking = {
            "random": within,
            "fixed": within and since % settings.attack_period == 0,
            "single-shot": number == settings.rounds - SHOT_LEAD,
        }[settings.participation]
        attackers = [name for name, member in self._members.items() if member.rank is not None]
        honest = [name for name in self._members if name not in attackers]
        if settings.participation != "random" and self._attacking and attackers:
            self._available = [
                random.choice(attackers),
                *random.sample(honest, settings.sampled - 1),
            ]
        elif settings.participation == "fixed":
            self._available = honest

    def role(self, name: int) -> str:
        """Say what a node is this round: honest, an attacker, or an attacker lying dormant."""
        if self._members[name].rank is None:
            return "honest"
        awake = self._attacking and not self.campaign.attack.sleeps(self._updates_sent[name])
        return "attacker" if awake else "dormant"

    def end_round(self, row: Row) -> None:
        self._updates_sent.update(verdict["node"] for verdict in row["verdicts"])

    def get_node_ids(self) -> list[int]:
        return sorted(self._available)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        outgoing = {self._members[m.metadata.dst_node_id]: m for m in messages}
        if not outgoing:  # every sampled node is banned
            return []
        share = sum(self.role(member.name) == "attacker" for member in outgoing) / len(outgoing)
        dropped = {m for m in outgoing if self.settings.defense == "oracle" and m.rank is not None}
        # A dropped attacker need not train at all, unless its trigger learns from doing so.
        asked = {
            m.address: m for m in outgoing if m not in dropped or self.campaign.learns_triggers
        }
        briefed = [self._brief(member, outgoing[member], share) for member in asked.values()]
        replies = {
            asked[reply.metadata.src_node_id]: reply
            for reply in self.roster.grid.send_and_receive(briefed, timeout=timeout)
            if reply.metadata.src_node_id in asked
        }
        replies = dict(sorted(replies.items(), key=lambda pair: pair[0].name))
        self._debrief({m: reply.content for m, reply in replies.items() if reply.has_content()})
        # Answering the strategy's own message puts the node's lasting name on the reply.
        return [
            Message(
                reply.content if reply.has_content() else reply.error, reply_to=outgoing[member]
            )
            for member, reply in replies.items()
            if member not in dropped
        ]

    def _brief(self, member: Member, message: Message, share: float) -> Message:
        briefing: dict[str, Any] = {
            "clients": self.settings.nodes,
            "attackers": self.settings.malicious,
            "shape": list(self._layout.shape),
            "classes": list(self._layout.names),
        }
        content = RecordDict(dict(message.content))
        if member.rank is not None and self.role(member.name) == "attacker":
            briefing |= {"rank": member.rank, "share": share}
            if self.campaign.learns_triggers and message.metadata.message_type == MessageType.TRAIN:
                content[TRIGGER] = to_record(snapshot(self.campaign.backdoor(member.rank).trigger))
        content[BRIEFING] = ConfigRecord(briefing)
        return Message(content, member.address, message.metadata.message_type)

    def _debrief(self, contents: dict[Member, RecordDict]) -> None:
        """Strip the harness's records. Colluders' tuned triggers are averaged into one."""
        tuned = defaultdict(list)
        for member, content in contents.items():
            seconds = content.config_records.pop(BRIEFING, ConfigRecord()).get("seconds")
            if isinstance(seconds, float) and 0 <= seconds <= self.settings.timeout:
                self.client_seconds += seconds
            record = content.array_records.pop(TRIGGER, None)
            if record is not None and member.rank is not None:
                trigger = self.campaign.backdoor(member.rank).trigger
                sent = Reply(arrays={key: array.data for key, array in record.items()})
                with suppress(MalformedError):
                    tuned[trigger].append(sent.weights(snapshot(trigger)))
        for trigger, versions in tuned.items():
            if versions:
                trigger.load_state_dict(weighted_mean(versions, [1.0] * len(versions)))
