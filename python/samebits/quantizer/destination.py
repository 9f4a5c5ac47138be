"""Where a quantized model goes, and in which kind of file."""

from pathlib import Path

from samebits._base.errors import InvalidValueError, check_choice
from samebits._base.files import check_not_an_input, check_replaceable, writing
from samebits.models.model import Model
from samebits.quantizer.folders import check_folder
from samebits.quantizer.targets.compressed_tensors import CompressedTensors
from samebits.quantizer.targets.gguf import Gguf
from samebits.quantizer.targets.target import Target

KINDS = ("onnx", "gguf", "compressed-tensors")
_TARGETS: dict[str, type[Target]] = {"gguf": Gguf, "compressed-tensors": CompressedTensors}


class Destination:
    def __init__(self, output: Path, to: str | None) -> None:
        named = output.suffix.lower()[1:]
        self.is_file = named in ("onnx", "gguf")
        self.kind = (named if self.is_file else "onnx") if to is None else to
        check_choice("to", self.kind, KINDS)
        if self.kind != named and (self.is_file or self.kind == "gguf"):
            needed = "a name that ends in .gguf" if self.kind == "gguf" else "a folder"
            raise InvalidValueError(f"the output is '{output}', and {self.kind} needs {needed}")
        inner = "model.onnx" if self.kind == "onnx" else "model.safetensors"
        self.output, self.model = output, output if self.is_file else output / inner

    def check(self, source: Model) -> None:
        if not self.is_file:
            check_folder(self.output, source.companions().keys())
        check_replaceable(self.model)
        check_not_an_input(self.model, *source.stamps())
        others = ("model.onnx", "onnx", "adapter_config.json") * (self.kind == "compressed-tensors")
        for name in others:
            if (self.output / name).exists():
                raise InvalidValueError(
                    f"'{self.output}' holds {name}, which would be read before or with the new "
                    "weights; choose another folder"
                )

    def target(self, source: Model) -> Target | None:
        """None for ONNX."""
        return _TARGETS[self.kind](source) if self.kind in _TARGETS else None

    def stage_companions(self, source: Model, staged: Path) -> None:
        for name, content in ({} if self.is_file else source.companions()).items():
            with writing(self.output / name):
                (staged / name).parent.mkdir(exist_ok=True)
                (staged / name).write_bytes(content)
