"""The rivals against independent implementations, on timm's own modules."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fsl_wfrm import InputError
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import Tuner, fine_tune
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.fewshot.methods.views import DRAWS
from fsl_wfrm.parts import (
    Adaptation,
    EuclideanPrototypes,
    ProxyAnchor,
    ScaleShift,
    Views,
    choose_method,
)
from tests.helpers import DEVICES, encode, tiny_vit

LABELS = torch.tensor([0, 1, 2, 0, 0, 2, 1, 0])
IMAGES = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)).double()
VARIANTS = {
    "layer-scale": {"init_values": 1.0},
    "registers": {"reg_tokens": 2, "no_embed_class": True, "pre_norm": True},
    "no-biases": {"qkv_bias": False, "proj_bias": False},
}


def encoder_of(model, device="cpu", size=32):
    return ViTEncoder(Backbone("tiny", model, Conventions()), size, device, torch.float64)


def prototype_loss(scored, support):
    means = torch.stack([support[label == LABELS].mean(dim=0) for label in range(3)])
    return F.cross_entropy(10 * F.cosine_similarity(scored[:, None], means, dim=2), LABELS)


def train(optimiser, loss_fn, steps):
    losses = []
    for step in range(steps):
        optimiser.zero_grad()
        (loss := loss_fn(step)).backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def assert_same(encoder, method, losses, features, images=IMAGES):
    fitted = fine_tune(encoder, method, images, LABELS, chunking=Chunking(3, 4))
    assert fitted.losses == pytest.approx(
        losses, rel=1e-5 if encoder.device.type == "cpu" else 1e-4
    )
    ours = encode(encoder, images, fitted.adaptation).cpu()
    torch.testing.assert_close(ours, features, rtol=0, atol=1e-4)
    assert not torch.allclose(ours[:, -32:], encode(encoder, images).cpu(), atol=1e-2)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["dipa", "ln-tune", "lora", "pmf", "full"])
def test_adapters_start_as_the_identity(name, variant):
    model = tiny_vit(depth=3, **VARIANTS[variant])
    encoder = encoder_of(model)
    adaptation = Tuner(encoder, METHODS[name], IMAGES, LABELS, seed=0).adapter()
    features = encoder.encode(IMAGES, adaptation)[:, -32:]
    torch.testing.assert_close(features, model.double()(IMAGES), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["ln-tune", "lora", "linear-probe"])
def test_the_default_rate_is_the_one_that_tuning_chose_and_the_manual_gives(name):
    docs = Path(__file__).parents[2] / "docs"
    for page, before in (("results.md", r"\*\*"), ("methods.md", "at ")):
        text = (docs / page).read_text(encoding="utf-8")
        (rate,) = re.findall(rf"^\| `{name}`.*{before}(\de-\d)", text, re.MULTILINE)
        assert METHODS[name].schedule.lr == float(rate)


@pytest.mark.parametrize("seed", range(5))
def test_the_proxy_anchor_loss_is_pytorch_metric_learnings(seed):
    from pytorch_metric_learning.losses import ProxyAnchorLoss

    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(8, 6, generator=generator).requires_grad_()
    ours = ProxyAnchor().start(features, LABELS, generator)
    theirs = ProxyAnchorLoss(3, 6, margin=0.1, alpha=32)
    theirs.proxies.data.copy_(ours.anchors)
    own, other = ours.loss(features, LABELS, features), theirs(features, LABELS)
    torch.testing.assert_close(own, other)
    torch.testing.assert_close(
        torch.autograd.grad(own, [features, ours.anchors]),
        torch.autograd.grad(other, [features, theirs.proxies]),
    )


def test_anchors_are_kaiming_normal_by_fan_out():
    head = ProxyAnchor().start(torch.zeros(8, 4000), LABELS, torch.Generator().manual_seed(0))
    assert head.anchors.std().item() == pytest.approx((2 / 3) ** 0.5, rel=0.03)


@pytest.mark.parametrize("device", DEVICES)
def test_lora_trains_as_pefts_does(device):
    import peft

    model, method = tiny_vit(init_values=1.0), choose_method("lora", steps=5, lr=0.01)
    encoder = encoder_of(model, device)
    start = Tuner(encoder, method, IMAGES, LABELS, seed=0).adapter().edits
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["qkv"])
    theirs = peft.get_peft_model(copy.deepcopy(model), config).double()
    for index, block in enumerate(theirs.base_model.model.blocks):
        block.attn.qkv.lora_A["default"].weight.data.copy_(start[f"blocks.{index}.attn.qkv.down"])
    optimiser = torch.optim.AdamW([p for p in theirs.parameters() if p.requires_grad], lr=0.01)
    losses = train(optimiser, lambda _: prototype_loss(h := theirs(IMAGES), h), 5)
    assert_same(encoder, method, losses, theirs(IMAGES))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_ln_tune_trains_as_timms_own_norms_do(variant, device):
    model = tiny_vit(**VARIANTS[variant])
    theirs = copy.deepcopy(model).double()
    norms = [m for m in theirs.modules() if isinstance(m, torch.nn.LayerNorm)]
    optimiser = torch.optim.AdamW([p for norm in norms for p in norm.parameters()], lr=0.01)
    losses = train(optimiser, lambda _: prototype_loss(h := theirs(IMAGES), h), 5)
    method = choose_method("ln-tune", steps=5, lr=0.01)
    assert_same(encoder_of(model, device), method, losses, theirs(IMAGES))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_dipa_trains_as_hooks_on_timm_do(variant, device):
    model = tiny_vit(depth=4, **VARIANTS[variant])
    theirs, parameters = copy.deepcopy(model).double(), []
    for layer in theirs.blocks[1:].modules():
        if isinstance(layer, torch.nn.LayerNorm | torch.nn.Linear):
            scale, shift = (torch.full([len(layer.weight)], v).double() for v in (1, 0))
            layer.register_forward_hook(lambda _, x, y, a=scale, b=shift: a * y + b)
            parameters += [scale.requires_grad_(), shift.requires_grad_()]

    def features():
        outputs = theirs.get_intermediate_layers(IMAGES, 2, return_prefix_tokens=True)
        return torch.cat([theirs.norm(leading[:, 0]) for _, leading in outputs], dim=1)

    head = ProxyAnchor().start(features(), LABELS, torch.Generator().manual_seed(0)).double()
    groups = [{"params": parameters, "lr": 5e-3}, {"params": [head.anchors], "lr": 5.0}]
    losses = train(torch.optim.NAdam(groups), lambda _: head.loss(features(), LABELS, None), 5)
    method = replace(choose_method("dipa", steps=5), adapter=ScaleShift(blocks=3, class_tokens=2))
    assert_same(encoder_of(model, device), method, losses, features())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["pmf", "full"])
def test_pmf_and_full_train_as_timms_own_weights_do(name, variant, device):
    """At another size than the model's own, so that positions learn through their resizing."""
    model = tiny_vit(dynamic_img_size=True, **VARIANTS[variant])
    theirs, images = copy.deepcopy(model).double(), IMAGES[..., :24, :24]
    method = choose_method(name, steps=5, lr=1e-3)
    method = replace(method, views=replace(method.views, skip=0.4))
    draws = method.views.draw(5, 8, torch.Generator().manual_seed(0))
    coins = [tuple(own[0, DRAWS:].tolist()) for own in draws]
    assert {(0, 0), (1, 0)} < set(coins)

    def loss(step):
        flipped, skipped = coins[step]
        views = images.flip(3) if flipped else images
        views = images if skipped else method.views.apply(views, draws[step][:, :DRAWS].double())
        return prototype_loss(theirs(views), theirs(images))

    norms = [
        p for m in theirs.modules() if isinstance(m, torch.nn.LayerNorm) for p in m.parameters()
    ]
    tuned = theirs.parameters() if name == "full" else [*norms, theirs.cls_token, theirs.pos_embed]
    losses = train(torch.optim.Adam(tuned, lr=1e-3), loss, 5)
    assert_same(encoder_of(model, device, 24), method, losses, theirs(images), images)


