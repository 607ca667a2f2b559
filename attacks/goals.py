"""Attacks whose goal is not one trigger for one class."""

from flwr_sepal import Attack, Backdoor, Design


class AllToAll(Attack):
    """The trigger sends each class to the next one, so no single label stands out."""

    def backdoors(self, design: Design, target: int, classes: int, count: int) -> list[Backdoor]:
        return [Backdoor(design.build(), None, classes)]


class OwnTriggers(Attack):
    """Attackers who do not collude: each has its own trigger and its own target."""

    def backdoors(self, design: Design, target: int, classes: int, count: int) -> list[Backdoor]:
        return [
            Backdoor(design.variant(rank).build(), (target + rank) % classes, classes)
            for rank in range(max(1, count))
        ]
