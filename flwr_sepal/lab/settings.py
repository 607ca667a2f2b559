"""The one schema of an experiment, for `flwr run` and `sepal run` alike."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from flwr_sepal.data.names import DATA_DIR
from flwr_sepal.options import Fraction, Options, kebab
from flwr_sepal.store.mappings import parse_yaml

MOST_CLIENTS = 10_000
SIMULATED_CLIENTS = 10
"""How many nodes `sepal run` asks for when `clients` is auto."""

Auto = Literal["auto"]
# Flower's run config has no tables of free keys, so these travel as one line of YAML.
_FROM_YAML = BeforeValidator(lambda v: parse_yaml(v or "{}") if isinstance(v, str) else v)
Table = Annotated[dict[str, Any], _FROM_YAML]


class Settings(Options):
    """Everything that decides a run."""

    dataset: str = "fashion-mnist-sample"
    """A data set's name, or the path of [an `.npz` or an image folder](own-data.md)."""
    image_size: Annotated[int, Field(ge=4, le=256)] | Auto = "auto"
    """Resizes the images of a folder to this side. Auto is their median height and width."""
    model: str = "cnn"
    """`cnn`, `lenet`, `resnet8`, `resnet10`, `resnet18`, `resnet34`, `vgg9`, `vgg19`, or
    [`module:factory`](own-data.md#models)."""
    initial_model: str = ""
    """A run folder or a file of weights to start from. Empty starts from the model's own."""
    clients: Annotated[int, Field(ge=1, le=MOST_CLIENTS)] | Auto = "auto"
    """Nodes in the federation. `sepal run` reads auto as 10; `flwr run` uses the nodes it has."""
    per_round: PositiveInt | Auto = "auto"
    """Nodes sampled each round. Auto is 10, or all if there are fewer."""
    rounds: PositiveInt = 10
    """Rounds of training."""
    partition: Literal["dirichlet", "iid"] = "dirichlet"
    """How the training split is dealt out."""
    alpha: PositiveFloat = 1.0
    """The Dirichlet parameter. Smaller is more uneven."""
    artifact_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of clients whose images all have a harmless grey border, as one scanner's might."""
    seed: NonNegativeInt = 0
    """Decides the partition, the attackers, sampling and training."""

    defense: str = "sepal"
    """A defense's name, or [`FILE.py:Class`](plug-ins.md)."""
    defense_options: Table = {}
    """That defense's own options."""
    aggregator: Literal["fedavg", "fedprox", "fednova"] = "fedavg"
    """The strategy that the defense wraps."""
    proximal_mu: PositiveFloat = 0.01
    """FedProx's weight."""
    clean_size: NonNegativeInt | Auto = "auto"
    """Training images set aside for the server, whatever the defense. Auto is 5%."""

    attack: str = "replacement"
    """An attack's name, `none`, or [`FILE.py:Class`](plug-ins.md)."""
    attack_options: Table = {}
    """That attack's own options."""
    attackers: NonNegativeInt | Auto = "auto"
    """Malicious nodes in simulation. Auto is a quarter, rounded down, but one of two or three."""
    trigger: str = "square"
    """A trigger's name, or [`FILE.py:Class`](plug-ins.md)."""
    trigger_options: Table = {}
    """That trigger's own options. The built-in ones have none."""
    trigger_size: PositiveInt = 4
    """The side of a patch, or the thickness of a stripe, in pixels."""
    trigger_row: int = 0
    """The trigger's top row. Negative rows count from the bottom: -1 touches it."""
    trigger_column: int = 0
    """The trigger's left column. Negative columns count from the right."""
    trigger_opacity: Fraction | Auto = "auto"
    """How strongly the trigger shows. Auto is the trigger's own default."""
    target: NonNegativeInt = 2
    """The class that triggered images should be sent to."""
    poison_ratio: Fraction = 0.05
    """The share of an attacker's examples that carry the trigger."""
    attack_start: PositiveInt = 1
    """The first round of the attack. Attackers train honestly before it."""
    attack_end: PositiveInt | Auto = "auto"
    """The last round of the attack. Attackers train honestly after it. Auto is the run's last."""
    participation: Literal["random", "fixed", "single-shot"] = "random"
    """Attackers take part when sampled; or one does every `attack-period` rounds; or one does
    once, six rounds before the end."""
    attack_period: PositiveInt = 1
    """Rounds between attacks under `participation=fixed`."""

    local_epochs: PositiveInt = 1
    """Passes over a client's data each round."""
    batch_size: Annotated[int, Field(ge=2)] = 32
    """Real images in a client's batch."""
    learning_rate: PositiveFloat = 0.02
    """Of the clients' SGD."""
    learning_rate_decay: Fraction = 0.992
    """Multiplies the learning rate each round."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Of the clients' SGD."""
    weight_decay: NonNegativeFloat = 0.0001
    """Of the clients' SGD."""
    align_weight: NonNegativeFloat = 1.0
    """Lambda in SuDA's client objective."""

    mode: Literal["enforce", "watch"] = "enforce"
    """In [watch mode](operating.md) the defense judges and reports, and changes nothing."""
    folder: str = ""
    """Keeps the defense's memory, the audit log and the latest model from one run to the next.
    A run starts from that model, if there is one."""
    names: Annotated[dict[int, str], _FROM_YAML] = {}
    """Sites' names by node id, or in simulation by partition. Nodes can read this setting."""
    on_alert: str = ""
    """`FILE.py:function`, which is called with each alert."""

    progress_size: PositiveInt = 2000
    """Test images that score the early rounds. The last five rounds use them all."""
    threads: PositiveInt = 1
    """CPU threads in each process. Results repeat exactly for the same number."""
    timeout: PositiveFloat = 3600.0
    """Seconds to wait for nodes to connect, and for a round's replies."""
    tensorboard: bool = False
    """Also write each round's numbers to `tensorboard/` in the run folder."""
    data_dir: str = DATA_DIR
    """Where named data sets are kept."""
    out: str = ""
    """The run folder. Empty makes a new one under `runs/`."""
    resume: bool = False
    """Continue the run in `out` from its last whole round."""

    @classmethod
    def salvage(cls, values: Mapping[str, Any]) -> tuple[Self, dict[str, str]]:
        """Validate what can be, with defaults in place of the rest; also return the problems."""
        try:
            return cls.model_validate(values), {}
        except ValidationError as error:
            problems = cls.explain(error)
        return cls.model_validate(
            {k: v for k, v in values.items() if kebab(k) not in problems}
        ), problems

    def on_nodes(self, nodes: int) -> Self:
        """Fit the settings to the nodes. If they are too few, attackers keep their share."""
        fitted = self.model_copy(update={"clients": nodes})
        if self.clients != "auto" and nodes < self.clients and 0 < self.malicious <= self.clients:
            fitted.attackers = max(1, self.malicious * nodes // self.clients)
        per_round = min(fitted.sampled, nodes)
        return fitted.model_copy(update={"per_round": per_round, "attackers": fitted.malicious})

    def fitted(self) -> Self:
        """Fit the settings to the nodes that they ask for."""
        return self.on_nodes(self.nodes)

    @property
    def nodes(self) -> int:
        return SIMULATED_CLIENTS if self.clients == "auto" else self.clients

    @property
    def sampled(self) -> int:
        return min(10, self.nodes) if self.per_round == "auto" else self.per_round

    @property
    def malicious(self) -> int:
        if self.attack == "none":
            return 0
        if self.attackers == "auto":
            return max(self.nodes // 4, min(1, self.nodes - 1))
        return self.attackers

    def held_out(self, training_examples: int) -> int:
        return training_examples // 20 if self.clean_size == "auto" else self.clean_size

    def run_config(self) -> dict[str, Any]:
        """Return the settings as Flower's flat run config."""
        values = self.model_dump(mode="json")
        return {key: json.dumps(v) if isinstance(v, dict) else v for key, v in values.items()}

    def portable(self) -> dict[str, Any]:
        """Return the settings that decide the result, without this machine's folders."""
        local = {"out", "data_dir", "timeout", "resume", "tensorboard", "names", "on_alert"}
        return self.model_dump(mode="json", exclude=local)
