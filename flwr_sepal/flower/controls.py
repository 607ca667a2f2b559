"""What `Defended` offers besides the methods of a strategy, in either of Flower's APIs."""

import os
from pathlib import Path

from flwr_sepal.defense import Defense
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.defense.rounds import Guard


class Controls:
    guard: Guard

    @property
    def defense(self) -> Defense:
        return self.guard.defense

    @property
    def record(self) -> RoundRecord | None:
        """The latest round's evidence."""
        return self.guard.record

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write the last 500 rounds as one HTML page that opens offline."""
        from flwr_sepal.report.own import write_report  # slow to import

        write_report(self.guard, Path(path).expanduser())
