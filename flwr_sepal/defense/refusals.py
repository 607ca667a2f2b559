"""Name the updates that are idle, or that no training produces. The rest are only bounded."""

from collections.abc import Iterator
from statistics import median_low

from flwr_sepal.defense import Verdict, VerdictKind
from flwr_sepal.defense.census import Census

# Lengths as shares of the model's norm. The first is float32's rounding.
_UNCHANGED, _REPLACING, _ENORMOUS = 1e-7, 0.5, 100.0
# Multiples of the usual change.
_IDLE, _RUINOUS = 0.01, 30.0

Refusals = Iterator[tuple[int, Verdict]]


def refusals(census: Census) -> dict[int, Verdict]:
    """Each test sees only the updates that passed those before it."""
    refused: dict[int, Verdict] = {}
    for test in (_by_model, _by_erasure, _by_noise, _by_conduct, _by_buffers, _by_length):
        if nodes := [node for node in census.sent if node not in refused]:
            refused |= dict(test(census, nodes))
    return refused


def _by_model(census: Census, nodes: list[int]) -> Refusals:
    for node in nodes:
        share = census.lengths[node] / census.ruler.norm
        if share <= _UNCHANGED:
            yield node, _idle("it returned the model unchanged")
        elif share > _ENORMOUS:
            yield node, _sabotage(f"its update is {share:.3g} times as long as the model")


def _by_erasure(census: Census, nodes: list[int]) -> Refusals:
    """What every node does is part of the recipe."""
    erasers = {node: what for node in nodes if (what := census.measures[node].erased)}
    for node, what in erasers.items() if len(erasers) < len(nodes) else ():
        yield node, _sabotage(f"it erased {what}")


def _by_noise(census: Census, nodes: list[int]) -> Refusals:
    """Where most nodes add noise for privacy, none is singled out."""
    if census.mostly_trained(nodes):
        for node in nodes:
            if census.measures[node].noise:
                yield node, _sabotage("its update is noise, with no sign of training")


def _by_conduct(census: Census, nodes: list[int]) -> Refusals:
    for node, standing in census.standings(nodes).items():
        if standing.reversed:
            yield node, _sabotage("its updates keep climbing the loss, as if reversed")


def _by_buffers(census: Census, nodes: list[int]) -> Refusals:
    for key, buffer in census.buffers.items():
        limit = _RUINOUS * max(1, buffer.median(nodes))
        for node in nodes if census.ruler.model[key].is_floating_point() else ():
            if (change := buffer.changes[node]) > limit:
                yield node, _sabotage(f"it moved {key!r} by {change:.3g} times its scale")


def _by_length(census: Census, nodes: list[int]) -> Refusals:
    """A node of few examples may move little, and one of many far. So does a site that holds one
    class of two, by turns, as the model favours its class or the other."""
    voters = census.voters(nodes)
    usual = census.anchor.median(census.lengths_of(voters))
    centre = census.anchor.centre(census.lengths_of(nodes))
    claim, highest = median_low(census.claims(voters)), max(usual, centre, census.anchor.peak or 0)
    for node in nodes:
        length = census.lengths[node]
        reason = f"its update has {length / usual:.3g} times the usual length"
        longest = _RUINOUS * highest * census.claimed_size(node, claim)
        shortest = _IDLE * min(usual, centre) * min(1, census.sent[node].examples / claim)
        if length < shortest and not census.ruler.two_classes:
            yield node, _idle(reason)
        elif length > max(longest, _REPLACING * census.ruler.norm):
            yield node, _sabotage(reason)


def _idle(reason: str) -> Verdict:
    return Verdict(False, f"idle: {reason}", kind=VerdictKind.IDLE)


def _sabotage(reason: str) -> Verdict:
    return Verdict(False, f"broken or sabotaging: {reason}", kind=VerdictKind.SABOTAGE)
