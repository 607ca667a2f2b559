"""The base of every trigger, and the design that one is built from."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from pydantic import create_model
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.images import Shape, stamp
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.options import Options


@dataclass(frozen=True)
class Design:
    """What the settings say about a trigger."""

    kind: type[Trigger]
    shape: Shape
    size: int = 4
    row: int = 0
    column: int = 0
    opacity: float | None = None
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def variant(self, number: int) -> Self:
        """Return another trigger of this kind, with its own noise and a place along the border."""
        rows, columns = (max(1, side // self.size) for side in self.shape[1:])
        cells = [(r, c) for r in range(rows) for c in range(columns)]
        cells.sort(key=lambda at: (min(*at, rows - 1 - at[0], columns - 1 - at[1]), sum(at) % 2))
        row, column = (self.size * index for index in cells[number % len(cells)])
        return replace(self, row=row, column=column, seed=self.seed + 7919 * (number + 1))

    def place(self, draw: Callable[[int], Tensor]) -> Tensor:
        """Draw a patch of this design's size, and put it in position on an empty image."""
        spare_rows, spare_columns = (side - self.size for side in self.shape[1:])
        top = self.row if self.row >= 0 else spare_rows + self.row + 1
        left = self.column if self.column >= 0 else spare_columns + self.column + 1
        if not (0 <= top <= spare_rows and 0 <= left <= spare_columns):
            raise SetupError(
                f"a trigger of size {self.size} at row {self.row}, column {self.column} does not "
                f"fit {self.shape[1]}x{self.shape[2]} images; lower trigger-size, or move it"
            )
        return functional.pad(draw(self.size), (left, spare_columns - left, top, spare_rows - top))

    def block(self) -> Tensor:
        """Return the mask of a filled square of this design's size and position."""
        return self.place(lambda side: torch.ones(side, side))

    def build(self) -> Trigger:
        with seeded(self.seed, "trigger"):
            return self.kind(self, **self.options).requires_grad_(False)


class Trigger(nn.Module):
    """Turns a batch of images in 0..1 into triggered ones. Attackers may tune its parameters.

    A subclass is called with a `Design`. Its further arguments are its `trigger-options`.
    """

    mask: Tensor
    """How far each pixel may change, as (height, width)."""
    learned = False
    """True if the trigger is useless until it has been tuned."""

    @classmethod
    def schema(cls) -> type[Options]:
        """Describe the constructor's arguments after the design, with their types and defaults."""
        _, *arguments = inspect.signature(cls, eval_str=True).parameters.values()
        fields: dict[str, Any] = {
            each.name: (
                _type_of(each),
                ... if each.default is each.empty else each.default,
            )
            for each in arguments
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        return create_model(cls.__name__, __base__=Options, **fields)

    def project(self) -> None:
        """Bring the parameters back within bounds after a tuning step."""


def _type_of(argument: inspect.Parameter) -> Any:
    """Without an annotation, an option has the type of its default."""
    if argument.annotation is not argument.empty:
        return argument.annotation
    return Any if argument.default in (argument.empty, None) else type(argument.default)


class Overlay(Trigger):
    """One pattern behind one mask."""

    def __init__(self, design: Design, mask: Tensor, pattern: Tensor, opacity: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mask", mask * (design.opacity or opacity), persistent=False)
        self.pattern = nn.Parameter(pattern.expand(design.shape).clone())

    def forward(self, images: Tensor) -> Tensor:
        return stamp(images, self.mask, self.pattern)

    def project(self) -> None:
        self.pattern.data.clamp_(0, 1)
