"""Time the defenses in whole runs of the real apps, on the in-process Grid."""

import time
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from typing import Any
from unittest import mock

from benchmarks import cleanse
from client_app.app import app as client
from flwr_sepal import SuDA
from flwr_sepal.defense import Round, Verdict
from flwr_sepal.flower.local import run_locally
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.sweeps.plan import Sweep
from flwr_sepal.methods.suda.anomaly import anomaly_index
from flwr_sepal.store.folder import Row, RunFolder, summarize
from server_app.app import app as server

STANDARD = Sweep.load("standard").settings | {"seed": 5, "attack": "poison", "attackers": 12}
SHORT = {"rounds": 8, "attack": "none", "progress-size": 100}
"""Without attackers nobody is convicted, so every update stays to be examined."""

_WARM_ROUNDS = 5
_PAPERS_TEST = {"defense-options": {"test": "size"}}  # the one that the plain loop applies


def play(scratch: Path, settings: Mapping[str, Any]) -> RunFolder:
    folder = RunFolder(Path(mkdtemp(dir=scratch)))
    parsed = Settings.parse({**settings, "out": str(folder.path)})
    run_locally(server, client, parsed.nodes, parsed.run_config())
    return folder


def _defense_seconds(scratch: Path, settings: Mapping[str, Any]) -> float:
    return float(summarize(play(scratch, settings).rounds())["defense_seconds"])


def cost(scratch: Path, base: Row = STANDARD) -> dict[str, Any]:
    """The default defense beside FedAvg. Its clients do the same work, so they add nothing."""
    plain, defended = (
        play(scratch, {**base, "defense": name}).rounds() for name in ("fedavg", "sepal")
    )
    return {
        "client_seconds": summarize(plain)["client_seconds"],
        "defended_client_seconds": summarize(defended)["client_seconds"],
        "defense_seconds": summarize(defended)["defense_seconds"],
    }


def search(scratch: Path, base: Row = STANDARD, steps: int = cleanse.STEPS) -> dict[str, Any]:
    """Judge a round with both defenses, and the very updates that SuDA got with the plain loop."""
    short, judge = {**base, "rounds": _WARM_ROUNDS + 2}, SuDA.judge
    last: list[tuple[SuDA, Round]] = []

    def noted(defense: SuDA, round: Round) -> list[Verdict]:
        last[:] = [(defense, round)]
        return judge(defense, round)

    with mock.patch.object(SuDA, "judge", noted):
        suda = play(scratch, short | {"defense": "suda", **_PAPERS_TEST}).rounds()
    sepal = play(scratch, short | {"defense": "sepal", "attack": "none"}).rounds()
    ((defense, round),) = last
    classifier, data = round.bench.classifier, defense.surrogate()
    assert data is not None
    images, started = data.sample(cleanse.IMAGES).to(classifier.device).images, time.perf_counter()
    sizes = {
        update.node: cleanse.trigger_sizes(classifier.load(update.weights), images, steps)
        for update in round.updates
    }
    seconds = time.perf_counter() - started
    verdicts = []
    for verdict in suda[-1]["verdicts"]:
        own = sizes[verdict["node"]]
        flagged = anomaly_index(own, own.index(min(own))) > defense.threshold
        verdicts.append({"role": verdict["role"], "suda": not verdict["accepted"], "loop": flagged})
    return {
        "loop_seconds": seconds,
        "sepal_seconds": max(row["seconds"]["judge"] for row in sepal),
        "suda_seconds": fmean(row["seconds"]["judge"] for row in suda[_WARM_ROUNDS:]),
        "rejections": verdicts,
    }


def clients(scratch: Path, base: Row = STANDARD) -> dict[str, Any]:
    settings = {**base, **SHORT, "clients": 200}
    return {str(n): _defense_seconds(scratch, settings | {"per-round": n}) for n in (10, 100)}


def classes(scratch: Path, base: Row = STANDARD) -> dict[str, Any]:
    settings = {**base, **SHORT}
    return {
        str(n): _defense_seconds(scratch, settings | {"dataset": f"cifar{n}"}) for n in (10, 100)
    }
