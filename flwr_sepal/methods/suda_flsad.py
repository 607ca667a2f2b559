"""Both papers in one round."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from flwr_sepal.defense import Defense, Repair, Round, Verdict, Workbench
from flwr_sepal.errors import gathered
from flwr_sepal.methods.flsad.defense import FLSAD
from flwr_sepal.methods.suda.defense import SuDA
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights


class SuDAThenFLSAD(Defense):
    """SuDA judges the updates, and FLSAD purifies the aggregate of those it accepts."""

    suda: SuDA = Field(default_factory=SuDA)
    """SuDA's options."""
    flsad: FLSAD = Field(default_factory=FLSAD)
    """FLSAD's options."""

    @property
    def sends_data(self) -> bool:
        return self.suda.sends_data

    def state(self) -> dict[str, Any]:
        return {"suda": self.suda.state(), "flsad": self.flsad.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.suda.restore(state["suda"])
        self.flsad.restore(state["flsad"])

    def prepare(self, bench: Workbench) -> None:
        with gathered() as problems:
            for part in (self.suda, self.flsad):
                with problems.catch():
                    part.prepare(bench)

    def surrogate(self) -> Examples | None:
        return self.suda.surrogate()

    def judge(self, round: Round) -> list[Verdict]:
        return self.suda.judge(round)

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        return self.flsad.purify(round, aggregate)
