"""Verdicts in the words that a site reads. A score of 1 is the bar for exclusion."""

from flwr_sepal.defense import Verdict, VerdictKind
from flwr_sepal.triggers.recovered import RecoveredTrigger


def _about(trigger: RecoveredTrigger) -> str:
    return f"a pattern that leads images to class {trigger.target}"


def gravity(verdict: Verdict) -> tuple[bool, bool, float]:
    """Order the verdicts on one update, so that the gravest stands."""
    return not verdict.accepted, verdict.kind is VerdictKind.SUSPECTED, verdict.score or 0.0


def suspected(trigger: RecoveredTrigger) -> Verdict:
    reason = f"its updates seem to teach {_about(trigger)}, and other nodes' do not"
    return Verdict(
        True, reason, None, trigger.target, trigger.picture(), kind=VerdictKind.SUSPECTED
    )


def measured(trigger: RecoveredTrigger, score: float, excluded: bool) -> Verdict:
    evidence = {"reaction": score, "threshold": 1.0}
    if not excluded:
        return Verdict(score=score, evidence=evidence)
    why = "its update teaches" if score >= 1 else "its recent updates taught"
    reason = f"{why} {_about(trigger)}, and other nodes' do not"
    return Verdict(False, reason, score, trigger.target, trigger.picture(), evidence=evidence)
