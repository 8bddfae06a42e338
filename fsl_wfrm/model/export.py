"""A model as one ONNX file, traced from the same forward pass that fitted it."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import InputError
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.runtime.atomic import replacing, require_writable
from fsl_wfrm.runtime.devices import readable_tf32

logger = logging.getLogger(__name__)

FORMAT = "fsl-wfrm-onnx"
FORMAT_VERSION = 2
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
    model: Model, path: Path, *, features: bool = False, reject: float | None = None
) -> None:
    """Write the file, once onnxruntime has shown that it gives the model's outputs.

    It has one output unless more are asked for, since programs unpack `session.run(None, ...)`.
    """
    names = ["probabilities"] if model.classes else []
    names += ["features"] if features or not names else []
    if reject is not None:
        model.require_classes(reject)
        names, reject = [*names, "familiarity", "rejected"], float(reject)
    require_writable(path, kind="an ONNX model")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(
            f"Exporting needs {', '.join(missing)}. Install the `onnx` extra: run "
            "pip install '.[onnx]' in the project's folder."
        )
    import onnx
    import onnxruntime

    if 4 * model.weight_count() >= _LARGEST_FILE:
        raise InputError("One ONNX file holds at most 2 GB. Fit on a smaller backbone.")
    logger.info("Tracing the model, which can take a minute.")
    predictor = Predictor(model).eval()
    shape = (3, 3, model.image_size, model.image_size)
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
    proto = program.model_proto
    graph = proto.graph
    # The exporter notes stack traces, with this computer's paths, on everything.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    onnx.helper.set_model_props(
        proto,
        {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "classes": json.dumps(model.classes),
            "preprocessing": json.dumps(model.preprocessing()),
        }
        | ({} if reject is None else {"reject": json.dumps(reject)}),
    )

    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch, expected in checks:
        for name, ours in zip(names, session.run(None, {"images": batch.numpy()}), strict=True):
            if name in expected:  # On the threshold, rounding may decide `rejected`.
                tolerance = _TOLERANCE * max(1, float(expected[name].abs().max()))
                np.testing.assert_allclose(
                    ours, expected[name].numpy(), atol=tolerance, err_msg="Export is faulty."
                )
    with replacing(path) as temporary:
        temporary.write_bytes(content)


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
