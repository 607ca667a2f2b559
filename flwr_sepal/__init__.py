"""Sepal keeps backdoors out of models trained with Flower.

Names load on first use, so that a node or the command line imports only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr_sepal.defense import Defense as Defense
    from flwr_sepal.errors import SetupError as SetupError
    from flwr_sepal.flower.defended import Defended as Defended
    from flwr_sepal.flower.fednova import FedNova as FedNova
    from flwr_sepal.flower.surrogate import receive_surrogate as receive_surrogate
    from flwr_sepal.flower.vaccine import receive_vaccine as receive_vaccine
    from flwr_sepal.inspection.purify import purify as purify
    from flwr_sepal.inspection.scan import Finding as Finding
    from flwr_sepal.inspection.scan import scan as scan
    from flwr_sepal.methods.flsad.defense import FLSAD as FLSAD
    from flwr_sepal.methods.sepal.defense import Sepal as Sepal
    from flwr_sepal.methods.suda.defense import SuDA as SuDA
    from flwr_sepal.methods.suda.defense import SuDAEfficient as SuDAEfficient
    from flwr_sepal.methods.suda.objective import SurrogateLoss as SurrogateLoss
    from flwr_sepal.methods.suda_flsad import SuDAThenFLSAD as SuDAThenFLSAD

_HOMES = {
    "Defended": "flower.defended",
    "Defense": "defense",
    "FLSAD": "methods.flsad.defense",
    "FedNova": "flower.fednova",
    "Finding": "inspection.scan",
    "Sepal": "methods.sepal.defense",
    "SetupError": "errors",
    "SuDA": "methods.suda.defense",
    "SuDAEfficient": "methods.suda.defense",
    "SuDAThenFLSAD": "methods.suda_flsad",
    "SurrogateLoss": "methods.suda.objective",
    "purify": "inspection.purify",
    "receive_surrogate": "flower.surrogate",
    "receive_vaccine": "flower.vaccine",
    "scan": "inspection.scan",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