def test_pmf_tunes_all_that_takes_effect_when_every_weight_is_tuned_in_one_autocast_block():
    """That is how its authors fine-tune."""
    model = tiny_vit()
    tuned = Tuner(encoder_of(model), METHODS["pmf"], IMAGES, LABELS, seed=0).adapter().edits

    def features_after_tuning(names):
        theirs, images = copy.deepcopy(model).requires_grad_(), IMAGES.float()
        optimiser = torch.optim.Adam(map(theirs.get_parameter, names), lr=0.01)
        with torch.autocast("cpu", torch.bfloat16):
            train(optimiser, lambda _: prototype_loss(h := theirs(images), h), 3)
            return theirs(images)

    whole = features_after_tuning(dict(model.named_parameters()))
    assert torch.equal(features_after_tuning(tuned), whole)
    for left_out in tuned:
        assert not torch.equal(features_after_tuning(tuned.keys() - {left_out}), whole)


def test_pmf_flips_half_of_its_batches_and_augments_nine_in_ten():
    coins = torch.stack(METHODS["pmf"].views.draw(4000, 3, torch.Generator().manual_seed(0)))
    coins = coins[..., DRAWS:]
    assert coins.eq(coins[:, :1]).all()
    assert coins.mean(dim=(0, 1)).tolist() == pytest.approx([0.5, 0.1], abs=0.02)
    assert coins.prod(dim=2).mean().item() == pytest.approx(0.05, abs=0.015)


def test_dipas_prototypes_are_means_of_unit_features():
    support, labels = torch.tensor([[100.0, 0.0], [0.0, 1.0], [-1.0, 0.0]]), torch.tensor([0, 0, 1])
    head = METHODS["dipa"].head.start(support, labels, torch.Generator())
    logits = head.readout(support).logits(torch.tensor([[1.0, 1.0]]))
    torch.testing.assert_close(logits, torch.tensor([[10, -10 * 0.5**0.5]]))


