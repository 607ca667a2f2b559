"""Find every problem with an experiment before round 1."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flwr_sepal.data.partition import SMALLEST_SHARE
from flwr_sepal.errors import Problems, SetupError, gathered
from flwr_sepal.lab.campaign import SHOT_LEAD, Campaign, trigger_design, trigger_options
from flwr_sepal.lab.config_files import merge
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.resuming import claim_folder, fingerprints, refuse_changed_inputs
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.stored_settings import refuse_changes
from flwr_sepal.lab.strategy import build_strategy
from flwr_sepal.lab.task import Task
from flwr_sepal.models import check_name
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.checkpoint import Checkpoint


def check(
    values: Mapping[str, Any], *, with_data: bool = True, catalog: Catalog | None = None
) -> Settings:
    """Return the settings with every option spelled out, or raise all their problems together.

    `with_data` also loads the data set, and makes the checks that depend on it.
    """
    catalog = catalog or Catalog.installed()
    settings, faults = Settings.salvage(values)
    with gathered() as problems:
        problems += faults.values()
        options = {}
        for table in (catalog.defenses, catalog.attacks):
            key = f"{table.kind}_options"
            with problems.catch():
                built = table.build(getattr(settings, table.kind), getattr(settings, key))
                options[key] = built.model_dump(mode="json")
        with problems.catch():
            check_name(settings.model)
        with problems.catch():
            options["trigger_options"] = trigger_options(settings, catalog).model_dump(mode="json")
        if settings.tensorboard and not find_spec("tensorboard"):
            problems.append("tensorboard=true needs that package; run: pip install tensorboard")
        if settings.folder:
            with problems.catch():
                _check_folder(settings)
        problems += [text for keys, text in _conflicts(settings) if not faults.keys() & keys]
        if with_data and "dataset" not in faults:
            _check_data(Task(settings), catalog, problems)
    return settings.model_copy(update=options)


def check_run(values: Mapping[str, Any]) -> Settings:
    """Check a simulation together with its folder. A resumed one takes its settings from there."""
    resume = Settings.salvage({"resume": values.get("resume", False)})[0].resume
    folder = claim_folder(str(values.get("out") or ""), resume)
    if resume:
        values = merge(folder.config(), values)
    settings = check({**values, "out": str(folder.path)}).fitted()
    refuse_changes(folder, settings.portable())
    if resume and (saved := Checkpoint(folder.checkpoint_path).load()):
        task = Task(settings)
        refuse_changed_inputs(task, fingerprints(task, Catalog.installed()), saved)
    return settings


def _check_folder(settings: Settings) -> None:
    folder, out = (Path(each).expanduser().resolve() for each in (settings.folder, settings.out))
    if settings.out and folder == out:
        raise SetupError("folder outlasts the run in out, and cannot be the same; choose another")
    AuditFolder(folder).refuse_other_uses()


def _conflicts(settings: Settings) -> Iterator[tuple[set[str], str]]:
    """Yield each impossible combination, with the keys that must be valid for it to be one."""
    nodes, sampled, attackers = settings.nodes, settings.sampled, settings.malicious
    if sampled > nodes:
        yield (
            {"clients"},
            f"per-round={sampled} exceeds the {nodes} clients; lower it or add clients",
        )
    if attackers > nodes:
        yield (
            {"clients"},
            f"attackers={attackers} exceeds the {nodes} clients; lower it or add clients "
            "(with flwr run: --federation-config num-supernodes=N)",
        )
    elif attackers and settings.participation != "random":
        needed = sampled - (settings.participation == "single-shot")
        if nodes - attackers < needed:
            yield (
                {"clients", "per-round", "attackers"},
                f"participation={settings.participation} needs {needed} honest clients to fill a "
                f"round, and there are {nodes - attackers}; lower per-round or attackers",
            )
    if attackers and settings.attack_start > settings.rounds:
        yield {"rounds"}, f"attack-start={settings.attack_start} is after the last round; lower it"
    if settings.attack_end != "auto" and settings.attack_end < settings.attack_start:
        yield set(), f"attack-end={settings.attack_end} is before attack-start; raise it"
    if attackers and settings.participation == "single-shot" and settings.rounds <= SHOT_LEAD:
        yield {"rounds"}, f"a single shot needs more than {SHOT_LEAD} rounds; raise rounds"


def _check_data(task: Task, catalog: Catalog, problems: Problems) -> None:
    settings, dataset = task.settings, task.dataset
    if settings.target >= dataset.classes:
        problems.append(f"target={settings.target} is no class; choose 0 to {dataset.classes - 1}")
    spare = len(dataset.train) - settings.held_out(len(dataset.train))
    if spare < SMALLEST_SHARE * settings.nodes:
        problems.append(
            f"{max(0, spare)} training images are too few for {settings.nodes} clients; "
            "lower clients or clean-size"
        )
        return
    with problems.catch():
        trigger_design(settings, dataset.shape, catalog).build()
    with problems.catch():
        Campaign.of(task, catalog)
    with problems.catch():
        task.given_weights()
    build_strategy(task, None, catalog)
