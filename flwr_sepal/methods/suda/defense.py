"""SuDA: reject client models by recovering triggers on shared surrogate data."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal.defense import Defense, Evidence, Round, Update, Verdict, Workbench
from flwr_sepal.errors import SetupError
from flwr_sepal.methods.suda.anomaly import anomaly_index
from flwr_sepal.methods.suda.masks import MaskTriggers, recover_masks
from flwr_sepal.methods.suda.surrogate import Source, make_surrogate
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import weighted_mean
from flwr_sepal.options import Fraction

_ACCURACY_SAMPLE = 500


class SuDA(Defense):
    """Surrogate Data-guided Aggregation.

    It needs no real data at the server, but clients must train with `receive_surrogate` and
    `SurrogateLoss`. docs/defenses.md lists each departure from the paper.
    """

    source: Source = "stylegan"
    """The untrained generator of the surrogate data."""
    surrogate_size: PositiveInt = 2000
    """How many surrogate images there are."""
    share: bool = True
    """False sends nothing and searches on plain noise that nobody trained on (Table 3)."""
    accuracy_drop: Fraction = 0.1
    """Reject a model whose surrogate accuracy is this far under the global model's."""
    accuracy_share: Fraction = 0.5
    """Reject a model whose surrogate accuracy is under this share of the round's best."""
    samples: PositiveInt = 128
    """b, the surrogate images drawn each round for trigger recovery."""
    batch_size: PositiveInt = 12
    """How many of those one recovery step uses."""
    steps: PositiveInt = 30
    """The most recovery steps for one model."""
    patience: PositiveInt = 10
    """Stop a label after this many steps without a smaller trigger."""
    threshold: PositiveFloat = 3.0
    """Reject a model whose smallest trigger has a larger anomaly index."""

    rebuilt = ("_data",)
    _data: Examples = PrivateAttr()
    _warm: MaskTriggers = PrivateAttr()

    @property
    def sends_data(self) -> bool:
        return self.share

    def prepare(self, bench: Workbench) -> None:
        shape, classes = bench.classifier.shape, bench.classifier.classes
        if classes < 3:
            raise SetupError(
                f"SuDA's outlier test can never fire with {classes} classes; choose another defense"
            )
        if self.surrogate_size < classes:
            raise SetupError(f"SuDA's surrogate-size must be at least the {classes} classes")
        bench.classifier.require_gradients()
        if self.share:
            self._data = make_surrogate(shape, classes, self.surrogate_size, self.source)
        else:
            unlabelled = torch.full((self.samples,), -1)
            self._data = Examples(torch.rand(self.samples, *shape), unlabelled)
        self._warm = MaskTriggers.fresh(classes, shape, bench.classifier.device)

    def surrogate(self) -> Examples | None:
        return self._data if self.share else None

    def judge(self, round: Round) -> list[Verdict]:
        verdicts = self._filter_by_accuracy(round) if self.share else super().judge(round)
        passed = [index for index, verdict in enumerate(verdicts) if verdict.accepted]
        if passed:
            classifier = round.bench.classifier
            images = self._data.sample(self.samples).to(classifier.device)
            tested = self._test(classifier, [round.updates[index] for index in passed], images)
            for index, verdict in zip(passed, tested, strict=True):
                evidence = {**verdicts[index].evidence, **verdict.evidence}
                verdicts[index] = replace(verdict, evidence=evidence)
        return verdicts

    def _filter_by_accuracy(self, round: Round) -> list[Verdict]:
        classifier = round.bench.classifier
        sample = self._data.sample(_ACCURACY_SAMPLE).to(classifier.device)
        before = classifier.load(round.model).accuracy(sample)
        accuracies = [classifier.load(update.weights).accuracy(sample) for update in round.updates]
        best = max(accuracies)
        if best < min(2 / classifier.classes + 0.1, 0.6):
            logging.getLogger("flwr").warning(
                "Sepal: clients evidently do not train on SuDA's surrogate data (the best gets "
                "%.0f%% of it right), so SuDA cannot protect this round. Call receive_surrogate() "
                "and SurrogateLoss in the ClientApp, or choose another defense.",
                100 * best,
            )
        bar = max(before - self.accuracy_drop, self.accuracy_share * best)
        return [
            Verdict.unless(
                accuracy < bar,
                "low accuracy on the surrogate data",
                evidence={"surrogate-accuracy": accuracy, "accuracy-bar": bar},
            )
            for accuracy in accuracies
        ]

    def _test(
        self, classifier: Classifier, updates: Sequence[Update], images: Examples
    ) -> list[Verdict]:
        """Search every label of every model, and keep each label's smallest as the next start."""
        found = [self._recover(classifier.load(u.weights), images, self._warm) for u in updates]
        self._warm = MaskTriggers.smallest(found)
        return [self._decide(each.sizes, each[[int(each.sizes.argmin())]]) for each in found]

    def _recover(
        self, classifier: Classifier, images: Examples, start: MaskTriggers
    ) -> MaskTriggers:
        return recover_masks(
            classifier,
            images,
            start,
            steps=self.steps,
            batch_size=self.batch_size,
            patience=self.patience,
        )

    def _decide(self, sizes: Tensor, suspect: MaskTriggers) -> Verdict:
        """Test one label's trigger against the sizes of all the others."""
        label = int(suspect.labels)
        listed = sizes.index_put((suspect.labels,), suspect.sizes).tolist()
        index = anomaly_index(listed, label)
        evidence: Evidence = {"trigger-sizes": listed, "threshold": self.threshold}
        if math.isnan(index):
            return Verdict(False, "undecided: trigger sizes are equal or not numbers")
        if index <= self.threshold:
            return Verdict(score=index, evidence=evidence)
        picture = (suspect.masks * suspect.patterns)[0].cpu()
        reason = f"abnormally small trigger for class {label}"
        return Verdict(False, reason, index, label, picture, evidence=evidence)


class SuDAEfficient(SuDA):
    """SuDA that searches the average of the models, and single ones only for a suspect label."""

    def _test(
        self, classifier: Classifier, updates: Sequence[Update], images: Examples
    ) -> list[Verdict]:
        mean = weighted_mean([u.weights for u in updates], [u.examples for u in updates])
        self._warm = self._recover(classifier.load(mean), images, self._warm)
        sizes = self._warm.sizes
        suspect = self._warm[[int(sizes.argmin())]]
        overall = self._decide(sizes, suspect)
        if overall.target is None:
            return [overall] * len(updates)
        return [
            self._decide(sizes, self._recover(classifier.load(update.weights), images, suspect))
            for update in updates
        ]
