"""The parts of a few-shot method and of a DG algorithm, for combining or adding your own."""

from fsl_wfrm.adapters.adapter import AdapterState, Edits, Setup
from fsl_wfrm.adapters.ett import ETT
from fsl_wfrm.adapters.lora import LoRA
from fsl_wfrm.adapters.scaleshift import ScaleShift, ScaleShiftOrNorms
from fsl_wfrm.adapters.tsa import TSA
from fsl_wfrm.adapters.weights import AllWeights, LayerNorms, NormsAndTokens
from fsl_wfrm.backbones.adaptation import Adaptation
from fsl_wfrm.dg.algorithms.base import Algorithm, descend
from fsl_wfrm.fewshot.methods.blend import Blend
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.fewshot.methods.deta import DETA, Regions
from fsl_wfrm.fewshot.methods.gda import GDA
from fsl_wfrm.fewshot.methods.heads import (
    EuclideanPrototypes,
    HeadState,
    Linear,
    Prototypes,
    ProxyAnchor,
)
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.fewshot.methods.names import InstantWithNames
from fsl_wfrm.fewshot.methods.schedule import Schedule
from fsl_wfrm.fewshot.methods.tipadapter import TipAdapter
from fsl_wfrm.fewshot.methods.views import Views
from fsl_wfrm.fewshot.methods.zeroshot import NamedHead, ZeroShot
from fsl_wfrm.model.readout import CosineReadout, LinearReadout, Readout
from fsl_wfrm.risk import Perturbation, RelativeWFRM

__all__ = [
    "DETA",
    "ETT",
    "GDA",
    "TSA",
    "Adaptation",
    "AdapterState",
    "Algorithm",
    "AllWeights",
    "Blend",
    "CosineReadout",
    "Edits",
    "EuclideanPrototypes",
    "HeadState",
    "Instant",
    "InstantWithNames",
    "LayerNorms",
    "Linear",
    "LinearReadout",
    "LoRA",
    "Method",
    "NamedHead",
    "NormsAndTokens",
    "Perturbation",
    "Prototypes",
    "ProxyAnchor",
    "Readout",
    "Regions",
    "RelativeWFRM",
    "ScaleShift",
    "ScaleShiftOrNorms",
    "Schedule",
    "Setup",
    "TipAdapter",
    "Views",
    "ZeroShot",
    "choose_method",
    "descend",
]
