"""Find and call the user's `module:factory`."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from flwr_sepal.errors import SetupError


@dataclass(frozen=True)
class Factory:
    """Written `[FOLDER/]package.module[.py]:name`. Without a folder, the module is installed."""

    folder: Path | None
    module: str
    name: str

    @classmethod
    def parse(cls, text: str, start: Path) -> Self:
        """A relative path, or a module that lies in `start`, is taken from there."""
        place, _, name = text.rpartition(":")
        path = Path(place.strip().removesuffix(".py")).expanduser()
        if not path.name or not all(part.isidentifier() for part in name.strip().split(".")):
            raise SetupError(
                f"model={text!r} must have the form module:factory, or FILE.py:factory"
            )
        local = cls((start / path.parent).resolve(), path.name, name.strip())
        in_folder = len(path.parts) > 1 or place.strip().endswith(".py") or local.file
        return local if in_folder else cls(None, path.name, local.name)

    def __str__(self) -> str:
        return f"{self.folder / self.module if self.folder else self.module}:{self.name}"

    @property
    def file(self) -> Path | None:
        if self.folder is None:
            return None
        stem = self.folder.joinpath(*self.module.split("."))
        return next(filter(Path.is_file, [Path(f"{stem}.py"), stem / "__init__.py"]), None)

    def build(self, shape: tuple[int, int, int], classes: int, keep_defaults: bool = False) -> Any:
        """Call the factory, with those of the known arguments that it names."""
        known = dict.fromkeys(("shape", "input_shape"), shape)
        known |= dict.fromkeys(("classes", "num_classes", "n_classes"), classes)  # type: ignore[arg-type]
        known |= dict.fromkeys(("channels", "in_channels"), shape[0])  # type: ignore[arg-type]
        function = self._load()
        try:
            return function(
                **{
                    name: known[name]
                    for name, each in inspect.signature(function).parameters.items()
                    if name in known and not (keep_defaults and each.default is not each.empty)
                }
            )
        except Exception as error:
            raise SetupError(
                f"calling {self} failed ({error!r}); it may take no arguments, "
                f"or any of {', '.join(known)}"
            ) from error

    def _load(self) -> Callable[..., Any]:
        if self.folder and not self.file:
            raise SetupError(f"model: there is no module {self.module} in {self.folder}")
        added = [str(self.folder)] if self.folder and str(self.folder) not in sys.path else []
        try:
            sys.path[:0] = added
            found: Any = importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise SetupError(f"model: importing {self.module} failed ({error!r})") from error
        finally:  # its neighbours stay importable, but must not shadow anything else
            sys.path[:] = [each for each in sys.path if each not in added] + added
        if self.file and os.path.realpath(getattr(found, "__file__", "") or "") != os.path.realpath(
            self.file
        ):
            raise SetupError(f"model: another module is already called {self.module}; rename yours")
        for part in self.name.split("."):
            found = getattr(found, part, None)
        if not callable(found) or hasattr(found, "_parameters"):
            raise SetupError(
                f"model: {self.module} has no function or class {self.name}; name one that "
                "returns a new model"
            )
        return found  # type: ignore[no-any-return]
