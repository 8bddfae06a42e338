"""A model file or an ONNX file, told apart by its content. Only the first imports torch."""

from pathlib import Path

from fsl_wfrm.errors import InputError
from fsl_wfrm.model.estimator import Classifier
from fsl_wfrm.model.onnxmodel import OnnxModel, is_onnx
from fsl_wfrm.runtime.arguments import StrPath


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
