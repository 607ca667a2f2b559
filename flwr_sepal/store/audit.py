"""The folder of a `Defended` strategy: a run folder with an audit log in place of an end."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from flwr_sepal.errors import SetupError
from flwr_sepal.store.files import FORMAT_KEY, check_format, write_durably
from flwr_sepal.store.folder import Row, RunFolder, from_json, to_json


class AuditFolder(RunFolder):
    """Each line of `audit.jsonl` has a `time` and an `event`: start, round, alert, ban, pardon."""

    @property
    def audit_path(self) -> Path:
        return self.path / "audit.jsonl"

    @property
    def holds_log(self) -> bool:
        return self.audit_path.is_file()

    def refuse_other_uses(self) -> None:
        """Refuse a folder in which something else would be overwritten."""
        for path in (
            () if self.holds_log else (self.config_path, self.checkpoint_path, self.report_path)
        ):
            if path.exists():
                raise SetupError(
                    f"{self.path} holds {path.name} but no audit.jsonl; choose another folder"
                )

    def add_event(self, event: str, details: Row) -> None:
        """Append one line. Any process may, whether or not a server is running."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        line = to_json({"time": time, "event": event, **details})
        with self.audit_path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            torn = file.read(1) not in (b"", b"\n")
        write_durably(self.audit_path, b"\n" * torn + line, "ab")

    def events(self, start: int = 0) -> Iterator[tuple[int, Row]]:
        """Yield the events from a byte on, each with the byte after it.

        The log is never rewritten, so a line that a crash tore stays, and is passed over.
        """
        if not self.holds_log:
            return
        with self.audit_path.open("rb") as file:
            file.seek(start)
            for line in file:
                start += len(line)
                if event := from_json(line):
                    check_format(event.get(FORMAT_KEY), self.audit_path)
                    yield start, event
