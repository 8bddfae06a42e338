"""A model as one ONNX file, traced from the same forward pass that fitted it."""

import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.pixels import Decoded
from fsl_wfrm.model.agreement import Agreement, compare
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.model.onnxmodel import FORMAT, FORMAT_VERSION, OnnxFile, require_onnx
from fsl_wfrm.runtime.atomic import replacing, require_writable
from fsl_wfrm.runtime.devices import readable_tf32

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger(__name__)

OPSET = 20  # The first with an operator for GELU.

_LARGEST_FILE = 2**31
_TOLERANCE = 1e-3


class _Exported(torch.nn.Module):
    def __init__(self, predictor: Predictor, names: list[str], reject: float | None) -> None:
        super().__init__()
        self.predictor, self.names, self.reject = predictor, names, reject

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.predictor(images)
        if self.reject is not None:
            outputs["rejected"] = outputs["familiarity"] < self.reject
        return tuple(outputs[name] for name in self.names)


def export_onnx(
    model: Model,
    path: Path,
    *,
    features: bool = False,
    reject: float | None = None,
    int8: bool = False,
    check: Iterable[Any] | None = None,
) -> Agreement | None:
    """Write the file, and say how it agrees with the model on the images to `check`.

    It has one output unless more are asked for, since programs unpack `session.run(None, ...)`.
    """
    names = ["probabilities"] if model.classes else []
    names += ["features"] if features or not names else []
    if reject is not None:
        model.require_classes(reject)
        reject = float(reject)
    names += ["familiarity"] if model.is_calibrated else []
    names += [] if reject is None else ["rejected"]
    require_writable(path, kind="an ONNX model")
    require_onnx("Exporting", "onnx", "onnxscript", "onnxruntime")
    import onnx

    if 4 * model.weight_count() >= _LARGEST_FILE:
        raise InputError("One ONNX file holds at most 2 GB. Fit on a smaller backbone.")
    logger.info("Tracing the model, which can take a minute.")
    predictor = Predictor(model).eval()
    proto = _traced(predictor, names, reject)
    if int8:
        from fsl_wfrm.model.quantising import quantised

        proto = quantised(proto, model.preprocessing())
    if model.is_calibrated and reject is None:
        del proto.graph.output[-1]  # It stays in the graph, for a later `predict --reject`.
    onnx.helper.set_model_props(proto, _metadata(model, reject, int8))

    agreement = None
    with replacing(path, "an ONNX model") as temporary:
        temporary.write_bytes(proto.SerializeToString())
        if check is not None:
            agreement = compare(predictor, OnnxFile(temporary), check, reject)
        elif int8 and model.kept:
            kept = [Decoded("kept", pixels) for pixels in model.kept.pixels.numpy()]
            agreement = compare(predictor, OnnxFile(temporary), kept, reject, are_kept=True)
        elif int8:
            logger.warning("The int8 file is unchecked. Test it on your images with --check.")
    return agreement


def _traced(predictor: Predictor, names: list[str], reject: float | None) -> "ModelProto":
    """The float32 graph, once ONNX Runtime has shown that it gives the model's outputs."""
    import onnxruntime

    shape = (3, 3, predictor.image_size, predictor.image_size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    # Before tracing, so that whatever the encoder caches is made of real tensors.
    checks = [(batch, predictor.outputs(batch)) for batch in (images[:1], images)]
    with _quietly(), readable_tf32():
        program = torch.onnx.export(
            _Exported(predictor, names, reject).eval(),
            (images[:2],),
            input_names=["images"],
            output_names=names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto: ModelProto = program.model_proto
    graph = proto.graph
    # The exporter notes stack traces, with this computer's paths, on everything.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]

    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch, expected in checks:
        for name, ours in zip(names, session.run(None, {"images": batch.numpy()}), strict=True):
            if name in expected:  # On the threshold, rounding may decide `rejected`.
                tolerance = _TOLERANCE * max(1, float(expected[name].abs().max()))
                np.testing.assert_allclose(
                    ours, expected[name].numpy(), atol=tolerance, err_msg="Export is faulty."
                )
    return proto


def _metadata(model: Model, reject: float | None, int8: bool) -> dict[str, str]:
    about = {
        "classes": model.classes,
        "preprocessing": _steps(model),
        "decoding": model.decoding.stored(),
        "calibrated": model.is_calibrated,
        "int8": int8,
        "digests": sorted(model.support_digests()),
        "hashes": sorted(model.support_hashes()),
        "rejection_is_weak": model.training.get("rejection_is_weak", False),
    }
    if reject is not None:
        about["reject"] = reject
    encoded = {key: json.dumps(value) for key, value in about.items()}
    return {"format": FORMAT, "format_version": str(FORMAT_VERSION), **encoded}


def _steps(model: Model) -> dict[str, Any]:
    """Everything between an image file and the graph's input, in order."""
    decoding, pixels = model.decoding, model.preprocessing()
    return {
        "frame": "first",
        **decoding.stated(),
        "deep_samples": "scaled to 8 bits, over pixel_range or else the file's depth",
        "orientation": "exif",
        "alpha_background": "white",
        "alpha_background_of_white_images": "white" if decoding.always_on_white else "black",
        "colour": "RGB",
        "colour_profile": "ignored",
        "image_size": pixels["image_size"],
        "resize": pixels["resize"],
        "interpolation": pixels["interpolation"],
        "antialias": True,
        "divide_by": 255,
        "mean": pixels["mean"],
        "std": pixels["std"],
        "layout": "NCHW",
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    theirs = logging.getLogger("torch.onnx")
    level = theirs.level
    theirs.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        theirs.setLevel(level)
