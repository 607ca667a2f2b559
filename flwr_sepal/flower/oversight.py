"""What an operator sees of a defended strategy, and how their orders reach it."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypedDict

from torch import nn

from flwr_sepal.defense.rounds import Guard
from flwr_sepal.errors import SetupError, gathered, suggest
from flwr_sepal.flower.memory import Memory
from flwr_sepal.nn.weights import Weights
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.folder import Row
from flwr_sepal.store.standings import Alert, Standings

_log = logging.getLogger("flwr")
_MODES = ("enforce", "watch")


class OversightOptions(TypedDict, total=False):
    mode: Literal["enforce", "watch"]
    folder: str | os.PathLike[str] | None
    names: Mapping[int, str] | None
    on_alert: Callable[[Alert], object] | None


class Oversight:
    """Orders may come from any thread or process. They wait for `take_orders`."""

    guard: Guard

    def __init__(
        self,
        mode: str = "enforce",
        folder: str | os.PathLike[str] | None = None,
        names: Mapping[int, str] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
    ) -> None:
        with gathered() as problems:
            if mode not in _MODES:
                problems.append(f"mode={mode!r} is no mode; {suggest(str(mode), _MODES)}")
            if not (on_alert is None or callable(on_alert)):
                problems.append(f"on_alert={on_alert!r} is no function; pass one of an Alert")
            if not isinstance(folder, str | os.PathLike | None):
                problems.append(f"folder={folder!r} is no path")
            self._names = checked_names({} if names is None else names)
        self._mode, self._on_alert, self._orders = mode, on_alert, deque[Row]()
        self.memory = Memory(AuditFolder(Path(folder).expanduser().resolve())) if folder else None
        self.standings = self.memory.open() if self.memory else Standings()

    def attach(self, guard: Guard, model: nn.Module | None) -> None:
        self.guard, guard.watching = guard, self._mode == "watch"
        if guard.watching and guard.surrogate:
            raise SetupError(
                f"{type(guard.defense).__name__} changes what nodes train on, so it cannot only "
                'watch; use mode="enforce", or the default defense'
            )
        if self.memory:
            parameters = () if model is None else model.parameters()
            shapes = [list(each.shape) for each in parameters if not nn.parameter.is_lazy(each)]
            self.memory.architecture = shapes
            self.memory.refuse_other_model()
        self._start()

    def begin_round(self, sent: Weights) -> None:
        if self.memory:
            if not self.memory.is_open:  # another process may have used the folder meanwhile
                self.standings = self.memory.open()
                self._start()
            self.memory.restore(self.guard, sent)
        self.take_orders()

    def end_round(self) -> None:
        """The log comes first, so that a crash leaves no decision in force that it lacks."""
        name = type(self.guard.defense).__name__
        row = {**self.guard.journal.rows[-1], "defense": name}
        alerts = self.standings.follow({"event": "round", **row})
        if self.memory and self.guard.record:
            with self._storing():
                self.guard.record.to_json(self.memory.folder.add_trigger)
                self.memory.folder.add_event("round", row)
                self.memory.save(self.guard)
            self.memory.write_report(now=bool(alerts))
        self._sound(alerts)

    def order(self, event: str, node: int | str) -> None:
        order = {"node": node if isinstance(node, int) else self.standings.find(node)}
        if self.memory:
            self.memory.folder.add_event(event, order)
        else:
            self._orders.append({"event": event, **order})

    def take_orders(self) -> None:
        self._orders += self.memory.new_orders() if self.memory else ()
        for order in [self._orders.popleft() for _ in range(len(self._orders))]:
            (self.guard.ban if order["event"] == "ban" else self.guard.pardon)(order["node"])
            self._sound(self.standings.follow(order))

    def close(self) -> None:
        if self.memory:
            self.memory.close()

    def _start(self) -> None:
        name = type(self.guard.defense).__name__
        start = {"defense": name, "mode": self._mode, "names": self._names}
        self.standings.follow({"event": "start", **start})
        self.guard.names = self.standings.names
        if self.memory:
            self.memory.folder.add_event("start", start)

    def _sound(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            _log.warning("Sepal, round %d: %s", alert.round, alert.message)
            if self.memory:
                with self._storing():
                    self.memory.folder.add_event("alert", asdict(alert))
            try:
                if self._on_alert:
                    self._on_alert(alert)
            except (Exception, SystemExit) as error:
                _log.error("Sepal's on_alert failed: %r", error)

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _log.error("Sepal goes on, but its folder is falling behind: %s", error)


def checked_names(names: Any) -> dict[int, str]:
    """Ids may be text, as JSON and TOML have them."""
    if not isinstance(names, Mapping):
        raise SetupError(f"names={names!r} must map node ids to names, as in {{123: 'clinic'}}")
    checked: dict[int, str] = {}
    with gathered() as problems:
        for node, name in names.items():
            if not str(node).isdecimal():
                problems.append(f"names has the key {node!r}, which is no node id")
            elif not (isinstance(name, str) and name.strip() and name.isprintable()):
                problems.append(f"names gives node {node} {name!r}, which is no line of text")
            elif name.strip() in checked.values():
                problems.append(f"names gives {name!r} to two nodes; each needs its own")
            else:
                checked[int(node)] = name.strip()
    return checked
