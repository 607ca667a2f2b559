"""What a report shows of the models and data, small enough to store and holding no real image."""

from pydantic import BaseModel, ConfigDict


class _Stored(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)


class Picture(_Stored):
    """A PNG, and the class that it belongs or leads to."""

    png: bytes
    label: int | None


class Attention(_Stored):
    """Each stage's mean attention map on some images, before and after one round's repair."""

    round: int
    triggered: bool
    before: list[list[list[float]]]
    after: list[list[list[float]]]


class Exhibits(_Stored):
    """`features` holds, for each kind of image, rows of two t-SNE coordinates and the class."""

    classes: list[str] = []
    true_triggers: list[Picture] = []
    surrogate: list[Picture] = []
    features: dict[str, list[tuple[float, float, int]]] = {}
    attention: Attention | None = None
