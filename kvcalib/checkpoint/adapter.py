"""A LoRA adapter as PEFT saves it: what it was trained on, and the modules that it changes."""

from dataclasses import dataclass
from pathlib import Path

from .contents import locate
from .documents import read_document
from .files import reading
from .names import EDITED
from .shards import read_header
from .stacks import OTHER_TOWER

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class AdapterFiles:
    base_model: str
    tensors: tuple[str, ...]

    @property
    def changes_q_or_k(self) -> bool:
        own = (name for name in self.tensors if not OTHER_TOWER.search(name))
        return any(part in EDITED for name in own for part in name.split("."))

    def names_as_base(self, model: str) -> bool:
        return Path(self.base_model).resolve() == Path(model).resolve() and bool(self.base_model)


def open_adapter(name: str) -> AdapterFiles:
    """From a folder or the hub. No weight is read or downloaded."""
    with reading(name):
        files = locate(name, None, _CONFIG)
        base = read_document(files, _CONFIG).get("base_model_name_or_path")
        return AdapterFiles(str(base or ""), tuple(t.name for t in read_header(files, _WEIGHTS)))
