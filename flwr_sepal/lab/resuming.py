"""Tie a run to what is stored, and refuse a resume that would not continue it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr_sepal.errors import SetupError, gathered
from flwr_sepal.factories import Factory
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.task import Task
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.code_key import code_key
from flwr_sepal.store.data_key import data_key
from flwr_sepal.store.folder import RunFolder

_SEPAL = ("flwr_sepal.*", "attacks", "attacks.*", "strategies", "strategies.*")
"""A run outlives an upgrade of Sepal, so only the user's own code is compared."""


def claim_folder(out: str, resume: bool) -> RunFolder:
    """Name the folder of a new run, or of one that has begun and is to be resumed."""
    folder = RunFolder.claim(out, resume)
    if resume and not folder.config_path.exists():
        lack = "has no config.yaml, so no run began there"
        raise SetupError(
            f"nothing to resume: {folder.path} {lack if folder.path.exists() else 'does not exist'}"
            "; check the name, or start the run with all its settings and without resume"
        )
    return folder


def lasting_ids(settings: Settings, run: RunFolder) -> dict[int, int]:
    """Map each named node's id to the one under which its name is stored, since a SuperLink
    without a database gives out new ids at every start."""
    rows = run.rounds()
    if settings.folder:
        rows += [event for _, event in AuditFolder(Path(settings.folder).expanduser()).events()]
    stored = {name: int(node) for row in rows for node, name in row.get("names", {}).items()}
    return {node: stored.get(name, node) for node, name in settings.names.items()}


def fingerprints(task: Task, catalog: Catalog) -> dict[str, Any]:
    """Return digests of the data, of given weights, and of the user's code that settings name."""
    settings, modules = task.settings, {}
    if ":" in settings.model:
        modules["model"] = Factory.parse(settings.model, Path.cwd()).import_module()
    for table in (catalog.attacks, catalog.triggers, catalog.defenses):
        if factory := table.outside(getattr(settings, table.kind)):
            modules[table.kind] = factory.import_module()
    code = {key: code_key(module, ignore=_SEPAL) for key, module in modules.items()}
    return {"data": task.fingerprint(), "code": code, "start": data_key(*task.given_weights())}


def refuse_changed_inputs(task: Task, now: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Compare `fingerprints` with those in a checkpoint. One from release 0.1 has none of code."""
    changed = {"dataset": "data"} if saved["data"] != now["data"] else {}
    changed |= {k: "code" for k, key in saved.get("code", {}).items() if key != now["code"].get(k)}
    if saved.get("start", now["start"]) != now["start"]:
        changed["initial-model"] = "weights"
    with gathered() as problems:
        problems += [
            f"{key}={task.settings.portable()[key]!r} has changed since this run began; "
            f"put the earlier {kind} back, or choose another folder"
            for key, kind in changed.items()
        ]
