"""What `Defended` offers besides the methods of a strategy, in either of Flower's APIs."""

import os
from pathlib import Path

from flwr_sepal.defense import Defense
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.defense.rounds import Guard
from flwr_sepal.flower.fitting import exported
from flwr_sepal.flower.oversight import Oversight
from flwr_sepal.nn.weights import Weights


class Controls:
    guard: Guard
    _oversight: Oversight

    @property
    def defense(self) -> Defense:
        return self.guard.defense

    @property
    def record(self) -> RoundRecord | None:
        """The latest round's evidence."""
        return self.guard.record

    @property
    def latest_weights(self) -> Weights | None:
        """The latest global model's state dict, from `folder` after a restart, or None."""
        saved = self._oversight.memory and self._oversight.memory.saved
        return exported(saved or self.guard.state())

    def ban(self, node: int | str) -> None:
        """Keep a node, given by its id or name, out of training, and retract its updates."""
        self._oversight.order("ban", node)

    def pardon(self, node: int | str) -> None:
        """Lift a ban, forget the evidence against a node, and give back what was retracted."""
        self._oversight.order("pardon", node)

    def close(self) -> None:
        """Bring the report in `folder` up to date, and let other processes use the folder."""
        self._oversight.close()
        if close := getattr(vars(self)["strategy"], "close", None):
            close()

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write the last 500 rounds as one HTML page that opens offline."""
        from flwr_sepal.report.own import write_report  # slow to import

        write_report(self.guard, Path(path).expanduser())
