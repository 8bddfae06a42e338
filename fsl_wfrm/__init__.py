"""Few-shot fine-tuning of vision transformers with Worst-case Feature Risk Minimization.

The public interface is listed in docs/reference/api.md. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fsl_wfrm.errors import DivergenceError, InputError
from fsl_wfrm.version import __version__ as __version__

if TYPE_CHECKING:
    from fsl_wfrm.dg.evaluate import evaluate_dg
    from fsl_wfrm.fewshot.evaluation.evaluate import evaluate
    from fsl_wfrm.fewshot.fitting.classifier import FewShotClassifier
    from fsl_wfrm.fewshot.labelling.project import LabelProject
    from fsl_wfrm.fewshot.metatraining.metatrain import metatrain
    from fsl_wfrm.model.onnxmodel import OnnxModel
    from fsl_wfrm.model.stored import DGModel
    from fsl_wfrm.risk import FGSM, PGD, WFRM, wfrm_loss

__all__ = [
    "FGSM",
    "PGD",
    "WFRM",
    "DGModel",
    "DivergenceError",
    "FewShotClassifier",
    "InputError",
    "LabelProject",
    "OnnxModel",
    "evaluate",
    "evaluate_dg",
    "metatrain",
    "wfrm_loss",
]

# Importing torch takes seconds, which `--help` and `report` should not pay.
_LAZY = {
    "DGModel": "fsl_wfrm.model.stored",
    "FGSM": "fsl_wfrm.risk",
    "FewShotClassifier": "fsl_wfrm.fewshot.fitting.classifier",
    "LabelProject": "fsl_wfrm.fewshot.labelling.project",
    "OnnxModel": "fsl_wfrm.model.onnxmodel",
    "PGD": "fsl_wfrm.risk",
    "WFRM": "fsl_wfrm.risk",
    "evaluate": "fsl_wfrm.fewshot.evaluation.evaluate",
    "evaluate_dg": "fsl_wfrm.dg.evaluate",
    "metatrain": "fsl_wfrm.fewshot.metatraining.metatrain",
    "wfrm_loss": "fsl_wfrm.risk",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
