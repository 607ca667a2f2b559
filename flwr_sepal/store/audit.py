"""The folder of a `Defended` strategy: a run folder with an audit log in place of an end."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import pydantic_core

from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, check_format, write_durably
from flwr_sepal.store.folder import Row, RunFolder


class AuditFolder(RunFolder):
    """Each line of `audit.jsonl` has a `time` and an `event`: round, alert, ban or pardon."""

    @property
    def audit_path(self) -> Path:
        return self.path / "audit.jsonl"

    def add_event(self, event: str, details: Row) -> None:
        """Append one line. Any process may, whether or not a server is running."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        values = {FORMAT_KEY: FORMAT_VERSION, "time": time, "event": event, **details}
        line = pydantic_core.to_json(values, inf_nan_mode="null") + b"\n"
        with self.audit_path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            torn = file.read(1) not in (b"", b"\n")
        write_durably(self.audit_path, b"\n" * torn + line, "ab")

    def events(self, start: int = 0) -> Iterator[tuple[int, Row]]:
        """Yield the events from a byte on, each with the byte after it.

        The log is never rewritten, so a line that a crash tore stays, and is passed over.
        """
        if not self.audit_path.exists():
            return
        with self.audit_path.open("rb") as file:
            file.seek(start)
            for line in file:
                start += len(line)
                try:
                    event = json.loads(line)
                except ValueError:
                    continue
                if isinstance(event, dict):
                    check_format(event.get(FORMAT_KEY), self.audit_path)
                    yield start, event
