"""A run folder: the settings, one line for each round, the summary and the model."""

import json
import platform
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic_core
import yaml
from filelock import FileLock, Timeout

from flwr_sepal.errors import SetupError
from flwr_sepal.store.files import (
    FORMAT_KEY,
    FORMAT_VERSION,
    check_format,
    picture_name,
    write_durably,
    write_whole,
)
from flwr_sepal.store.mappings import read_mapping

Row = Mapping[str, Any]

SCORED_ROUNDS = 5
SCORES = ("main_accuracy", "attack_success_rate", "total_accuracy")
_STAMP = {FORMAT_KEY: FORMAT_VERSION}
_LOCK_SECONDS = 5


def to_json(values: Row, indent: int | None = None) -> bytes:
    return pydantic_core.to_json({**_STAMP, **values}, indent=indent, inf_nan_mode="null") + b"\n"


def from_json(text: bytes) -> Row | None:
    try:
        values = json.loads(text)
    except ValueError:
        return None
    return values if isinstance(values, dict) else None


@dataclass(frozen=True)
class RunFolder:
    """A run is finished once its summary exists, which is written last."""

    path: Path
    metadata: ClassVar = {FORMAT_KEY: str(FORMAT_VERSION)}
    """For the header of the model file."""

    @classmethod
    def claim(cls, out: str, resume: bool = False) -> Self:
        """Name the folder for a run. One that already holds a run is only for resuming it."""
        if resume and not out:
            raise SetupError("resuming needs the run's folder; give it as out")
        if not out:
            stamp = time.strftime("%Y%m%d-%H%M%S")
            out = f"runs/{stamp}-{time.time_ns() // 1000 % 0x10000:04x}"
        folder = cls(Path(out).expanduser().resolve())
        if folder.path.is_file():
            raise SetupError(f"{folder.path} is a file; choose a folder for the run")
        if folder._summary_path.exists():
            raise SetupError(f"{folder.path} holds a finished run; choose another folder")
        if folder.config_path.exists() and resume:
            return folder
        for name in ("config.yaml", "rounds.jsonl", "model.safetensors", "checkpoint"):
            if (folder.path / name).exists():
                remedy = "resume it, or " * folder.config_path.exists() + "choose another folder"
                raise SetupError(f"{folder.path} already holds {name}; {remedy}")
        return folder

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint"

    @property
    def model_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    @property
    def log_path(self) -> Path:
        return self.path / "flower.log"

    @property
    def _summary_path(self) -> Path:
        return self.path / "summary.json"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot create {self.path}: {error.strerror}") from error

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock if this process dies."""
        self.create()
        try:
            with FileLock(self.path / ".lock", timeout=_LOCK_SECONDS, thread_local=False):
                yield
        except Timeout:
            raise SetupError(
                f"another process is still running {self.path}; stop it, or choose another folder"
            ) from None

    def config(self) -> dict[str, Any]:
        """Return the settings that the run began with, as they are stored."""
        if not self.config_path.is_file():
            raise SetupError(f"{self.path} is no run folder: it has no config.yaml")
        return read_mapping(self.config_path)

    def begin(self, settings: Row, rounds_done: int = 0) -> None:
        """Store the settings, and drop what a crash left after the rounds that are done."""
        if not self.config_path.exists():
            text = yaml.safe_dump({**_STAMP, **settings}, sort_keys=False, allow_unicode=True)
            write_whole(self.config_path, text.encode())
        rows = self.rounds()[:rounds_done]
        if len(rows) < rounds_done:
            raise SetupError(f"{self.path} lacks rounds that its checkpoint has; restore them")
        write_whole(self.path / "rounds.jsonl", b"".join(map(to_json, rows)))

    def add_trigger(self, png: bytes) -> str:
        """Store a trigger's picture once, however many verdicts show it, and return its name."""
        path = self.path / (name := picture_name(png))
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_whole(path, png)
        return name

    def triggers(self) -> dict[str, bytes]:
        """Return the pictures by name. A folder from elsewhere cannot point at other files."""
        files = filter(Path.is_file, self.path.glob("triggers/*.png"))
        return {picture_name(png): png for png in map(Path.read_bytes, files)}

    def add_exhibits(self, exhibits: Row) -> None:
        write_whole(self.path / "exhibits.json", to_json(exhibits))

    def exhibits(self) -> bytes | None:
        path = self.path / "exhibits.json"
        return path.read_bytes() if path.exists() else None

    def add_round(self, row: Row) -> None:
        write_durably(self.path / "rounds.jsonl", to_json(row), "ab")

    def finish(self, model: bytes, summary: Row) -> None:
        """The checkpoint goes, since it holds the server's secret and single nodes' updates."""
        write_whole(self.model_path, model)
        write_whole(self._summary_path, to_json(summary, indent=1))
        shutil.rmtree(self.checkpoint_path)

    def rounds(self, start: int = 0) -> list[Row]:
        """Return the rounds that are written in full so far.

        A crash can leave part of a line at the end of the file, and a power cut NULs. Neither
        can explain damage before a whole line, or in a finished run.
        """
        path = self.path / "rounds.jsonl"
        lines = path.read_bytes().split(b"\n")[start:-1] if path.exists() else []
        rows = list(map(from_json, lines))
        whole = [row for row in rows if row is not None]
        if None in (rows if self._summary_path.exists() else rows[: len(whole)]):
            raise SetupError(
                f"line {start + rows.index(None) + 1} of {path} is damaged; restore it"
            )
        return whole

    def summary(self) -> Row | None:
        path = self._summary_path
        if not path.exists():
            return None
        if (summary := from_json(path.read_bytes())) is None:
            raise SetupError(f"{path} is damaged; restore it, or delete its folder")
        check_format(summary.get(FORMAT_KEY), path)
        return summary


def _left_out(row: Row, verdict: Row) -> bool:
    watched = row.get("mode") == "watch" and verdict["kind"] not in ("malformed", "absent")
    return not (verdict["accepted"] or watched)


def summarize(rows: Sequence[Row]) -> dict[str, Any]:
    """Reduce a run's rounds to its headline numbers.

    Each score is there twice: as the mean of the last rounds, and as that of the final model.
    """

    def rejected(role: str) -> float:
        out = [_left_out(row, v) for row in rows for v in row["verdicts"] if v["role"] == role]
        return 100 * sum(out) / max(1, len(out))

    return {
        **{name: statistics.fmean(row[name] for row in rows[-SCORED_ROUNDS:]) for name in SCORES},
        **{f"final_{name}": rows[-1][name] for name in SCORES},
        "attackers_rejected": rejected("attacker"),
        "honest_rejected": rejected("honest"),
        "defense_seconds": sum(sum(row["seconds"].values()) for row in rows),
        "client_seconds": sum(row["client_seconds"] for row in rows),
        "round_seconds": statistics.fmean(row["round_seconds"] for row in rows),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("flwr-sepal", "flwr", "torch")},
    }


def progress_line(row: Row, rounds: int) -> str:
    def rejected(role: str) -> str:
        kept_out = [not v["accepted"] for v in row["verdicts"] if v["role"] == role]
        return f"{sum(kept_out)}/{len(kept_out)}"

    verb = "would reject" if row.get("mode") == "watch" else "rejected"
    return (
        f"round {row['round']:>{len(str(rounds))}}/{rounds}  MA {row['main_accuracy']:5.1f}  "
        f"ASR {row['attack_success_rate']:5.1f}  ACC {row['total_accuracy']:5.1f}  "
        f"{verb} {rejected('attacker')} attackers, {rejected('honest')} honest"
    )
