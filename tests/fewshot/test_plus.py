"""`wfrm-plus` against timm's own modules, and against `instant`."""

import copy
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist

from benchmarks import plus as benchmark
from benchmarks import support_sets
from fsl_wfrm import FewShotClassifier, InputError, evaluate
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.taps import tapped
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.fewshot import finetune
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.evaluation.episodes import pixels_of
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.views import DRAWS
from fsl_wfrm.model import export
from fsl_wfrm.parts import (
    ETT,
    AllWeights,
    Blend,
    Instant,
    LayerNorms,
    RelativeWFRM,
    ScaleShift,
    Schedule,
    Views,
    choose_method,
)
from tests.fewshot.test_extending import QUERIES, exported
from tests.fewshot.test_rivals import IMAGES, LABELS, VARIANTS, encoder_of, prototype_loss, train
from tests.helpers import DEVICES, encode, picture, shared, tiny_vit

PLUS = choose_method("wfrm-plus")
LAYERS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")


def scaled_and_shifted(model):
    """The model with a scale and a shift after each layer of its last 9 blocks, and those."""
    model, learned = copy.deepcopy(model), []
    for layer in (block.get_submodule(name) for block in model.blocks[-9:] for name in LAYERS):
        own = [torch.full([len(layer.weight)], x).double().requires_grad_() for x in (1, 0)]
        layer.register_forward_hook(lambda _, __, out, own=own: out * own[0] + own[1])
        learned += own
    return model, learned


def class_tokens(model, images):
    options = {"norm": True, "intermediates_only": True, "return_prefix_tokens": True}
    depths = model.forward_intermediates(images, 4, **options)
    return torch.cat([leading[:, 0] for _, leading in depths], dim=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("variant", "depth"), [("layer-scale", 10), ("registers", 4)])
def test_the_whole_recipe_is_what_the_manual_says(variant, depth, device):
    frozen = tiny_vit(depth=depth, **VARIANTS[variant])
    method, encoder = choose_method("wfrm-plus", steps=4), encoder_of(frozen, device)
    tuned, learned = scaled_and_shifted(copy.deepcopy(frozen).double())
    draws = 2 * torch.rand(4, 8, DRAWS, generator=torch.Generator().manual_seed(0)) - 1
    optimiser = torch.optim.Adam(learned, betas=(0.7, 0.999))

    def loss(step):
        optimiser.param_groups[0]["lr"] = 4.5e-3 * [0.5, 0.75, 0.5, 0.25][step]
        h = class_tokens(tuned, Views(crop=0.25).apply(IMAGES, draws[step].double()))
        gradient = torch.func.grad(lambda x: prototype_loss(x, x))(h.detach())
        radius = 0.7 * (h - h.mean(dim=0)).detach().norm(dim=1, keepdim=True)
        return (prototype_loss(h, h) + prototype_loss(h + radius * F.normalize(gradient), h)) / 2

    losses, queries = train(optimiser, loss, 4), IMAGES.flip(3)
    fitted = fine_tune(encoder, method, IMAGES, LABELS, chunking=Chunking(3, 4))
    assert fitted.losses == pytest.approx(losses, rel=1e-4)

    support, asked = (F.normalize(class_tokens(tuned, x)).detach() for x in (IMAGES, queries))
    own = Instant().fit(support, [4 * 32], LABELS).readout().logits(asked)
    untouched = FrozenPass(encoder, with_taps=True)
    support, asked = (untouched.tapped(untouched.encode(x)) for x in (IMAGES, queries))
    instant = Instant().fit(support, untouched.widths, LABELS)
    share = PLUS.blend.tuned_share(instant.crowding, 8 / 3)
    expected = instant.readout().logits(asked).lerp(own, share)
    logits = fitted.logits(fitted.features(encoder, queries)).cpu()
    np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("crowding", "shots", "copies", "share"),
    [(0.1, 1, 1, 0), (0.1, 1, 16, 0), (0.1, 16, 1, 0.3), (0.35, 1, 1, 0.3), (0.9, 1, 1, 0.6)],
)
def test_tuning_has_less_say_where_the_backbone_knows_the_domain(crowding, shots, copies, share):
    """The frozen feature is noise about a common part, whose size sets the crowding."""
    groups = torch.arange(3 * shots).repeat(copies)
    rows = torch.randn(1 + 3 * shots, 50_008, generator=torch.Generator().manual_seed(0)).double()
    tuned, noise, common = rows[groups, :8], rows[groups, 8:], rows[-1, 8:]
    frozen = (1 - crowding) ** 0.5 * noise + crowding**0.5 * common
    readout = PLUS.blend.readout(torch.cat([tuned, frozen], dim=1), [50_000], groups % 3, groups)
    alone = Instant().fit(tuned, [8], groups % 3, groups).readout()
    assert float(readout.weight[:, :8].norm() / alone.weight.norm()) == pytest.approx(
        share, abs=0.02
    )


