"""A run folder: the settings, one line for each round, the summary and the model."""

import hashlib
import json
import platform
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic_core
import yaml

from flwr_sepal.errors import SetupError
from flwr_sepal.experiment.files import FORMAT_KEY, FORMAT_VERSION, check_format

Row = Mapping[str, Any]

SCORED_ROUNDS = 5
SCORES = ("main_accuracy", "attack_success_rate", "total_accuracy")
_STAMP = {FORMAT_KEY: FORMAT_VERSION}


def _json(values: Row, indent: int | None = None) -> bytes:
    return pydantic_core.to_json({**_STAMP, **values}, indent=indent, inf_nan_mode="null") + b"\n"


@dataclass(frozen=True)
class RunFolder:
    """A run is finished once its summary exists, which is written last."""

    path: Path
    metadata: ClassVar = {FORMAT_KEY: str(FORMAT_VERSION)}
    """For the header of the model file."""

    @classmethod
    def unused(cls, out: str) -> Self:
        """Name the folder for a new run, and refuse one that already holds a run."""
        if not out:
            stamp = time.strftime("%Y%m%d-%H%M%S")
            out = f"runs/{stamp}-{time.time_ns() // 1000 % 0x10000:04x}"
        folder = cls(Path(out).expanduser().resolve())
        if folder.path.is_file():
            raise SetupError(f"{folder.path} is a file; choose a folder for the run")
        for name in ("config.yaml", "rounds.jsonl", "summary.json", "model.safetensors"):
            if (folder.path / name).exists():
                raise SetupError(f"{folder.path} already holds {name}; choose another folder")
        return folder

    @property
    def model_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def log_path(self) -> Path:
        return self.path / "flower.log"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot create {self.path}: {error.strerror}") from error

    def begin(self, settings: Row) -> None:
        self.create()
        text = yaml.safe_dump({**_STAMP, **settings}, sort_keys=False, allow_unicode=True)
        with (self.path / "config.yaml").open("x", encoding="utf-8") as file:
            file.write(text)

    def add_trigger(self, png: bytes) -> str:
        """Store a trigger's picture once, however many verdicts show it, and return its name."""
        name = f"triggers/{hashlib.sha256(png).hexdigest()[:16]}.png"
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_bytes(png)
        return name

    def add_round(self, row: Row) -> None:
        with (self.path / "rounds.jsonl").open("ab") as file:
            file.write(_json(row))

    def finish(self, summary: Row) -> None:
        draft = self.path / "summary.json.partial"
        draft.write_bytes(_json(summary, indent=1))
        draft.replace(self.path / "summary.json")

    def rounds(self, start: int = 0) -> list[Row]:
        """Return the rounds that are written in full so far."""
        path = self.path / "rounds.jsonl"
        lines = path.read_bytes().split(b"\n")[start:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def summary(self) -> Row | None:
        path = self.path / "summary.json"
        if not path.exists():
            return None
        summary: Row = json.loads(path.read_bytes())
        check_format(summary.get(FORMAT_KEY), path)
        return summary


def summarize(rows: Sequence[Row]) -> dict[str, Any]:
    """Reduce a run's rounds to its headline numbers."""

    def rejected(role: str) -> float:
        verdicts = [v for row in rows for v in row["verdicts"] if v["role"] == role]
        return 100 * sum(not v["accepted"] for v in verdicts) / max(1, len(verdicts))

    return {
        **{name: statistics.fmean(row[name] for row in rows[-SCORED_ROUNDS:]) for name in SCORES},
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

    return (
        f"round {row['round']:>{len(str(rounds))}}/{rounds}  MA {row['main_accuracy']:5.1f}  "
        f"ASR {row['attack_success_rate']:5.1f}  ACC {row['total_accuracy']:5.1f}  "
        f"rejected {rejected('attacker')} attackers, {rejected('honest')} honest"
    )
