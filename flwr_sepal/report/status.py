"""Whether a run's last model may be used: what is known of it, what is not, and what to do next."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from flwr_sepal.report.measures import WORKING_ATTACK
from flwr_sepal.report.story import Story
from flwr_sepal.report.watching import watched
from flwr_sepal.report.wording import numbered
from flwr_sepal.store.folder import Row

_STOPPED_ATTACK = 10  # ASR under which an attack has failed
_ABOVE_CHANCE = 10  # points of MA that show a model to have learned


class Conclusion(NamedTuple):
    """`title` takes the word final or latest."""

    label: str
    level: Literal["bad", "unsure", "good"]
    title: str
    next_step: str


_SCAN = "examine it on clean images of your own, with sepal scan or flwr_sepal.scan"
_REPAIR = (
    "Do not use this model. Train again without the attackers or with another defense, or repair "
    "it with sepal purify or flwr_sepal.purify and examine it again."
)
BACKDOORED = Conclusion("backdoor", "bad", "The {} model has a backdoor", _REPAIR)
FOUND = Conclusion("backdoor found", "bad", "A backdoor was found, and not removed", _REPAIR)
PARTLY = Conclusion("partial backdoor", "bad", "The {} model often obeys the trigger", _REPAIR)
INACCURATE = Conclusion(
    "inaccurate",
    "unsure",
    "The {} model is too inaccurate to rely on",
    "Train longer, or see below whether training stalled or most updates were left out.",
)
UNCLEAR = Conclusion(
    "unclear",
    "unsure",
    "The attack's success cannot be told from the {} model's errors",
    "Compare its ASR with that of the same run under defense=oracle.",
)
WITHSTOOD = Conclusion(
    "attack failed", "good", "The attack failed on the {} model", f"Before using it, {_SCAN}."
)
REMOVED = Conclusion(
    "backdoor removed", "good", "A backdoor was found and removed", f"Before using it, {_SCAN}."
)
NONE_FOUND = Conclusion(
    "none found", "good", "No backdoor was found in the {} model", f"Before using it, {_SCAN}."
)
UNEXAMINED = Conclusion(
    "not examined",
    "unsure",
    "The {} model was not examined for a backdoor",
    f"Do not use it until you {_SCAN}.",
)
WATCHED = Conclusion(
    "only watched",
    "unsure",
    "The {} model holds updates that the defense would have left out",
    f"Ask the flagged sites about their data, and switch to enforce mode. Do not use this model "
    f"until you {_SCAN}.",
)
_EXAMINATIONS = {
    "backdoor found": (FOUND, "found a backdoor that it did not remove"),
    "backdoor removed": (REMOVED, "found a backdoor and removed it"),
    "none found": (NONE_FOUND, "found no backdoor"),
}


@dataclass(frozen=True)
class Status:
    """Only the last model counts: a mean of rounds hides a backdoor that came late."""

    story: Story

    @property
    def which(self) -> str:
        """Outside the app, nothing says whether training has ended."""
        return "final" if self.story.settings and not self.story.unfinished else "latest"

    @cached_property
    def conclusion(self) -> Conclusion:
        examined, last = self._examined, self.story.rows[-1]
        seen = _EXAMINATIONS[examined["model"]][0] if examined else UNEXAMINED
        success = last["attack_success_rate"] if self._attacked else 0
        if success >= WORKING_ATTACK:
            return BACKDOORED
        if seen is FOUND:
            return FOUND
        if success >= _STOPPED_ATTACK and success > 100 - last["main_accuracy"]:
            return PARTLY  # more often than it errs at all
        if self._inaccurate:
            return INACCURATE
        if self._attacked:
            return UNCLEAR if success >= _STOPPED_ATTACK else WITHSTOOD
        if watched(last) and "flagged" in self.story.kinds:
            return WATCHED
        return UNEXAMINED if self._changed_since else seen

    @property
    def title(self) -> str:
        return self.conclusion.title.format(self.which)

    def findings(self) -> Iterator[str]:
        story, last = self.story, self.story.rows[-1]
        if not story.settings:
            yield f"This covers {numbered('round', (row['round'] for row in story.rows))}."
        elif story.unfinished:
            yield f"This is unfinished: {len(story.rows)} of {story.settings['rounds']} rounds."
        if story.watched:
            yield f"The defense only watched in {numbered('round', story.watched)}."
        if self._attacked:
            yield (
                f"The {self.which} model sends {last['attack_success_rate']:.1f}% of triggered "
                "test images to the attackers' class."
            )
        elif story.settings:
            yield "None of the experiment's own attackers sent an update."
        if self._inaccurate:
            yield f"It is right on only {last['main_accuracy']:.1f}% of clean test images."
        if examined := self._examined:
            yield (
                f"The defense examined the model of round {examined['round']} and "
                f"{_EXAMINATIONS[examined['model']][1]}."
                + " The model has changed since."
                * self._changed_since
            )
        else:
            yield "The defense reported no examination of the model itself."
        if cured := [
            r["round"] for r in story.rows if r["model"] == "backdoor removed" and r is not examined
        ]:
            yield f"Earlier, it removed a backdoor in {numbered('round', cured)}."
        if self.conclusion is UNEXAMINED and story.accuses:
            yield "Some updates looked harmful, and earlier ones like them may have been used."

    def limits(self) -> Iterator[str]:
        if self._attacked:
            yield "ASR covers only the attack that this experiment made."
        if self._examined:
            yield "An examination can miss a trigger, and can take a real feature for one."
        yield "Accepting an update does not show that it is harmless."
        if not self.story.settings:
            yield "Nothing here measures accuracy, or says which nodes are in truth malicious."

    @cached_property
    def _attacked(self) -> bool:
        return any(verdict.get("role") == "attacker" for verdict in self.story.verdicts)

    @property
    def _inaccurate(self) -> bool:
        """Wrong more often than right, or little better than a guess."""
        chance = 100 / len(self.story.exhibits.classes) if self.story.exhibits.classes else 0
        accuracy: float = self.story.rows[-1].get("main_accuracy", 100)
        return accuracy < max(50, chance + _ABOVE_CHANCE)

    @cached_property
    def _examined(self) -> Row | None:
        return next((r for r in reversed(self.story.rows) if r["model"] in _EXAMINATIONS), None)

    @property
    def _changed_since(self) -> bool:
        changes = (r for r in reversed(self.story.rows) if r["aggregated"] or r is self._examined)
        return next(changes, None) is not self._examined
