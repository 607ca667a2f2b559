"""Every defense that the app can select. A new one is a file and a line here."""

from flwr_sepal import Defense
from flwr_sepal.lab.registry import NameTable

DEFENSES: NameTable[Defense] = NameTable(
    "defense",
    {
        "sepal": "strategies.sepal:Sepal",
        "suda+flsad": "flwr_sepal:SuDAThenFLSAD",
        "suda": "flwr_sepal:SuDA",
        "suda-efficient": "flwr_sepal:SuDAEfficient",
        "flsad": "flwr_sepal:FLSAD",
        "fedavg": "flwr_sepal:Defense",
        "oracle": "flwr_sepal:Defense",  # the harness drops the attackers' replies
        "krum": "strategies.krum:Krum",
        "multi-krum": "strategies.krum:MultiKrum",
        "median": "strategies.median:Median",
        "normclip": "strategies.normclip:NormClip",
        "rfa": "strategies.rfa:RFA",
        "flame": "strategies.flame:Flame",
        "fltrust": "strategies.fltrust:FLTrust",
        "foolsgold": "strategies.foolsgold:FoolsGold",
        "baffle": "strategies.baffle:Baffle",
        "contra": "strategies.contra:Contra",
        "rlr": "strategies.rlr:RLR",
        "mars": "strategies.mars:MARS",
        "alignins": "strategies.alignins:AlignIns",
    },
)
