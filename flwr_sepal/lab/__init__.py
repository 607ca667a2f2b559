"""Experiments: settings, launching and sweeps. The names here are what the app is made of."""

from typing import TYPE_CHECKING

from flwr_sepal.lazy import exports

if TYPE_CHECKING:
    from flwr_sepal.data.datasets import Layout
    from flwr_sepal.defense.screening import MalformedError, Reply
    from flwr_sepal.flower.arrays import to_record, to_weights
    from flwr_sepal.flower.deployed import forgiving
    from flwr_sepal.flower.local import ExchangeGrid, LocalGrid, run_locally
    from flwr_sepal.lab.campaign import SHOT_LEAD, Campaign
    from flwr_sepal.lab.evidence import Board, Exhibitor
    from flwr_sepal.lab.preflight import check
    from flwr_sepal.lab.provenance import Provenance
    from flwr_sepal.lab.registry import Catalog, Entry, NameTable
    from flwr_sepal.lab.resuming import (
        claim_folder,
        fingerprints,
        lasting_ids,
        refuse_changed_inputs,
    )
    from flwr_sepal.lab.settings import Settings
    from flwr_sepal.lab.stored_settings import refuse_changes, with_stored_options
    from flwr_sepal.lab.strategy import build_strategy
    from flwr_sepal.lab.task import Task, evenly_spaced
    from flwr_sepal.store.checkpoint import Checkpoint
    from flwr_sepal.store.folder import SCORED_ROUNDS, Row, RunFolder, progress_line, summarize

__all__, __getattr__ = exports(
    __name__,
    {
        "data.datasets": "Layout",
        "defense.screening": "MalformedError Reply",
        "flower.arrays": "to_record to_weights",
        "flower.deployed": "forgiving",
        "flower.local": "ExchangeGrid LocalGrid run_locally",
        "lab.campaign": "SHOT_LEAD Campaign",
        "lab.evidence": "Board Exhibitor",
        "lab.preflight": "check",
        "lab.provenance": "Provenance",
        "lab.registry": "Catalog Entry NameTable",
        "lab.resuming": "claim_folder fingerprints lasting_ids refuse_changed_inputs",
        "lab.settings": "Settings",
        "lab.stored_settings": "refuse_changes with_stored_options",
        "lab.strategy": "build_strategy",
        "lab.task": "Task evenly_spaced",
        "store.checkpoint": "Checkpoint",
        "store.folder": "SCORED_ROUNDS Row RunFolder progress_line summarize",
    },
)
