"""Store nested tensors and plain values so that a crash at any moment leaves a whole copy.

`state.json` holds the structure and is replaced in one step. Tensors are in safetensors packs that
it names. One that has not changed since the last save stays in its old pack, so a save writes
about one round's worth, however much a defense remembers. Nothing is ever unpickled.
"""

import json
import secrets
import weakref
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.runtime import default_device
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, check_format, write_whole

_STATE, _PACK = "state.json", ".safetensors"
# By id: the tensor, unless it has been freed; its count of in-place changes; its place.
_Places = dict[int, tuple[weakref.ref[Tensor], int, dict[str, Any]]]


class Checkpoint:
    """A private folder. Dataclasses come back as dicts, and tuples as tuples."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored: _Places = {}

    def save(self, state: Any) -> None:
        pack, fresh = secrets.token_hex(8), dict[str, Tensor]()
        stored: _Places = {}

        def place(tensor: Tensor) -> dict[str, Any]:
            known = stored.get(id(tensor)) or self._stored.get(id(tensor))
            held, version, where = known or (weakref.ref(tensor), -1, {})
            if held() is not tensor or version != tensor._version:
                order, name = tensor.dim_order(), str(len(fresh))  # the layout decides rounding
                fresh[name] = tensor.detach().permute(order).to("cpu", copy=True).contiguous()
                where = {"pack": pack, "name": name, "order": order, "gpu": tensor.is_cuda}
            stored[id(tensor)] = weakref.ref(tensor), tensor._version, where
            return where

        def encode(value: Any) -> Any:
            if isinstance(value, Tensor):
                return {"tensor": place(value)}
            if is_dataclass(value):
                value = {field.name: getattr(value, field.name) for field in fields(value)}
            if isinstance(value, Mapping):
                return {"pairs": [[encode(key), encode(inner)] for key, inner in value.items()]}
            if isinstance(value, tuple):
                return {"tuple": [encode(inner) for inner in value]}
            if isinstance(value, list | set):
                return [encode(inner) for inner in value]
            if isinstance(value, str | int | float | None):
                return value
            raise SetupError(
                f"a checkpoint cannot hold a {type(value).__name__}; keep tensors and plain "
                "values, or list the attribute in the defense's `rebuilt`"
            )

        text = json.dumps({FORMAT_KEY: FORMAT_VERSION, "state": encode(state)})
        self.path.mkdir(mode=0o700, exist_ok=True)
        write_whole(self.path / f"{pack}{_PACK}", save(fresh, {FORMAT_KEY: str(FORMAT_VERSION)}))
        write_whole(self.path / _STATE, text.encode())
        self._stored = stored
        needed = {_STATE, *(where["pack"] + _PACK for *_, where in stored.values())}
        for file in list(self.path.iterdir()):
            if file.name not in needed:
                file.unlink()

    def load(self) -> Any:
        """Return the last whole state, or None if none was ever saved."""
        if not (self.path / _STATE).exists():
            return None
        packs: dict[str, dict[str, Tensor]] = {}

        def decode(node: dict[str, Any]) -> Any:
            if "pairs" in node or "tuple" in node:
                return dict(node["pairs"]) if "pairs" in node else tuple(node["tuple"])
            if (where := node.get("tensor")) is None:
                return node
            if (pack := Path(where["pack"]).name) not in packs:
                packs[pack] = load((self.path / f"{pack}{_PACK}").read_bytes())
            back = torch.tensor(where["order"], dtype=torch.long).argsort().tolist()
            tensor = packs[pack][where["name"]].clone().permute(back)
            return tensor.to(default_device()) if where["gpu"] else tensor

        try:
            text = (self.path / _STATE).read_bytes()
            check_format(json.loads(text).get(FORMAT_KEY), self.path / _STATE)
            return json.loads(text, object_hook=decode)["state"]
        except (json.JSONDecodeError, KeyError, FileNotFoundError, SafetensorError) as error:
            raise SetupError(
                f"the checkpoint in {self.path} is damaged ({error}); "
                "restore it, or delete it to start this run again from round 1"
            ) from error
