"""An ONNX graph with 8-bit weights, by ONNX Runtime's dynamic quantiser.

Activations are rounded as the graph runs, so it needs none of the user's images.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image

_FIRST_SHARE = 0.1
"""Of the weights. In a ViT of 12 blocks, that is the embedding and the first block."""
_WIDEST_SPREAD = 64

_SETTINGS: dict[str, dict[str, Any]] = {
    # Seven bits, since x86 processors without VNNI would overflow with eight.
    "MatMul": {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": True},
    "Conv": {"weight_type": QuantType.QUInt8},
}


def quantised(proto: onnx.ModelProto, preprocessing: dict[str, Any]) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder, _quietly():
        path = Path(folder, "model.onnx")
        # Some matrices are still slices of others, which the quantiser would take for activations.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

        folded = onnx.load(path)
        del folded.graph.value_info[:]  # The quantiser may transpose a weight, and not its shape.
        onnx.save(folded, path)
        layers = _robust_layers(folded, _probes(preprocessing))
        for kind, settings in _SETTINGS.items():
            if names := [layer.name for layer in layers if layer.op_type == kind]:
                quantize_dynamic(path, path, [kind], nodes_to_quantize=names, **settings)
        result = onnx.load(path)
    used = {node.domain for node in result.graph.node}
    opsets = [opset for opset in result.opset_import if opset.domain in used]
    del result.opset_import[:]  # ONNX Runtime lists all its own, which other runtimes refuse.
    result.opset_import.extend(opsets)
    return result


def _robust_layers(proto: onnx.ModelProto, probes: NDArray[np.float32]) -> list[onnx.NodeProto]:
    """All but the first, whose errors grow through the rest, and those that have outliers."""
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    layers = [n for n in proto.graph.node if n.op_type in _SETTINGS and n.input[1] in weights]
    sizes = np.cumsum([np.prod(weights[layer.input[1]].dims) for layer in layers])
    layers = layers[np.searchsorted(sizes, _FIRST_SHARE * sizes.max(initial=0), "right") :]

    names = list({layer.input[0] for layer in layers})
    for name in names:
        proto.graph.output.add(name=name)
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    inputs = dict(zip(names, session.run(names, {"images": probes}), strict=False))

    def spread(layer: onnx.NodeProto) -> float:
        if layer.op_type == "MatMul":
            return _spread(inputs[layer.input[0]], axis=-1)
        kernels = onnx.numpy_helper.to_array(weights[layer.input[1]])  # These share a scale too.
        flat = kernels.reshape(len(kernels), -1)
        return max(_spread(inputs[layer.input[0]], axis=1), _spread(flat, axis=1))

    # A readout takes [batch, width], where the backbone has tokens or a grid. It stays exact.
    layers = [layer for layer in layers if inputs[layer.input[0]].ndim > 2]
    return [layer for layer in layers if spread(layer) < _WIDEST_SPREAD]


def _spread(values: NDArray[Any], axis: int) -> float:
    """The largest value, which sets the step of rounding, over the size of a typical one."""
    typical = np.median(np.sqrt(np.square(values).mean(axis)))
    return float(np.abs(values).max() / max(typical, 1e-12))


def _probes(preprocessing: dict[str, Any]) -> NDArray[np.float32]:
    """Coloured blobs on white. ViTs put their outliers on such empty backgrounds."""
    random, size = np.random.default_rng(0), preprocessing["image_size"]
    pictures = []
    for side in (4, 16):
        pixels = np.full((2 * side, 2 * side, 3), 255, np.uint8)
        middle = slice(side // 2, side // 2 + side)
        pixels[middle, middle] = random.integers(256, size=(side, side, 3))
        pictures.append(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))
    normalised = (np.array(pictures) / 255 - preprocessing["mean"]) / preprocessing["std"]
    return np.array(normalised.transpose(0, 3, 1, 2), np.float32)


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser gives advice on the root logger, which would also gain a handler for good."""
    root, handler = logging.getLogger(), logging.NullHandler()

    def is_another(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in record.pathname

    root.addHandler(handler)
    root.addFilter(is_another)
    try:
        yield
    finally:
        root.removeFilter(is_another)
        root.removeHandler(handler)
