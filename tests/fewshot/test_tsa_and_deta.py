"""TSA and DETA against plain loops on timm's own ResNet."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import Tuner, fine_tune
from fsl_wfrm.parts import DETA, TSA, Regions, choose_method
from tests.fewshot.test_rivals import IMAGES, LABELS, prototype_loss, train
from tests.helpers import DEVICES, encode, picture, save_timm_folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A folder, and the model in it."""
    folder = tmp_path_factory.mktemp("resnet")
    model = save_timm_folder(folder, "resnet10t", channels=[4, 8, 8, 16], stem_width=4)
    return folder, model.double()


def encoder_of(folder, device="cpu"):
    return make_encoder(load_backbone(folder, 32), 32, torch.device(device), torch.float64)


def pooled(model, images):
    return model.forward_head(model.forward_features(images), pre_logits=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("seen", "rates"), [(False, (0.5, 1.0)), (True, (0.05, 0.1))])
def test_tsa_trains_as_parallel_one_by_one_convolutions_do(seen, rates, device, resnet):
    theirs, matrices = copy.deepcopy(resnet[1]), []
    for block in theirs.modules():
        for conv in (block.conv1, block.conv2) if type(block).__name__ == "BasicBlock" else ():
            a = (1e-4 * torch.eye(conv.out_channels, conv.in_channels)).double().requires_grad_()
            conv.register_forward_hook(
                lambda own, x, y, a=a: y + F.conv2d(x[0], a[..., None, None], stride=own.stride)
            )
            matrices.append(a)
    beta = torch.eye(16).double().requires_grad_()
    groups = [{"params": matrices, "lr": rates[0]}, {"params": [beta], "lr": rates[1]}]
    losses = train(
        torch.optim.Adadelta(groups),
        lambda _: prototype_loss(z := pooled(theirs, IMAGES) @ beta.T, z),
        5,
    )

    encoder, method = encoder_of(resnet[0], device), choose_method("tsa", steps=5, seen=seen)
    fitted = fine_tune(encoder, method, IMAGES, LABELS, chunking=Chunking(3, 4))
    assert len(fitted.adaptation.edits) == len(matrices) == 8
    assert fitted.losses == pytest.approx(losses, rel=1e-8)
    assert losses[-1] < losses[0]
    ours = encode(encoder, IMAGES, fitted.adaptation).cpu()
    torch.testing.assert_close(ours, pooled(theirs, IMAGES).detach())


def test_tsa_names_the_methods_that_a_transformer_can_run(tiny, toy_images):
    with pytest.raises(InputError, match=r"needs blocks of ordinary convolutions.*url, deta"):
        tiny(method="tsa").fit(toy_images)


def test_tsa_leaves_out_standardised_kernels_and_a_stem_of_any_name(tmp_path):
    save_timm_folder(tmp_path / "nfnet", "test_nfnet")
    assert TSA().lacks(encoder_of(tmp_path / "nfnet"))
    save_timm_folder(tmp_path / "dense", "densenet121", growth_rate=4, block_config=[1, 1, 1, 1])
    tuner = Tuner(encoder_of(tmp_path / "dense"), choose_method("tsa"), IMAGES, LABELS, seed=0)
    assert [name.split(".")[-2] for name in tuner.adapter().edits] == ["conv2"] * 4


def test_deta_warns_if_it_stops_before_it_weighs_anything(tiny, toy_images, caplog):
    tiny(method="deta", steps=11).fit(toy_images)
    assert "weighs no image" not in caplog.text
    tiny(method="deta", steps=10).fit(toy_images)
    assert "weighs no image in its first 10 steps" in caplog.text


def test_tsa_adapts_a_grouped_convolution_within_its_groups(tmp_path):
    model = save_timm_folder(tmp_path, "test_efficientnet").double()
    encoder = encoder_of(tmp_path)
    adaptation = Tuner(encoder, choose_method("tsa"), IMAGES, LABELS, seed=0).adapter()
    layers = [model.get_submodule(name.removesuffix(".centre")) for name in adaptation.edits]
    assert any(layer.groups > 1 for layer in layers)
    assert model.conv_stem not in layers
    for layer, a in zip(layers, adaptation.edits.values(), strict=True):
        a.data.normal_(std=0.1)
        layer.register_forward_hook(
            lambda own, x, y, a=a: (
                y + F.conv2d(x[0], a[..., None, None], stride=own.stride, groups=own.groups)
            )
        )
    torch.testing.assert_close(encode(encoder, IMAGES, adaptation), pooled(model, IMAGES).detach())


def region_weights(crops, labels, images):
    cosine = F.cosine_similarity(crops[:, None], crops, dim=2).tolist()
    near, far, rows = [], [], range(len(crops))
    for i in rows:
        mates = [cosine[i][j] for j in rows if labels[j] == labels[i] and images[j] != images[i]]
        near.append(math.exp((np.mean(mates) if mates else 0) / 0.5))
        far.append(math.exp(np.mean([cosine[i][j] for j in rows if labels[j] != labels[i]]) / 0.5))
    weights = []
    for i in rows:
        own = [j for j in rows if labels[j] == labels[i]]
        weights.append(near[i] / sum(near[j] for j in own) / (far[i] / sum(far[j] for j in own)))
    return torch.tensor(weights, dtype=torch.float64)


def local_loss(units, labels, weights):
    terms = []
    for i in range(len(units)):
        others = [j for j in range(len(units)) if j != i]
        logits = weights[i] * weights[others] * (units[others] @ units[i] - 1) / 0.07
        terms.append(-logits.log_softmax(dim=0)[labels[others] == labels[i]].mean())
    return torch.stack(terms).mean()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weighted", [True, False])
