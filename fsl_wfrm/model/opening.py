"""A model file or an ONNX file, told apart by its content. Only the first imports torch."""

from pathlib import Path

from fsl_wfrm.errors import InputError
from fsl_wfrm.model.estimator import Classifier
from fsl_wfrm.model.onnxmodel import OnnxModel
from fsl_wfrm.runtime.arguments import StrPath


def is_onnx(path: Path) -> bool:
    """A file that is missing or damaged goes by its name."""
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(9)
    if start[4:] == b"\0\0\0\0{":  # A safetensors header's length, and then its JSON.
        return False
    return start[:3:2] == b"\x08\x12" or path.suffix.lower() == ".onnx"


def open_model(
    path: Path, backbone: StrPath | None = None, device: str = "auto", precision: str = "fp32"
) -> Classifier:
    """Ready to run, with the `reject` that it was saved or exported with."""
    if not is_onnx(path):
        from fsl_wfrm.model.file import ModelFile
        from fsl_wfrm.model.stored import StoredModel

        return StoredModel(ModelFile.read(path), backbone, device, precision)
    if backbone is not None:
        raise InputError(f"{path} holds its own backbone. Leave out --backbone.")
    if device not in ("auto", "cpu") or precision not in ("auto", "fp32"):
        raise InputError(
            "An ONNX file runs on the CPU, in the precision that it was exported with. Leave out "
            "--device and --precision, or give the model file."
        )
    return OnnxModel.load(path)
