"""Keep a guard's memory, its audit log and its report in a folder, across processes."""

import atexit
import logging
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from flwr_sepal.defense.rounds import Guard
from flwr_sepal.errors import SetupError
from flwr_sepal.nn.weights import Weights
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.checkpoint import Checkpoint
from flwr_sepal.store.folder import Row
from flwr_sepal.store.standings import ORDERS, Standings

_log = logging.getLogger("flwr")
_REPORT_PAUSE = 4  # times as long as the page took, so that quick rounds are not held up


class Memory:
    """One process at a time may `open` a folder. `saved` is its checkpoint, until that is used."""

    def __init__(self, folder: AuditFolder) -> None:
        self.folder, self.is_open = folder, False
        self.saved: dict[str, Any] | None = None
        self.architecture: list[list[int]] = []
        self._checkpoint, self._lock = Checkpoint(folder.checkpoint_path), ExitStack()
        self._orders_taken, self._report_due, self._report_is_stale = 0, 0.0, False
        atexit.register(_report_at_exit, weakref.ref(self))  # only `start` tells of an end

    def open(self) -> Standings:
        """Return the standings, short of the orders that the checkpoint does not know of."""
        with ExitStack() as lock:
            self.folder.refuse_other_uses()
            lock.enter_context(self.folder.writing())
            self.saved, standings = self._checkpoint.load(), Standings()
            self._orders_taken = self.saved["orders-taken"] if self.saved else 0
            for end, event in self.folder.events():
                if end <= self._orders_taken or event["event"] not in ORDERS:
                    standings.follow(event)
            self._lock, self.is_open = lock.pop_all(), True
        return standings

    def close(self) -> None:
        self.write_report(now=True)
        self._lock.close()
        self.is_open = False

    def refuse_other_model(self, sent: Weights | None = None) -> None:
        """Compare the stored architecture with ours, and the stored weights with those `sent`."""
        if not self.saved:
            return
        stored = self.saved["model"]
        shapes = ({key: v.shape for key, v in each.items()} for each in (stored, sent or stored))
        known = self.architecture and self.saved["architecture"]
        if next(shapes) != next(shapes) or (known and known != self.architecture):
            raise SetupError(f"{self.folder.path} belongs to another model; choose another folder")

    def restore(self, guard: Guard, sent: Weights) -> None:
        self.refuse_other_model(sent)
        saved, self.saved = self.saved, None
        if not saved:
            return
        if (earlier := saved["defense-name"]) != (name := type(guard.defense).__name__):
            _log.warning("Sepal: %s starts without what %s knew. Bans are kept", name, earlier)
            saved["defense"] = None
        guard.restore(saved)

    def save(self, guard: Guard) -> None:
        name = type(guard.defense).__name__
        own = {"architecture": self.architecture, "orders-taken": self._orders_taken}
        self._checkpoint.save(guard.state() | own | {"defense-name": name})
        self._report_is_stale = True

    def new_orders(self) -> Iterator[Row]:
        for end, event in self.folder.events(self._orders_taken):
            self._orders_taken = end
            if event["event"] in ORDERS:
                yield event

    def write_report(self, now: bool) -> None:
        if not self._report_is_stale or not (now or time.monotonic() >= self._report_due):
            return
        from flwr_sepal.report.pages import write_reports  # slow to import

        started, self._report_is_stale = time.monotonic(), False
        try:
            write_reports([self.folder.path])
        except Exception as error:  # a page must not end the training
            _log.error("Sepal could not write %s: %r", self.folder.report_path, error)
        self._report_due = started + (1 + _REPORT_PAUSE) * (time.monotonic() - started)


def _report_at_exit(reference: weakref.ref[Memory]) -> None:
    if memory := reference():
        memory.write_report(now=True)