def test_deta_trains_as_its_definition_says(weighted, device, resnet):
    method = choose_method("deta", steps=5, lr=0.5)
    method = replace(method, head=DETA(weighted), views=Regions(warm_up=2))
    generator = torch.Generator().manual_seed(0)
    draws = method.views.draw(5, 8, generator)
    projector = method.head.start(torch.zeros(8, 16), LABELS, generator).projector.double()
    assert [tuple(p.shape) for p in projector.parameters()][::2] == [(512, 16), (128, 512)]
    theirs, labels, omega = copy.deepcopy(resnet[1]), LABELS.repeat(2), []

    def logits(features):
        support = omega[-1][:, None] * pooled(theirs, IMAGES)
        means = torch.stack([support[label == LABELS].mean(dim=0) for label in range(3)])
        return 10 * F.cosine_similarity(features[:, None], means, dim=2)

    def loss(step):
        if step < 2:
            return prototype_loss(h := pooled(theirs, IMAGES), h)
        crops = pooled(theirs, method.views.apply(IMAGES.repeat(2, 1, 1, 1), draws[step].double()))
        w = region_weights(crops.detach(), labels, [*range(8)] * 2) if weighted else torch.ones(16)
        mean = (w[:8] + w[8:]) / 2
        omega.append(0.7 * omega[-1] + 0.3 * mean if omega else mean)
        local = local_loss(F.normalize(projector(crops)), labels, w)
        return F.cross_entropy(w[:, None] * logits(crops), labels) + 0.1 * local

    parameters = [*theirs.parameters(), *projector.parameters()]
    losses = train(torch.optim.Adadelta(parameters, lr=0.5), loss, 5)
    encoder = encoder_of(resnet[0], device)
    fitted = fine_tune(encoder, method, IMAGES, LABELS, chunking=Chunking(5, 7))
    assert fitted.losses == pytest.approx(losses, rel=1e-6)
    ours = fitted.logits(encode(encoder, IMAGES.flip(2), fitted.adaptation)).cpu()
    torch.testing.assert_close(ours, logits(pooled(theirs, IMAGES.flip(2))).detach())


def test_regions_are_shared_squares_of_two_sizes_from_the_middle_of_the_image():
    ramp = (torch.arange(224.0) + 0.5).expand(224, -1)
    images, views = torch.stack([ramp, ramp.T, ramp]).expand(4, -1, -1, -1), Regions()
    drawn = views.draw(40, 2, torch.Generator().manual_seed(0))
    assert [len(draws) for draws in drawn] == [0] * 10 + [4] * 30
    sides, edges = set(), []
    for draws in drawn[10:]:
        crops = views.apply(images, draws)[:, :2]
        torch.testing.assert_close(crops[::2], crops[1::2])
        assert not torch.allclose(crops[0], crops[2])
        first, last = crops[..., 0, 0], crops[..., -1, -1]
        (side,) = (last - first).mul(224 / 223).round().unique().tolist()
        sides.add(side)
        edges += [first.min(), last.max()]
    assert sides == {84, 128}
    assert 22.4 < min(edges) < 26
    assert 198 < max(edges) < 201.6


@pytest.mark.parametrize("seed", range(5))
def test_a_mislabelled_image_gets_the_lowest_weight_of_its_class(seed):
    generator, truth = torch.Generator().manual_seed(seed), torch.arange(4).repeat(5)
    labels = torch.cat([torch.tensor([1]), truth[1:]])
    centres = torch.randn(4, 64, generator=generator)
    head = DETA().start(centres[truth], labels, generator)
    for step in range(3):
        head.begin_step(step, centres[truth.repeat(2)] + torch.randn(40, 64, generator=generator))
    weights = head.image_weights[2]
    assert weights[0] < 0.5 * weights[1:][labels[1:] == 1].min()


@pytest.mark.parametrize("name", ["tsa", "deta"])
def test_wfrm_joins_them(name, resnet):
    def losses(full):
        method = choose_method(full, steps=2)
        method = replace(method, views=method.views and Regions(warm_up=0))
        return fine_tune(encoder_of(resnet[0]), method, IMAGES, LABELS).losses

    assert losses(f"{name}+wfrm@alpha=0") == pytest.approx(losses(name), abs=1e-12)
    assert losses(f"{name}+wfrm@rho=0.1")[0] > losses(name)[0]


@pytest.mark.parametrize("name", ["url", "tsa", "deta"])
def test_they_fit_save_and_export(name, resnet, toy_images, tmp_path):
    options = {"backbone": resnet[0], "image_size": 32, "precision": "fp32"}
    fitted = FewShotClassifier(method=name, steps=12, lr=1.0, **options).fit(toy_images)
    images = [picture(label, 9) for label in range(3)]
    expected = fitted.predict_proba(images)
    frozen = FewShotClassifier(method="protonet", **options).fit(toy_images)
    assert np.abs(frozen.predict_proba(images) - expected).max() > 3e-4
    fitted.save(tmp_path / "m.safetensors")
    loaded = FewShotClassifier.load(tmp_path / "m.safetensors")
    assert np.array_equal(loaded.predict_proba(images), expected)
    if name == "tsa":  # The others' edits and readouts are of kinds that are exported elsewhere.
        import onnxruntime

        loaded.export(tmp_path / "m.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        pixels = (np.array(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        pixels = pixels.transpose(0, 3, 1, 2).astype("float32")
        (exported,) = session.run(None, {session.get_inputs()[0].name: pixels})
        np.testing.assert_allclose(exported, expected, atol=1e-5)
