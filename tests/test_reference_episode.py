"""The production loop against the numbers that the WFRM authors' code gives in float64."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fsl_wfrm.adapters.ett import ETT
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.fewshot.methods.choosing import choose_method
from tests.helpers import encode

PATH = Path(__file__).parent / "data" / "reference_episode.safetensors"
TENSORS = {k: v.double() if v.is_floating_point() else v for k, v in load_file(PATH).items()}
with safe_open(PATH, framework="pt") as file:
    METADATA = file.metadata()

SUPPORT = len(TENSORS["support.labels"])
CHUNKINGS = {
    "whole": (SUPPORT, SUPPORT),
    "all-held": (SUPPORT // 3 + 1, SUPPORT),
    "half-replayed": (SUPPORT // 4 + 1, SUPPORT // 2 + 1),
    "all-replayed": (SUPPORT // 3 + 1, 0),
}


@dataclass(frozen=True)
class ReferenceETT(ETT):
    """eTT that starts from the file's random weights, and lets the test see its state."""

    seen: dict = field(default_factory=dict)

    def start(self, *arguments):
        state = super().start(*arguments)
        initial = {k.removeprefix("init."): v for k, v in TENSORS.items() if k.startswith("init.")}
        assert not state.load_state_dict(initial, strict=False).unexpected_keys
        self.seen["state"] = state
        return state


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def encoder(request):
    encoder = ViTEncoder(
        load_backbone(PATH), int(METADATA["image_size"]), request.param, torch.float64
    )
    sizes = (encoder.width, encoder.depth, encoder.heads, encoder.embedding.patch_size)
    names = ("embed_dim", "depth", "num_heads", "patch_size")
    assert sizes == tuple(int(METADATA[name]) for name in names)
    return encoder


def assert_expected(actual, name):
    torch.testing.assert_close(actual.cpu(), TENSORS[f"expected.{name}"], rtol=0, atol=1e-6)


def fit(encoder, method, chunking, **options):
    images = TENSORS["support.images"]
    chunking = Chunking(*CHUNKINGS[chunking])
    fitted = fine_tune(
        encoder, method, images, TENSORS["support.labels"], chunking=chunking, **options
    )
    return fitted, fitted.logits(encode(encoder, TENSORS["query.images"], fitted.adaptation))


def test_unadapted_features(encoder):
    assert_expected(encode(encoder, TENSORS["support.images"]), "support_features")


@pytest.mark.parametrize("chunking", CHUNKINGS)
def test_protonet(encoder, chunking):
    _, logits = fit(encoder, choose_method("protonet"), chunking)
    assert_expected(logits, "protonet.query_logits")


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize("name", ["ett", "fgsm-f", "wfrm"])
def test_fine_tuning(encoder, name, chunking):
    adapter, gradients = ReferenceETT(), []
    method = choose_method(name, steps=int(METADATA["steps"]), lr=float(METADATA["learning_rate"]))
    fitted, logits = fit(
        encoder,
        replace(method, adapter=adapter),
        chunking,
        on_step=lambda: gradients.append(adapter.seen["state"].offsets.grad.clone()),
    )
    key = name.replace("-", "_")
    assert_expected(adapter.seen["state"].initial_prefix, "initial_prefix")
    assert_expected(gradients[0], f"{key}.first_offset_gradient")
    assert_expected(torch.tensor(fitted.losses, dtype=torch.float64), f"{key}.loss")
    assert_expected(logits, f"{key}.query_logits")
