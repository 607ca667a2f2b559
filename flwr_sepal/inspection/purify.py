"""Take backdoors out of a finished model, by recovering triggers and unlearning them in turns."""

from torch import Tensor, nn

from flwr_sepal.inspection.scan import Finding, examine
from flwr_sepal.inspection.subject import Progress, Subject
from flwr_sepal.inspection.unlearning import Aim, Schedule, unlearn
from flwr_sepal.nn.classifier import Statistic
from flwr_sepal.nn.copying import copy_model
from flwr_sepal.nn.outputs import Output
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.triggers.blocks import strongest_blocks
from flwr_sepal.triggers.candidates import ANY_WRONG, Warps

_SCHEDULE = Schedule(cycles=4, search=(20, 8), training_steps=50, keep=20.0)
_UNSUSPECTED, _MOST_TARGETS = 2, 6
_WORKING_BLOCK = 0.3


@with_gradients()
def purify(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    output: Output | None = None,
    finding: Finding | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> nn.Module:
    """Return a copy of an image classifier, in evaluation mode, that ignores its triggers.

    The arguments are those of `scan`; a thousand clean images will do. Passing the `finding` of
    an earlier scan saves repeating it. A model that seems clean is treated too, for the classes
    that are easiest to force.
    """
    with seeded(seed, "scan"):
        subject = Subject.of(model, images, labels, mean, std, progress, output)
        finding = finding or examine(subject)
    with seeded(seed, "purify"):
        for aim in _aims(subject, finding):
            unlearn(subject, aim, _SCHEDULE)
    repaired = copy_model(model)
    repaired.load_state_dict(subject.classifier.weights)
    return repaired.eval()


def _aims(subject: Subject, finding: Finding) -> list[Aim]:
    """Warps get a treatment of their own, so that they take no steps from the other triggers."""
    warps = [each for each in finding.triggers if each.kind == Warps.kind]
    others = [each for each in finding.triggers if each.kind != Warps.kind]
    aims = [Aim([each.target], warped=True) for each in warps if each.target is not None]
    if warps and not others:
        return aims
    suspects = [ANY_WRONG if each.target is None else each.target for each in others]
    easiest = sorted(finding.scores, key=finding.scores.__getitem__)[:_UNSUSPECTED]
    targets = list(dict.fromkeys(suspects or easiest))[:_MOST_TARGETS]
    tried = strongest_blocks(subject.frozen(), subject.clean, 3)
    blocks = [
        each for each, success in tried if each.target in targets and success > _WORKING_BLOCK
    ]
    source = others[0].source if others else None
    return [Aim(targets, source=source, known=blocks), *aims]
