"""The base of everything that users configure by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from flwr_sepal.errors import SetupError, suggest

Fraction = Annotated[float, Field(gt=0, le=1)]


def kebab(name: str) -> str:
    """Spell a key as files and the command line do."""
    return name.replace("_", "-")


class Options(BaseModel):
    """Keyword-only, typed settings. Keys take hyphens or underscores; unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        alias_generator=kebab,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        # pydantic would read `rounds: yes` as 1; as a word it is refused wherever a number is due.
        return {
            kebab(str(key)): str(value).lower() if isinstance(value, bool) else value
            for key, value in values.items()
        }

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate a mapping, and report all its problems together."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            whole = prefix.replace(".", ": ")  # for a problem of no single key
            problems = [
                (prefix if key else whole) + text for key, text in cls.explain(error).items()
            ]
            raise SetupError(*problems) from None

    @classmethod
    def explain(cls, error: ValidationError) -> dict[str, str]:
        """Return one sentence for each key at fault."""
        problems: dict[str, str] = {}
        for fault in error.errors():
            owner, path = cls._locate(fault["loc"])
            key = ".".join(path)
            if fault["type"] in ("extra_forbidden", "invalid_key"):
                known = map(kebab, owner.model_fields)
                problems[key] = f"{key} is not a setting; {suggest(path[-1], known)}"
                continue
            need = fault["msg"].removeprefix("Input ").removeprefix("Value error, ")
            need = need.split(", unable to")[0]
            if not key:
                problems[key] = need
            elif fault["type"] == "missing":
                problems[key] = f"{key} has no default; set it"
            elif key in problems:  # another branch of a union
                problems[key] += f", or {need.removeprefix('should be ')}"
            else:
                problems[key] = f"{key}={fault['input']!r} {need}"
        return problems

    @classmethod
    def _locate(cls, location: tuple[int | str, ...]) -> tuple[type[Options], list[str]]:
        if not location:
            return cls, []
        key = kebab(str(location[0]))
        field = cls.model_fields.get(key.replace("-", "_"))
        nested = field.annotation if field else None
        if location[1:] and isinstance(nested, type) and issubclass(nested, Options):
            owner, path = nested._locate(location[1:])
            return owner, [key, *path]
        return cls, [key]
