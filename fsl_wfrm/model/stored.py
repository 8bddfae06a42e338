"""A model file, ready to run."""

from pathlib import Path
from typing import Self

from fsl_wfrm.errors import InputError
from fsl_wfrm.model.estimator import Estimator
from fsl_wfrm.model.file import ModelFile, save_model
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.runtime.devices import PRECISIONS, choose_device, choose_precision


class StoredModel(Estimator):
    """Of `fit` or of `dg`, on a device."""

    def __init__(
        self,
        file: ModelFile,
        backbone: StrPath | None = None,
        device: str = "auto",
        precision: str = "fp32",
        reject: float | None = None,
    ) -> None:
        self._device = choose_device(device)
        self._dtype = PRECISIONS[choose_precision(precision, self._device)]
        self._was_embedded = file.has_backbone
        self._adopt(file.model(backbone))
        self.reject = self._model.reject if reject is None else reject

    def save(self, path: StrPath) -> None:
        """Write one safetensors file, as after `calibrate_on`."""
        save_model(self._with_reject(), Path(path), embed_backbone=self._was_embedded)

    def _adopt(self, model: Model) -> Self:
        self._ready: Predictor | None = None
        return super()._adopt(model)

    def _predictor(self) -> Predictor:
        self._ready = self._ready or Predictor(self._model, self._device, self._dtype)
        return self._ready


class DGModel(StoredModel):
    """A model that `fsl-wfrm dg` trained. Made by `load`."""

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        backbone: StrPath | None = None,
        device: str = "auto",
        reject: float | None = None,
    ) -> Self:
        """Read a model file, to run on `device`. Give `backbone` if a frozen ViT has moved.

        `reject` replaces the share of known images to turn away that the file was saved with.
        """
        file = ModelFile.read(Path(path))
        if not file.is_from_dg:
            raise InputError(f"{path} was made by `fit`, not `dg`. FewShotClassifier loads it.")
        return cls(file, backbone, device, reject=reject)
