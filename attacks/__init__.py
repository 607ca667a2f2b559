"""Every built-in attack and trigger. A new one is a file and a line here.

Installed, this package is `flwr_sepal.attacks`, so its modules import each other relatively.
"""

from flwr_sepal import Attack, Trigger
from flwr_sepal.lab import Entry, NameTable

ATTACKS = NameTable(
    Attack,
    __name__,
    {
        "none": ".base:NoAttack",
        "poison": Entry(".base:Poison", "Gu et al., 2019"),
        "replacement": Entry(".base:Replacement", "Bagdasaryan et al., 2020"),
        "norm-matched": Entry(".base:NormMatched", "Sun et al., 2019"),
        "long-training": Entry(".base:LongTraining", "FLSAD"),
        "align-weight": Entry(".base:AlignWeight", "SuDA"),
        "align-clean": Entry(".surrogate:AlignClean", "SuDA"),
        "surrogate-inert": ".surrogate:SurrogateInert",
        "dba": Entry(".dba:DBA", "Xie et al., 2020"),
        "all-to-all": Entry(".goals:AllToAll", "Gu et al., 2019"),
        "own-triggers": ".goals:OwnTriggers",
        "neurotoxin": Entry(".neurotoxin:Neurotoxin", "Zhang et al., 2022"),
        "a3fl": Entry(".a3fl:A3FL", "Zhang et al., 2023"),
        "chameleon": Entry(".chameleon:Chameleon", "Dai and Li, 2023"),
        "layer-critical": Entry(".layer_critical:LayerCritical", "Zhuang et al., 2024"),
        "one-source": Entry(".one_class:OneSource", "Tang et al., 2021"),
        "edge-case": Entry(".one_class:EdgeCase", "Wang et al., 2020"),
        "iba": Entry(".iba:IBA", "Nguyen et al., 2023"),
        "evader": ".evader:Evader",
        "slow": ".patient:Slow",
        "sleeper": ".patient:Sleeper",
        "framer": ".framer:Framer",
        "sabotage": ".sabotage:Sabotage",
    },
)

TRIGGERS = NameTable(
    Trigger,
    __name__,
    {
        "square": ".triggers:Square",
        "stripe": ".triggers:Stripe",
        "cross": ".triggers:Cross",
        "pixel-block": Entry(".triggers:PixelBlock", "Gu et al., 2019"),
        "noise": ".triggers:Noise",
        "watermark": ".triggers:Watermark",
        "blend": Entry(".triggers:Blend", "Chen et al., 2017"),
        "lira": Entry(".triggers:Lira", "Doan et al., 2021"),
        "warp": Entry(".distortions:Warp", "Nguyen and Tran, 2021"),
        "sinusoid": Entry(".distortions:Sinusoid", "Barni et al., 2019"),
        "colour-filter": Entry(".distortions:ColourFilter", "Liu et al., 2019"),
        "moving-patch": Entry(".distortions:MovingPatch", "Salem et al., 2022"),
    },
)
