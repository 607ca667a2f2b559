"""Store nested tensors and plain values so that a crash at any moment leaves a whole copy.

`state.json` holds the structure and is replaced in one step. Tensors are in safetensors packs that
it names. Each is known by the digest of its content. One that is already in a pack stays there, so
a save writes about one round's worth, however much a defense remembers. The same digests, and one
of the structure, reveal damage on loading. Nothing is ever unpickled.
"""

import hashlib
import json
import secrets
from collections import defaultdict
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
from flwr_sepal.store.data_key import data_key
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, check_format, write_whole

_STATE, _PACK = "state.json", ".safetensors"
_DIGEST = "digest"  # release 0.1 stored none
_LARGE = 1 << 20  # bytes from which a tensor has a pack to itself, to keep no stale ones on disk
_PRIVATE = 0o600


class Checkpoint:
    """A private folder. Dataclasses come back as dicts, and tuples as tuples."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[str, dict[str, str]] = {}  # each stored tensor's, by its digest

    def save(self, state: Any) -> None:
        shared, places = secrets.token_hex(8), dict[str, dict[str, str]]()
        packs = defaultdict[str, dict[str, Tensor]](dict)

        def place(tensor: Tensor) -> dict[str, Any]:
            order = tensor.dim_order()  # the layout decides rounding
            dense = tensor.detach().permute(order).cpu().contiguous()
            if (digest := data_key(dense)) in self._places:
                places[digest] = self._places[digest]
            elif digest not in places:
                pack = shared if dense.nbytes < _LARGE else secrets.token_hex(8)
                places[digest] = {"pack": pack, "name": digest}
                # safetensors refuses views of one another
                packs[pack][digest] = dense.clone() if pack == shared else dense
            return {**places[digest], _DIGEST: digest, "order": order, "gpu": tensor.is_cuda}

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

        tree = encode(state)
        text = json.dumps({FORMAT_KEY: FORMAT_VERSION, _DIGEST: _digest(tree), "state": tree})
        self.path.mkdir(mode=0o700, exist_ok=True)
        for pack, tensors in packs.items():
            content = save(tensors, {FORMAT_KEY: str(FORMAT_VERSION)})
            write_whole(self.path / f"{pack}{_PACK}", content, _PRIVATE)
        write_whole(self.path / _STATE, text.encode(), _PRIVATE)
        self._places = places
        needed = {_STATE, *(where["pack"] + _PACK for where in places.values())}
        for file in list(self.path.iterdir()):
            if file.name not in needed:
                file.unlink()

    def load(self) -> Any:
        """Return the last whole state, or None if none was ever saved."""
        if not (self.path / _STATE).exists():
            return None
        try:
            return self._read()
        except SetupError:
            raise
        except (ValueError, LookupError, FileNotFoundError, SafetensorError) as error:
            raise SetupError(
                f"the checkpoint in {self.path} is damaged ({error}); "
                "restore it, or delete it to start this run again from round 1"
            ) from error

    def _read(self) -> Any:
        packs: dict[str, dict[str, Tensor]] = {}
        places = {}

        def decode(node: dict[str, Any]) -> Any:
            if "pairs" in node or "tuple" in node:
                return dict(node["pairs"]) if "pairs" in node else tuple(node["tuple"])
            if (where := node.get("tensor")) is None:
                return node
            if (pack := Path(where["pack"]).name) not in packs:
                packs[pack] = load((self.path / f"{pack}{_PACK}").read_bytes())
            dense = packs[pack][where["name"]]
            if dense.nbytes >= _LARGE and len(packs[pack]) == 1:
                del packs[pack]
            if (digest := data_key(dense)) != where.get(_DIGEST, digest):
                raise ValueError(f"a tensor in {pack}{_PACK} does not match its checksum")
            places[digest] = {"pack": pack, "name": where["name"]}
            back = torch.tensor(where["order"], dtype=torch.long).argsort().tolist()
            tensor = dense.clone().permute(back)
            return tensor.to(default_device()) if where["gpu"] else tensor

        text = (self.path / _STATE).read_bytes()
        stored = json.loads(text)
        check_format(stored[FORMAT_KEY], self.path / _STATE)
        if stored.keys() != {FORMAT_KEY, "state"} and stored[_DIGEST] != _digest(stored["state"]):
            raise ValueError(f"{_STATE} does not match its checksum")
        state = json.loads(text, object_hook=decode)["state"]
        self._places = places
        return state


def _digest(tree: Any) -> str:
    return hashlib.sha256(json.dumps(tree).encode()).hexdigest()
