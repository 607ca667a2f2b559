"""The basic attacks: plain poisoning, and its options with other defaults."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from flwr_sepal import Attack


class Poison(Attack):
    """Some training images get the trigger and the attacker's label."""


class NoAttack(Attack):
    """Nobody attacks. The trigger is still scored."""


class Replacement(Attack):
    """Scale the update up, so that the average becomes the attackers' model.

    BatchNorm statistics are not scaled.
    """

    boost: bool = True


class NormMatched(Attack):
    """Projected gradient descent keeps the update as short as an honest one."""

    match_norm: bool = True


class LongTraining(Attack):
    """FLSAD's attackers: twice the honest epochs at half the honest learning rate."""

    epochs_factor: PositiveInt = 2
    learning_rate_factor: PositiveFloat = 0.5


class AlignWeight(Replacement):
    """SuDA's first adaptive attacker: replacement with another alignment weight (its Table 2)."""

    align_weight: NonNegativeFloat | None = 0.0