def test_the_frozen_half_is_instant_with_the_users_groups(tiny):
    labels = ["a"] * 5 + ["b"] * 3 + ["c"] * 2
    images = [picture("abc".index(label), index, noise=60) for index, label in enumerate(labels)]
    images, labels, groups = images + images[:1], [*labels, "a"], [*"pppqrsttuvp"]
    only_frozen = replace(PLUS, blend=Blend(frozen_share=1))
    blended = tiny(method=only_frozen, steps=1).fit(images, labels, groups)._model.readout
    grouped, ungrouped = (
        tiny(method="instant").fit(images, labels, own)._model.readout for own in (groups, None)
    )
    frozen_weight = blended.weight[:, -grouped.weight.shape[1] :]
    torch.testing.assert_close(frozen_weight, grouped.weight, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(frozen_weight, ungrouped.weight, atol=1e-2)


@pytest.mark.parametrize(
    ("adapter", "shared"), [(ScaleShift(2, 1), 4), (ScaleShift(1, 3), 3), (LayerNorms(), 0)]
)
def test_the_two_passes_share_the_blocks_that_tuning_leaves_alone(adapter, shared):
    encoder = encoder_of(tiny_vit(depth=6))
    method = replace(choose_method("wfrm-plus", steps=2), adapter=adapter)
    fitted = fine_tune(encoder, method, IMAGES, LABELS)
    apart = F.normalize(encoder.encode(IMAGES, fitted.adaptation))
    apart = torch.cat([apart, tapped(encoder, fitted.taps, IMAGES)], dim=1)
    calls, block = [], encoder._block
    encoder._block = lambda *arguments: calls.append(1) or block(*arguments)
    torch.testing.assert_close(fitted.features(encoder, IMAGES), apart)
    assert len(calls) == 12 - shared


def test_too_little_memory_for_the_blend_is_found_before_training(monkeypatch):
    monkeypatch.setattr(finetune, "spare_bytes", lambda *_: 10_000)
    monkeypatch.setattr(finetune.Tuner, "step", None)
    with pytest.raises(InputError, match=r"8 support images in 3 classes.*--max-memory"):
        fine_tune(encoder_of(tiny_vit()), PLUS, IMAGES, LABELS)


def test_a_relative_radius_follows_each_features_length():
    features = torch.tensor([[3.0, 4.0], [0.0, 100.0], [0.0, 0.0]])
    epsilon = RelativeWFRM(rho=0.1).epsilon(lambda h: h[:, 0].sum(), features)
    torch.testing.assert_close(epsilon, torch.tensor([[0.5, 0], [10, 0], [0, 0]]))


def test_a_centred_radius_ignores_what_the_features_have_in_common():
    features = 100 + torch.tensor([[3.0, 4.0], [-3.0, -4.0], [0.0, 0.0]])
    epsilon = RelativeWFRM(rho=0.1, centred=True).epsilon(lambda h: h[:, 0].sum(), features)
    torch.testing.assert_close(epsilon, torch.tensor([[0.5, 0], [0.5, 0], [0, 0]]))


@pytest.mark.parametrize(
    ("adapter", "blocks"), [(PLUS.adapter, 4), (ETT(), 4), (ScaleShift(1, 1), 3), (AllWeights(), 4)]
)
def test_a_blend_predicts_is_saved_and_is_exported_as_it_was_fitted(
    adapter, blocks, tiny, toy_images, tmp_path
):
    classifier = tiny(method=replace(PLUS, adapter=adapter)).fit(toy_images)
    model, pixels = classifier._model, torch.from_numpy(np.array(QUERIES))
    encoder = encoder_of(model.backbone.model)
    tuned = F.normalize(encode(encoder, pixels, model.adaptation.map(torch.Tensor.double)))
    features = torch.cat([tuned, tapped(encoder, model.taps, pixels)], dim=1)
    expected = model.readout.logits(features.float()).softmax(dim=1)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected, atol=1e-4)
    classifier.save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), classifier.predict_proba(QUERIES))
    np.testing.assert_allclose(exported(loaded, tmp_path / "model.onnx"), expected, atol=2e-3)
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert sum(node.op_type == "Gelu" for node in nodes) == blocks