def test_url_without_steps_is_protonet_and_with_them_learns_one_matrix():
    encoder = encoder_of(tiny_vit())
    features = encode(encoder, IMAGES)
    frozen, start, end = (
        fine_tune(encoder, choose_method(name), IMAGES, LABELS)
        for name in ("protonet", "url@steps=0", "url")
    )
    torch.testing.assert_close(start.logits(features), frozen.logits(features))

    beta = torch.eye(32).double().requires_grad_()
    optimiser = torch.optim.Adadelta([beta], lr=1.0)
    losses = train(optimiser, lambda _: prototype_loss(z := features @ beta.T, z), 40)
    assert end.losses == pytest.approx(losses, rel=1e-8)
    after = F.cross_entropy(end.logits(features), LABELS)
    torch.testing.assert_close(after, prototype_loss(z := features @ beta.T, z).detach())
    assert after < 0.5 * losses[0]


def test_the_linear_probe_starts_with_protonets_choices_and_then_learns():
    encoder = encoder_of(tiny_vit())
    features = encode(encoder, IMAGES)
    frozen, start, end = (
        fine_tune(encoder, choose_method(name), IMAGES, LABELS).logits(features)
        for name in ("protonet", "linear-probe@steps=0", "linear-probe@lr=0.01")
    )
    lengths = features.norm(dim=1, keepdim=True)
    torch.testing.assert_close(start, frozen * lengths / lengths.mean())
    assert F.cross_entropy(end, LABELS) < 0.8 * F.cross_entropy(start, LABELS)


def test_the_euclidean_head_is_the_softmax_of_negative_squared_distances():
    support, queries = IMAGES[:, 0, 0] + 5, IMAGES[:, 1, 0] + 5
    means = torch.stack([support[label == LABELS].mean(dim=0) for label in range(3)])
    readout = EuclideanPrototypes().start(support, LABELS, None).readout(support)
    expected = (-(torch.cdist(queries, means) ** 2)).log_softmax(dim=1)
    torch.testing.assert_close(readout.logits(queries).log_softmax(dim=1), expected)


@pytest.mark.parametrize("name", ["dipa", "ln-tune", "lora", "linear-probe", "pmf", "url"])
def test_wfrm_joins_every_rival(name):
    encoder = encoder_of(tiny_vit())
    plain, weightless, perturbed = (
        fine_tune(encoder, choose_method(full, steps=3), IMAGES, LABELS).losses
        for full in (name, f"{name}+wfrm@alpha=0", f"{name}+wfrm@rho=0.1")
    )
    assert weightless == pytest.approx(plain, abs=1e-12)
    assert perturbed[0] > plain[0]


def test_views_move_crop_and_recolour_as_their_draws_say():
    images, draws = IMAGES[:1], torch.zeros(1, DRAWS).double()
    torch.testing.assert_close(METHODS["pmf"].views.apply(images, draws), images)
    draws[0, 5] = 1  # All the way across: 4 of 32 pixels.
    moved = Views(translation=0.125).apply(images, draws)
    torch.testing.assert_close(moved, F.pad(images[..., 4:], (0, 4)))
    draws[0, 3:] = torch.tensor([1, 1, -1, -1])  # The smallest crop, at the top left.
    enlarged = F.interpolate(images, scale_factor=2, mode="bilinear")[..., :32, :32]
    torch.testing.assert_close(Views(crop=0.5).apply(images, draws), enlarged)
    draws[0, :3] = torch.tensor([1, -1, 0])
    grey = Views(brightness=0.5, saturation=1).apply(images, draws)
    torch.testing.assert_close(grey, images.mean(dim=1, keepdim=True).expand(1, 3, -1, -1) + 0.5)


@pytest.mark.parametrize(
    ("adaptation", "phrase"),
    [
        ({"edits": {"blocks.2.norm1.scale": torch.ones(32)}}, "no place"),
        ({"edits": {"blocks.0.attn.qkv.down": torch.ones(2, 32)}}, "no place"),
        ({"edits": {"patch_embed.proj.scale": torch.ones(32)}}, "no place"),
        ({"edits": {"blocks.0.norm1.scale": torch.ones(1)}}, r"shape \[32\], not \[1\]"),
        ({"offsets": torch.ones(2, 32)}, r"offsets need shape \[2, 2, 32\]"),
        ({"prefixes": torch.ones(2, 2, 4, 32)}, r"prefixes need shape \[2, 2, 2, 4, 16\]"),
        ({"class_tokens": 3}, "at most 2"),
    ],
)
def test_an_adaptation_that_does_not_fit_is_refused(adaptation, phrase):
    with pytest.raises(InputError, match=phrase):
        encoder_of(tiny_vit()).check(Adaptation(**adaptation))
