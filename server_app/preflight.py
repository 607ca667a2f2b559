"""Find every problem with an experiment before round 1."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from attacks import ATTACKS, TRIGGERS
from attacks.campaign import Campaign
from attacks.triggers import Design
from flwr_sepal.data.partition import SMALLEST_SHARE
from flwr_sepal.errors import Problems, gathered, suggest
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.task import Task
from flwr_sepal.models import check_name
from server_app.harness import SHOT_LEAD
from server_app.strategy import build_strategy
from strategies import DEFENSES


def check(values: Mapping[str, Any], *, with_data: bool = True) -> Settings:
    """Return the settings with every option spelled out, or raise all their problems together.

    `with_data` also loads the data set, and makes the checks that depend on it.
    """
    settings, faults = Settings.salvage(values)
    with gathered() as problems:
        problems += faults.values()
        options = {}
        for table in (DEFENSES, ATTACKS):
            key = f"{table.kind}_options"
            with problems.catch():
                built = table.build(getattr(settings, table.kind), getattr(settings, key))
                options[key] = built.model_dump(mode="json")
        with problems.catch():
            check_name(settings.model)
        if settings.trigger not in TRIGGERS:
            remedy = suggest(settings.trigger, TRIGGERS)
            problems.append(f"trigger={settings.trigger!r} is unknown; {remedy}")
        if settings.tensorboard and not find_spec("tensorboard"):
            problems.append("tensorboard=true needs that package; run: pip install tensorboard")
        problems += [text for keys, text in _conflicts(settings) if not faults.keys() & keys]
        if with_data and "dataset" not in faults:
            _check_data(Task(settings), problems)
    return settings.model_copy(update=options)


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
    if attackers and settings.participation == "single-shot" and settings.rounds <= SHOT_LEAD:
        yield {"rounds"}, f"a single shot needs more than {SHOT_LEAD} rounds; raise rounds"


def _check_data(task: Task, problems: Problems) -> None:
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
        Design.of(settings, dataset.shape).build()
    with problems.catch():
        Campaign.of(task)
    build_strategy(task, None)
