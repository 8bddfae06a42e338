"""Our ONNX files, run without torch. docs/ship.md describes them."""

import json
import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from fsl_wfrm.errors import DivergenceError, InputError, first_line, require_format, require_share
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.model.estimate import WEAK_REJECTION
from fsl_wfrm.model.estimator import Classifier
from fsl_wfrm.model.predict import Floats
from fsl_wfrm.runtime.arguments import StrPath

logger = logging.getLogger(__name__)

FORMAT = "fsl-wfrm-onnx"
FORMAT_VERSION = 3

_BATCH_PIXELS = 2**18


def require_onnx(task: str, *packages: str) -> None:
    """Call it before importing ONNX Runtime, which would otherwise report its use to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(
            f"{task} needs {', '.join(missing)}. Install the `onnx` extra: run "
            "pip install '.[onnx]' in the project's folder."
        )


def is_onnx(path: Path) -> bool:
    """A file that is missing or damaged goes by its name."""
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(9)
    if start[4:] == b"\0\0\0\0{":  # A safetensors header's length, and then its JSON.
        return False
    return start[:3:2] == b"\x08\x12" or path.suffix.lower() == ".onnx"


class OnnxFile:
    """A file in ONNX Runtime, on the CPU. It answers for a `Model` and for its `Predictor`."""

    def __init__(self, path: Path) -> None:
        require_onnx("An ONNX file", "onnx", "onnxruntime")
        if not path.is_file():
            problem = "is a folder" if path.exists() else "does not exist"
            raise InputError(f"The model {path} {problem}. Give a file that `export` wrote.")
        self.path = path
        try:
            self._open(str(path))
            about = _read_metadata(path, self._session.get_modelmeta().custom_metadata_map)
            steps = about["preprocessing"]
            self.classes: tuple[Label, ...] = tuple(about["classes"])
            self.image_size = int(steps["image_size"])
            self.decoding = Decoding.of(**about["decoding"])
            self._mean, self._std = steps["mean"], steps["std"]
            self.reject: float | None = about.get("reject")
            self.is_calibrated: bool | None = about["calibrated"]
            self._digests, self._hashes = frozenset(about["digests"]), about["hashes"]
            self._rejection_is_weak = about["rejection_is_weak"]
        except (InputError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no other class.
            raise InputError(
                f"{path} is damaged, or is not an ONNX file. Copy it again, or export it again. "
                f"({first_line(error)})"
            ) from error
        # An int8 file rounds a whole batch on one scale, so images would affect each other.
        self.batch_size = 1 if about["int8"] else max(1, _BATCH_PIXELS // self.image_size**2)

    def run(self, pixels: Pixels) -> dict[str, Floats]:
        # To the last bit as in the docs' recipe, since an int8 file magnifies any difference.
        normalised = ((pixels / 255 - self._mean) / self._std).astype(np.float32)
        rows = self._session.run(self.outputs, {"images": normalised.transpose(0, 3, 1, 2)})
        if not all(np.isfinite(values).all() for values in rows):
            raise DivergenceError("The predictions are not finite. Export the model again.")
        return dict(zip(self.outputs, rows, strict=True))

    def support_digests(self) -> frozenset[str]:
        return self._digests

    def support_hashes(self) -> list[tuple[str, int]]:
        return list(self._hashes)

    def require_classes(self, reject: float | None = None) -> None:
        require_share(reject)
        if not self.classes:
            raise InputError(f"{self.path} is an extractor with no classifier. Use `embed`.")
        if reject is not None:
            self.require_calibration()

    def require_calibration(self) -> None:
        """From here on, `run` gives the familiarity, which every calibrated graph computes."""
        if self._rejection_is_weak:
            logger.warning(WEAK_REJECTION)
        if "familiarity" in self.outputs:
            return
        if not self.is_calibrated:
            raise InputError(
                f"{self.path} cannot tell which images to reject. Export a calibrated model, as "
                "from `fit --calibrate` or `score --calibrate-into`."
            )
        import onnx

        proto = onnx.load(self.path, format="protobuf")
        proto.graph.output.add(name="familiarity")
        self._open(proto.SerializeToString())

    def _open(self, source: str | bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised too, and reported in our words.
        # Threads that spin between runs would take the cores that decode the next images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]


def _read_metadata(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    """What the newest format holds, whichever the file has."""
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} was not made by `fsl-wfrm export`. Give a file that was.")
    version = metadata.get("format_version", "")
    require_format(path, int(version) if version.isdecimal() else None, FORMAT_VERSION)
    keys = ["classes", "preprocessing", "reject", "decoding", "calibrated", "int8"]
    keys += ["digests", "hashes", "rejection_is_weak"]
    about = {key: json.loads(metadata[key]) for key in keys if key in metadata}
    if int(version) < 3:
        steps = about["preprocessing"]
        stated = {key: steps[key] for key in ("pixel_range", "bands", "truncated") if key in steps}
        about["decoding"] = stated | {"always_on_white": True}
        about |= {"calibrated": True if "reject" in about else None, "int8": False}
        about |= {"digests": [], "hashes": [], "rejection_is_weak": False}
    return about


class OnnxModel(Classifier):
    """An exported model. It reads and rejects images as the original does, and needs no torch.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        reject: The share of known images to turn away, or None.
    """

    def __init__(self, file: OnnxFile) -> None:
        self._file, self.classes_, self.reject = file, np.array(file.classes), file.reject

    @classmethod
    def load(cls, path: StrPath, *, reject: float | None = None) -> Self:
        """Read a file that `export` wrote. `reject` replaces the one that it was exported with."""
        model = cls(OnnxFile(Path(path)))
        if reject is not None:
            model._file.require_classes(reject)
            model.reject = reject
        return model

    def _require_features(self) -> None:
        if "features" not in self._file.outputs:
            raise InputError(f"{self._file.path} has no features. Export it with --features.")

    def _fitted(self) -> OnnxFile:
        return self._file

    def _predictor(self) -> OnnxFile:
        return self._file
