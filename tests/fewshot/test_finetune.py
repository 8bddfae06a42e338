from dataclasses import replace

import pytest
import torch

from fsl_wfrm import DivergenceError, InputError
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import Tuner, fine_tune
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.fewshot.methods.method import METHODS
from tests.helpers import DEVICES, VIT_METHODS, encode

LABELS = torch.tensor([0, 1, 2, 0, 0, 2, 1, 0, 0, 2, 0])
IMAGES = torch.randn(11, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=DEVICES)
def encoder(request, tiny_backbone):
    return ViTEncoder(load_backbone(tiny_backbone), 32, request.param, torch.float64)


def fit(encoder, name="wfrm", settings=(), **options):
    method = choose_method(name, **{"steps": 4, **dict(settings)})
    return fine_tune(encoder, method, IMAGES, LABELS, **options)


def test_wfrm_is_ett_with_one_field_changed():
    assert replace(METHODS["wfrm"], perturbation=None) == METHODS["ett"]


@pytest.mark.parametrize("name", ["wfrm", "dipa+wfrm", "ln-tune", "lora+pgd"])
@pytest.mark.parametrize(("size", "held"), [(1, 0), (4, 0), (3, 7), (5, 11)])
def test_chunked_gradients_equal_one_plain_backward_pass(encoder, name, size, held):
    method = choose_method(name)
    chunked, plain = (Tuner(encoder, method, IMAGES, LABELS, 0, Chunking(size, held)) for _ in "ab")
    for tuner in (chunked, plain):
        tuner.step()  # LoRA's `down` has no gradient at first.
    chunked.step()
    plain.zero_grad()
    (
        plain.loss(encoder.encode(IMAGES, plain.adapter())) + (plain.adapter.penalty() or 0)
    ).backward()
    ours, expected = (
        [parameter.grad for parameter in (*tuner.adapter.parameters(), *tuner.head.parameters())]
        for tuner in (chunked, plain)
    )
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-12)


def test_only_the_seed_decides_the_start(encoder):
    state = torch.get_rng_state()
    first = fit(encoder, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(123)
    assert fit(encoder, seed=2).losses != first.losses
    with torch.no_grad():
        assert fit(encoder, seed=1).losses == pytest.approx(first.losses, abs=1e-12)


def test_the_backbone_never_changes(tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    before = backbone.fingerprint()
    fitted = fit(ViTEncoder(backbone, 32), settings={"steps": 10})
    assert fitted.losses[-1] < fitted.losses[0]
    assert backbone.fingerprint() == before


def test_without_weight_on_the_perturbed_loss_wfrm_is_ett(encoder):
    ett = fit(encoder, "ett").losses
    assert fit(encoder, settings={"alpha": 0}).losses == pytest.approx(ett, abs=1e-12)
    assert fit(encoder, settings={"rho": 0}).losses == pytest.approx(ett, abs=1e-12)
    assert fit(encoder).losses[0] > ett[0]


def test_queries_do_not_affect_each_other(encoder):
    fitted = fit(encoder)
    together = fitted.logits(encode(encoder, IMAGES, fitted.adaptation))
    alone = fitted.logits(encode(encoder, IMAGES[4:5], fitted.adaptation))
    torch.testing.assert_close(alone[0], together[4])


@pytest.mark.parametrize("name", [name for name in VIT_METHODS if name != "instant"])
def test_a_non_finite_result_is_an_error(encoder, name):
    images = IMAGES.clone()
    images[3, 2, 9, 9] = torch.inf
    with pytest.raises(DivergenceError, match="not finite"):
        fine_tune(encoder, METHODS[name], images, LABELS).logits(encode(encoder, IMAGES))


def limit_batches(encoder, largest, monkeypatch):
    """Make the encoder run out of memory, after doing some of a step's work."""
    features = encoder.features

    def limited(tokens, *arguments):
        result = features(tokens, *arguments)
        if len(tokens) > largest and result.requires_grad:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(encoder, "features", limited)


def test_running_out_of_memory_halves_the_chunk_and_changes_nothing(encoder, monkeypatch):
    expected = fit(encoder)
    limit_batches(encoder, 2, monkeypatch)
    chunking = Chunking(11, 11)
    assert fit(encoder, chunking=chunking).losses == pytest.approx(expected.losses, abs=1e-12)
    assert chunking.size == 2


def test_when_nothing_fits_the_error_says_so(encoder, monkeypatch):
    limit_batches(encoder, 0, monkeypatch)
    with pytest.raises(InputError, match="one image at a time"):
        fit(encoder)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_learns_in_float32(device, tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    exact, fast = (
        fit(ViTEncoder(backbone, 32, device, t)) for t in (torch.float32, torch.bfloat16)
    )
    learned = [*fast.adaptation.tensors().values(), fast.readout.projection]
    assert {tensor.dtype for tensor in learned} == {torch.float32}
    assert fast.losses == pytest.approx(exact.losses, rel=0.02)
