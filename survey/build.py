"""Save a tiny model of each architecture, in an engine's environment and with its transformers.

    DIR/bin/python -m survey.build FOLDER < ARCHITECTURES

It prints a JSON object: for each architecture, null or the reason that there is no such model.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from .settings import as_published
from .shrink import tiny_config

_MOST_PARAMETERS = 350_000_000


def checked_config(model_class: Any, most: dict[str, int] | None = None) -> Any:
    config = tiny_config(model_class.config_class.model_type, most)
    with torch.device("meta"):
        count = sum(weight.numel() for weight in model_class(config).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it shrinks only to {count:,} parameters")
    return config


def save_empty(model_class: Any, architecture: str, folder: Path) -> None:
    """A loader needs names and shapes alone."""
    config = checked_config(model_class)
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    rename_as_published(folder, config.model_type, architecture)


def rename_as_published(folder: Path, model_type: str, architecture: str) -> None:
    weights = load_file(file := folder / "model.safetensors")
    published = dict(as_published(model_type, *pair) for pair in weights.items())
    file.unlink()  # it is still mapped
    save_file(published, file, metadata={"format": "pt"})
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"architectures": [architecture]}))


def plain_name(name: str) -> str:
    """An engine may spell a class as its maker did, and transformers with other capitals."""
    return name.replace("_", "").lower()


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    classes = {plain_name(name): name for name in dir(transformers)}
    reasons: dict[str, str | None] = {}
    for architecture in sys.stdin.read().split():
        name = classes.get(plain_name(architecture))
        reasons[architecture] = None if name else "transformers has no such class"
        folder = Path(sys.argv[1], architecture)
        try:
            if name and not (folder / "model.safetensors").exists():
                save_empty(getattr(transformers, name), architecture, folder)
        except Exception as error:
            reasons[architecture] = f"no tiny model: {first_line(error)}"
    print(json.dumps(reasons))


if __name__ == "__main__":
    main()
