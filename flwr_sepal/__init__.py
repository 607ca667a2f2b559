"""Sepal keeps backdoors out of models trained with Flower.

Names load on first use, so that a node or the command line imports only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr_sepal.defense import Defense as Defense
    from flwr_sepal.defenses.flsad import FLSAD as FLSAD
    from flwr_sepal.defenses.sepal import Sepal as Sepal
    from flwr_sepal.defenses.suda import SuDA as SuDA
    from flwr_sepal.defenses.suda import SuDAEfficient as SuDAEfficient
    from flwr_sepal.defenses.suda_flsad import SuDAThenFLSAD as SuDAThenFLSAD
    from flwr_sepal.errors import SetupError as SetupError
    from flwr_sepal.flower.defended import Defended as Defended
    from flwr_sepal.flower.fednova import FedNova as FedNova
    from flwr_sepal.flower.surrogate import receive_surrogate as receive_surrogate
    from flwr_sepal.flower.vaccine import receive_vaccine as receive_vaccine
    from flwr_sepal.scanning.purify import purify as purify
    from flwr_sepal.scanning.scan import Finding as Finding
    from flwr_sepal.scanning.scan import scan as scan
    from flwr_sepal.surrogate.objective import SurrogateLoss as SurrogateLoss

_HOMES = {
    "Defended": "flower.defended",
    "Defense": "defense",
    "FLSAD": "defenses.flsad",
    "FedNova": "flower.fednova",
    "Finding": "scanning.scan",
    "Sepal": "defenses.sepal",
    "SetupError": "errors",
    "SuDA": "defenses.suda",
    "SuDAEfficient": "defenses.suda",
    "SuDAThenFLSAD": "defenses.suda_flsad",
    "SurrogateLoss": "surrogate.objective",
    "purify": "scanning.purify",
    "receive_surrogate": "flower.surrogate",
    "receive_vaccine": "flower.vaccine",
    "scan": "scanning.scan",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
