"""Find the user's own code: the `module:name` or `FILE.py:name` that a setting gives."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Self

from flwr_sepal.errors import SetupError


@dataclass(frozen=True)
class Factory:
    """Written `[FOLDER/]package.module[.py]:name`. Without a folder, the module is installed.

    `key` is the setting that named it.
    """

    folder: Path | None
    module: str
    name: str
    key: str = "model"

    @classmethod
    def parse(cls, text: str, start: Path, key: str = "model") -> Self:
        """A relative path, or a module that lies in `start`, is taken from there."""
        place, _, name = (part.strip() for part in text.rpartition(":"))
        path = Path(place.removesuffix(".py")).expanduser()
        if not path.name or not all(part.isidentifier() for part in name.split(".")):
            raise SetupError(f"{key}={text!r} must have the form module:name, or FILE.py:name")
        local = cls((start / path.parent).resolve(), path.name, name, key)
        in_folder = len(path.parts) > 1 or place.endswith(".py") or local.file
        return local if in_folder else cls(None, path.name, name, key)

    def __str__(self) -> str:
        return f"{self.folder / self.module if self.folder else self.module}:{self.name}"

    @property
    def file(self) -> Path | None:
        if self.folder is None:
            return None
        stem = self.folder.joinpath(*self.module.split("."))
        return next(filter(Path.is_file, [Path(f"{stem}.py"), stem / "__init__.py"]), None)

    def build(self, shape: tuple[int, int, int], classes: int, keep_defaults: bool = False) -> Any:
        """Call a model's factory, with those of the known arguments that it names."""
        known = dict.fromkeys(("shape", "input_shape"), shape)
        known |= dict.fromkeys(("classes", "num_classes", "n_classes"), classes)  # type: ignore[arg-type]
        known |= dict.fromkeys(("channels", "in_channels"), shape[0])  # type: ignore[arg-type]
        function = self.load()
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

    def load(self) -> Any:
        """Return the function or class."""
        module = self.import_module()
        try:
            found = pkgutil.resolve_name(f"{module}:{self.name}")
        except AttributeError:
            found = None
        if not callable(found) or hasattr(found, "_parameters"):  # an nn.Module is callable too
            raise SetupError(f"{self.key}: {self.module} has no function or class {self.name}")
        return found

    def import_module(self) -> str:
        """Import the module, and return its name in `sys.modules`."""
        if self.folder and not self.file:
            raise SetupError(f"{self.key}: there is no module {self.module} in {self.folder}")
        try:
            with _searched_first(self.folder):
                module = self._import()
        except (Exception, SystemExit) as error:
            raise SetupError(f"{self.key}: importing {self.module} failed ({error!r})") from error
        if self.file and Path(sys.modules[module].__file__ or "").resolve() != self.file.resolve():
            raise SetupError(
                f"{self.key}: another module is already called {self.module}; rename yours"
            )
        return module

    def _import(self) -> str:
        if self.file is None or self.file.parent != self.folder:  # installed, or in a package
            return str(pkgutil.resolve_name(f"{self.module}:").__name__)
        # Named after its path, a user's attacks.py or random.py takes no other module's place.
        name = f"sepal_file_{hashlib.sha256(bytes(self.file)).hexdigest()[:16]}"
        if name not in sys.modules:
            spec = spec_from_file_location(name, self.file)
            assert spec and spec.loader  # noqa: PT018
            sys.modules[name] = module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return name


@contextmanager
def _searched_first(folder: Path | None) -> Iterator[None]:
    """Afterwards the folder's modules stay importable, but shadow nothing."""
    added = [str(folder)] if folder and str(folder) not in sys.path else []
    sys.path[:0] = added
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each not in added] + added
