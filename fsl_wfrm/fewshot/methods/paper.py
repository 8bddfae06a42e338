"""The setting of the WFRM paper's Meta-Dataset table, which `--paper` selects."""

import logging
from pathlib import Path

from fsl_wfrm.adapters.ett import ETT
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.report.published import DATASETS

logger = logging.getLogger(__name__)

BACKBONE = "dino-vits16"

_RATES = dict.fromkeys(("ilsvrc_2012", "omniglot", "cu_birds", "fungi", "mscoco"), 5e-4)
_RATES["traffic_sign"] = 5e-3


def has_rates(method: Method) -> bool:
    """The paper's table of rates is for eTT, perturbed or not."""
    return isinstance(method.adapter, ETT) and method.views is None


def rate(dataset: str) -> float:
    if dataset not in DATASETS:
        logger.warning('The paper has no rate for a dataset named "%s", so it gets 0.001.', dataset)
    return _RATES.get(dataset, 1e-3)


def could_be_the_authors(backbone: Backbone) -> bool:
    """Their weights are a DINO training checkpoint of ViT-S/16. No hash of it is published."""
    if not backbone.from_training_checkpoint:
        return False
    shape = backbone.model.get_parameter("patch_embed.proj.weight").shape
    public = Path(backbone.name).name.startswith("dino_deitsmall")  # DINO's own release.
    return not public and shape == (384, 3, 16, 16)


def explain_weights(backbone: Backbone) -> None:
    if could_be_the_authors(backbone):
        logger.info(
            "Taking %s for the authors' 712-class checkpoint, which cannot be verified.",
            backbone.name,
        )
    else:
        logger.warning(
            "%s is not the authors' 712-class checkpoint. Public DINO weights, like most others, "
            "saw ImageNet's test classes, so these scores are not comparable with the paper's. "
            "docs/evaluate.md says where that checkpoint is.",
            backbone.name,
        )
