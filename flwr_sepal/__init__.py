"""Sepal keeps backdoors out of models trained with Flower."""

from pathlib import Path
from typing import TYPE_CHECKING

from flwr_sepal.lazy import exports

if TYPE_CHECKING:
    from flwr_sepal.adversary.attack import Attack, Backdoor, Scene
    from flwr_sepal.adversary.trigger import Design, Overlay, Trigger
    from flwr_sepal.defense import Defense, Repair, Round, Verdict, Workbench
    from flwr_sepal.errors import RunError, SetupError
    from flwr_sepal.flower.defended import Defended
    from flwr_sepal.flower.fednova import FedNova
    from flwr_sepal.flower.surrogate import receive_surrogate
    from flwr_sepal.inspection.purify import purify
    from flwr_sepal.inspection.scan import Finding, scan
    from flwr_sepal.methods.flsad.defense import FLSAD
    from flwr_sepal.methods.sepal.defense import Sepal
    from flwr_sepal.methods.suda.defense import SuDA, SuDAEfficient
    from flwr_sepal.methods.suda.objective import SurrogateLoss
    from flwr_sepal.methods.suda_flsad import SuDAThenFLSAD
    from flwr_sepal.store.standings import Alert, AlertKind

__all__, __getattr__ = exports(
    __name__,
    {
        "adversary.attack": "Attack Backdoor Scene",
        "adversary.trigger": "Design Overlay Trigger",
        "defense": "Defense Repair Round Verdict Workbench",
        "errors": "RunError SetupError",
        "flower.defended": "Defended",
        "flower.fednova": "FedNova",
        "flower.surrogate": "receive_surrogate",
        "inspection.purify": "purify",
        "inspection.scan": "Finding scan",
        "methods.flsad.defense": "FLSAD",
        "methods.sepal.defense": "Sepal",
        "methods.suda.defense": "SuDA SuDAEfficient",
        "methods.suda.objective": "SurrogateLoss",
        "methods.suda_flsad": "SuDAThenFLSAD",
        "store.standings": "Alert AlertKind",
    },
)

# A wheel has `attacks` and `strategies` inside this package; a checkout has them beside it.
if not Path(__file__).with_name("strategies").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
