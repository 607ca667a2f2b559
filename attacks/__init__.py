"""Every attack and trigger that the app can select. A new one is a file and a line here."""

from attacks.base import Attack
from attacks.triggers import TRIGGERS
from flwr_sepal.lab.registry import NameTable

ATTACKS: NameTable[Attack] = NameTable(
    "attack",
    {
        "none": "attacks.base:Attack",
        "poison": "attacks.base:Attack",
        "replacement": "attacks.presets:Replacement",
        "norm-matched": "attacks.presets:NormMatched",
        "long-training": "attacks.presets:LongTraining",
        "align-weight": "attacks.presets:AlignWeight",
        "align-clean": "attacks.surrogate:AlignClean",
        "surrogate-inert": "attacks.surrogate:SurrogateInert",
        "dba": "attacks.dba:DBA",
        "all-to-all": "attacks.goals:AllToAll",
        "own-triggers": "attacks.goals:OwnTriggers",
        "neurotoxin": "attacks.neurotoxin:Neurotoxin",
        "a3fl": "attacks.a3fl:A3FL",
        "chameleon": "attacks.chameleon:Chameleon",
        "layer-critical": "attacks.layer_critical:LayerCritical",
        "evader": "attacks.evader:Evader",
        "slow": "attacks.patient:Slow",
        "sleeper": "attacks.patient:Sleeper",
        "framer": "attacks.framer:Framer",
    },
)

__all__ = ["ATTACKS", "TRIGGERS", "Attack"]
