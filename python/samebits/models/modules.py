"""The list of modules in a sentence-transformers folder, and where its encoder's files are."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from samebits._base.errors import ModelError
from samebits.hub.layout import CONFIGURATION_MARKS
from samebits.models.config import Config, read_json

# Early releases named the Transformer module's configuration after the encoder's family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


class Module(NamedTuple):
    type: str
    folder: str

    @property
    def kind(self) -> str:
        """The class's name, which stayed when the library moved it; "" for a model's own class."""
        return self.type.rpartition(".")[2] * self.type.startswith("sentence_transformers.")


def list_modules(root: Path) -> list[Module]:
    modules = []
    for listed in read_json(root / "modules.json", list):
        if not isinstance(listed, dict):
            raise ModelError(f"modules.json lists {listed!r} in place of a module")
        entry = Config(listed, "modules.json")
        folder = entry.text("path")
        if Path(folder).is_absolute() or ".." in Path(folder).parts or "\0" in folder:
            raise entry.wrong("path", "a folder inside the model's folder, not outside it")
        modules.append(Module(entry.text("type"), folder))
    return modules


def sentence_config(read: Callable[[str], Config]) -> Config:
    """The Transformer module's configuration; an empty one if there is none."""
    configs = [read(f"sentence_{family}_config.json") for family in _FAMILIES]
    return next(filter(None, configs), configs[0])


def first_module(root: Path) -> Module:
    """Only the tasks need a sound list, so a damaged one is theirs to report."""
    try:
        return list_modules(root)[0]
    except (ModelError, IndexError):
        return Module("", "")


def encoder_folder(root: Path) -> Path:
    """The oldest layout has the encoder in a subfolder, such as 0_Transformer.

    An export or a quantized copy keeps such a modules.json, and has the encoder beside it.
    """
    for name in CONFIGURATION_MARKS:
        for folder in (root / first_module(root).folder, root):
            if os.path.isfile(folder / name):  # noqa: PTH113 (Path's raises for a long name)
                return folder
    return root
