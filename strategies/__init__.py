"""Every built-in defense. A new one is a file and a line here.

Installed, this package is `flwr_sepal.strategies`, so its modules import each other relatively.
"""

from flwr_sepal import Defense
from flwr_sepal.lab import Entry, NameTable

_SUDA, _FLSAD = "SuDA (anonymous, under review)", "FLSAD (Symmetry 16(11):1497, 2024)"

DEFENSES = NameTable(
    Defense,
    __name__,
    {
        "sepal": "flwr_sepal:Sepal",
        "suda+flsad": Entry("flwr_sepal:SuDAThenFLSAD", "SuDA and FLSAD"),
        "suda": Entry("flwr_sepal:SuDA", _SUDA),
        "suda-efficient": Entry("flwr_sepal:SuDAEfficient", "SuDA"),
        "flsad": Entry("flwr_sepal:FLSAD", _FLSAD, "Unlearn recovered triggers on clean data."),
        "fedavg": Entry("flwr_sepal:Defense", "McMahan et al., 2017", "No defense."),
        "oracle": Entry(
            "flwr_sepal:Defense", summary="The reference: the harness drops the attackers' replies."
        ),
        "krum": Entry(".krum:Krum", "Blanchard et al., 2017"),
        "multi-krum": Entry(".krum:MultiKrum", "Blanchard et al., 2017"),
        "median": Entry(".median:Median", "Yin et al., 2018"),
        "normclip": Entry(".normclip:NormClip", "Sun et al., 2019"),
        "rfa": Entry(".rfa:RFA", "Pillutla et al., 2022"),
        "flame": Entry(".flame:Flame", "Nguyen et al., 2022"),
        "fltrust": Entry(".fltrust:FLTrust", "Cao et al., 2021"),
        "foolsgold": Entry(".foolsgold:FoolsGold", "Fung et al., 2020"),
        "baffle": Entry(".baffle:Baffle", "Andreina et al., 2021"),
        "contra": Entry(".contra:Contra", "Awan, Luo and Li, 2021"),
        "rlr": Entry(".rlr:RLR", "Ozdayi, Kantarcioglu and Gel, 2021"),
        "mars": Entry(".mars:MARS", "Wan et al., 2025"),
        "alignins": Entry(".alignins:AlignIns", "Xu, Zhang and Hu, 2025"),
    },
    # Experiments set clean data aside whatever the defense, so one that can do without it does.
    defaults={"use-clean-data": False},
)