def test_the_export_limit_counts_both_forms_of_a_blends_weights(
    tiny, toy_images, tmp_path, monkeypatch
):
    classifier = tiny(method=replace(PLUS, adapter=AllWeights())).fit(toy_images)
    model = classifier._model
    once = [*model.backbone.model.parameters(), *model.readout.tensors().values()]
    monkeypatch.setattr(export, "_LARGEST_FILE", sum(tensor.nbytes for tensor in once) + 1000)
    with pytest.raises(InputError, match="at most 2 GB"):
        classifier.export(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_the_feature_plot_shows_the_tuned_half_alone(toy_store, tiny_backbone):
    """Without a step, that is the frozen feature at length 1."""
    options = {"backbone": tiny_backbone, "image_size": 32, "way": 3, "shot": 1, "query": 2}
    method = {"plus": replace(PLUS, adapter=LayerNorms())}
    run = evaluate(toy_store, method, 1, steps=0, precision="fp32", **options)
    with Store(toy_store) as store:
        queries = Sampler(store, way=3, shot=1, query=2).episode(0).query_images
        pixels = pixels_of(store, queries, 32)
    frozen = F.normalize(encode(ViTEncoder(load_backbone(tiny_backbone), 32), pixels))
    plotted = run.scores[0].features["components"]
    np.testing.assert_allclose(pdist(plotted), pdist(frozen), rtol=0.02)


def test_a_query_does_not_depend_on_the_others(tiny, toy_images):
    classifier = tiny(method="wfrm-plus").fit(toy_images)
    alone = np.concatenate([classifier.predict_proba(query) for query in QUERIES])
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), alone, atol=1e-5)


def test_identical_images_give_even_odds(tiny):
    classifier = tiny(method="wfrm-plus").fit([picture(0, 0)] * 3, ["a", "a", "b"])
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), 0.5, atol=0.02)


def test_it_takes_no_rate_from_the_datasets_name(toy_store, tiny_backbone):
    options = {"backbone": tiny_backbone, "image_size": 32, "way": 3, "shot": 1, "query": 2}
    run = evaluate(toy_store, "wfrm,wfrm-plus", 1, lr="paper", steps=1, **options)
    rates = [method["schedule"]["lr"] for method in run.manifest.methods.values()]
    assert rates == ["paper", PLUS.schedule.lr]


def test_the_benchmark_scores_another_blend_without_tuning_again(
    tiny_backbone, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(support_sets.SOURCES, "flowers", ("flowers", "flowers", 3, 8))
    flags = [str(shared("data/flowers.zip").parent), "--out", str(tmp_path), "--sets", "flowers"]
    flags += ["--backbone", str(tiny_backbone), "--image-size", "32", "--shot", "2"]
    benchmark.main([*flags, "--method", "wfrm-plus@steps=2"])
    capsys.readouterr()
    monkeypatch.delattr(benchmark, "fine_tune")
    benchmark.main([*flags, "--method", "wfrm-plus@steps=2@blend.frozen_share=1"])
    assert "+0.0 ± 0.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: Blend(frozen_share=1.5), "frozen_share"),
        (lambda: Blend(caution=float("nan")), "caution"),
        (lambda: Schedule(momentum=1), "momentum"),
        (lambda: replace(PLUS, adapter=None, views=None), "needs an adapter"),
        (lambda: replace(PLUS, blend=0.3), "that is a Blend"),
        (lambda: choose_method("wfrm-plus", rho=10), "share of a feature's length"),
        (lambda: choose_method("wfrm-plus+wfrm"), "already perturbed"),
    ],
)
def test_bad_settings_are_refused(make, phrase):
    with pytest.raises(InputError, match=phrase):
        make()
