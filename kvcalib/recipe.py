"""Every option that decides the scales, once. Flags and YAML both fill it."""

import difflib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from importlib.resources import files
from pathlib import Path
from typing import Any

from . import options
from .engines import engine_specs
from .errors import OptionError

METHODS = ("search", "amax")
GRANULARITIES = ("tensor", "head")


@dataclass(frozen=True)
class Recipe:
    """No `data` means the built-in corpus. No `max_length` means 2,048, or a shorter context."""

    data: tuple[str, ...] = ()
    text_column: str | None = None
    samples: int = 512
    max_length: int | None = None
    seed: int = 0
    method: str = "amax"
    headroom: float = 2.0
    granularity: str = "tensor"
    align: bool = False
    engine: tuple[str, ...] = ("vllm",)
    dtype: str = "auto"

    def __post_init__(self) -> None:
        for name in ("data", "engine"):
            object.__setattr__(self, name, options.several(name, getattr(self, name)))
        engine_specs(self.engine)
        options.check_count("samples", self.samples)
        options.check_count("seed", self.seed, 0)
        options.check_choice("method", self.method, METHODS)
        options.check_number("headroom", self.headroom, 1)
        options.check_choice("granularity", self.granularity, GRANULARITIES)
        options.check_switch("align", self.align)
        options.check_choice("dtype", self.dtype, options.DTYPES)
        if self.max_length is not None:
            options.check_count("max_length", self.max_length)
        if self.text_column is not None:
            options.check_text("text_column", self.text_column)

    def to_json(self) -> dict[str, Any]:
        """Data is named without its path, which is private to one machine."""
        return asdict(self) | {"data": [Path(source).name for source in self.data]}


def shipped_recipes() -> dict[str, str]:
    """Each recipe's YAML text, by name."""
    entries = sorted(files("kvcalib.recipes").iterdir(), key=lambda entry: entry.name)
    recipes = (entry for entry in entries if entry.name.endswith(".yaml"))
    return {entry.name.removesuffix(".yaml"): entry.read_text("utf-8") for entry in recipes}


def load_recipe(recipe: options.Source | None, overrides: Mapping[str, Any]) -> Recipe:
    """Read a shipped recipe or a YAML file. An override that is not None wins."""
    given = {key: value for key, value in overrides.items() if value is not None}
    return Recipe(**({} if recipe is None else _read(str(recipe))) | given)


def _read(recipe: str) -> dict[str, Any]:
    import yaml

    shipped = shipped_recipes()
    try:
        settings = yaml.safe_load(shipped.get(recipe) or Path(recipe).read_bytes())
    except OSError as error:
        raise OptionError(
            f"Cannot read the recipe {recipe}: {error.strerror}.",
            f"Give a YAML file, or one of {', '.join(shipped)}.",
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise OptionError(f"{recipe} is not valid YAML: {cause}", "Correct the file.") from error
    if not isinstance(settings, dict):
        raise OptionError(f"{recipe} holds no options.", "Write one `name: value` on each line.")
    settings = {str(key).replace("-", "_"): value for key, value in settings.items()}
    known = [field.name for field in fields(Recipe)]
    for key in settings.keys() - set(known):
        close = difflib.get_close_matches(key.lower(), known, 1)
        fix = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
        raise OptionError(f"{recipe} has the unknown option {key!r}.", fix)
    return {key: value for key, value in settings.items() if value is not None}
