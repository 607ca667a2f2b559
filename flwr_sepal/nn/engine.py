"""Make quick, frozen models out of weights, and run them within the memory that is free."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.copying import copy_model
from flwr_sepal.nn.folding import Folded
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.nn.weights import Weights

Model = Callable[[Tensor], Tensor]

_CPU_BYTES, _CPU_IMAGES = 256 << 20, 256  # larger batches leave the caches, and run slower


def _bytes_kept(classifier: Classifier) -> int:
    """Return what a backward pass keeps of each image."""

    def kept(count: int) -> int:
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda t: t
        ):
            classifier(torch.zeros(count, *classifier.shape).to(classifier.device).requires_grad_())
        return sum(sizes)

    return max(1, kept(3) - kept(2))


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Allow for rounding, which a GPU's convolutions do to three digits."""
    slack = 5e-3 * expected.std(-1).max() + 1e-5 * (1 + expected.abs().max())
    return bool((found - expected).abs().max() <= slack)


def _with_slope(model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(leaf := images.clone().requires_grad_())
    return logits.detach(), torch.autograd.grad(logits.sum(), leaf)[0]


class Engine:
    """Makes quick, frozen models out of weights, with gradients in the images only.

    With `half`, gradients are taken in bfloat16. That is the default on a GPU, and is used only if
    the model passes a trial of it, forward and backward.
    """

    @with_gradients()
    def __init__(self, classifier: Classifier, half: bool | None = None) -> None:
        classifier.require_gradients()
        self._original, self._device = copy_model(classifier), classifier.device
        self._original.eval().requires_grad_(False)
        weights, gpu = classifier.model.state_dict(), self._device.type == "cuda"
        self._made, self._next_check = 0, 0
        with seeded("engine"):
            self._image_bytes = _bytes_kept(self._original)
            self._images = torch.rand(2, *classifier.shape).to(self._device)
            self.folded: Folded | None = Folded(self._original)
            self.half = gpu if half is None else half
            self._check(weights)
            self.half = self.half and self._passes(weights)

    @torch.inference_mode(False)
    def model(self, weights: Weights) -> Model:
        self._check(weights)
        if self.folded:
            model: Model = partial(self.folded, self.folded.fold(weights))
        else:
            model = copy_model(self._original).load(weights)
        return partial(self._run, model, self._room())

    def _check(self, weights: Weights) -> None:
        """Compare the folded model with the original on the very weights that are searched, and
        use plain copies from the first difference on.

        Untrained weights can hide one, so the check recurs, each time after twice as many models.
        The backward pass counts too: a checkpointed layer reads its weights again there.
        """
        self._made += 1
        if not self.folded or self._made < self._next_check:
            return
        with seeded("check"), with_gradients():  # the same draws, should the model make any
            expected = self._original.load(weights).logits(self._images)
        if not expected.isfinite().all():
            return
        self._next_check = 2 * self._made
        try:
            with seeded("check"), with_gradients():
                run = partial(self.folded, self.folded.fold(weights))
                found, slope = _with_slope(run, self._images)
            same = _agree(found, expected) and bool(slope.isfinite().all())
        except Exception:  # the model reads a layer that is gone, or must own its weights
            same = False
        if not same:
            self.folded = None

    def _passes(self, weights: Weights) -> bool:
        """Try a model as a search uses it, both without gradients and with."""
        try:
            model = self.model(weights)
            same = _agree(model(self._images), self._original.logits(self._images))
            _, slope = _with_slope(model, self._images)
        except Exception:  # some layers refuse mixed types
            return False
        return same and bool(slope.isfinite().all())

    def _room(self) -> int:
        """Return how many images may be in a pass."""
        if self._device.type != "cuda":
            return max(1, min(_CPU_IMAGES, _CPU_BYTES // self._image_bytes))
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(
            self._device
        )
        return max(
            1, (torch.cuda.mem_get_info(self._device)[0] + cached) // (4 * self._image_bytes)
        )

    def _run(self, model: Model, room: int, images: Tensor) -> Tensor:
        """Gradients only steer a search, so they may be in half precision. Passes without
        them are evidence, and keep full precision."""
        if images.requires_grad:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self.half):
                return model(images).float()
        return torch.cat([model(part) for part in images.split(room)])
