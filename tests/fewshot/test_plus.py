"""`wfrm-plus` against timm's own modules and scikit-learn's ridge regression."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist
from sklearn.linear_model import Ridge

from fsl_wfrm import FewShotClassifier, InputError, evaluate
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.fewshot import finetune
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.evaluation.episodes import decode
from fsl_wfrm.fewshot.finetune import encode, fine_tune
from fsl_wfrm.fewshot.methods.views import DRAWS
from fsl_wfrm.model import export
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.parts import (
    ETT,
    AllWeights,
    Blend,
    LayerNorms,
    Method,
    Prototypes,
    RelativeWFRM,
    ScaleShift,
    Schedule,
    Views,
    choose_method,
)
from tests.fewshot.test_extending import QUERIES, exported
from tests.fewshot.test_rivals import IMAGES, LABELS, VARIANTS, encoder_of, prototype_loss, train
from tests.helpers import DEVICES, picture, tiny_vit

PLUS = choose_method("wfrm-plus")


def description(model, images, layout_weight):
    (patches,) = model.forward_intermediates(images, [1], norm=True, intermediates_only=True)
    cells = F.adaptive_avg_pool2d(patches, 4)
    layout = (cells - cells.mean(dim=(2, 3), keepdim=True)).flatten(1)
    parts = F.normalize(model(images)), layout_weight**0.5 * F.normalize(layout)
    return torch.cat(parts, dim=1).detach().numpy()


def ridge_scores(support, labels, queries, ridge):
    weights = 1 / np.bincount(labels)[labels]
    centre = np.average(support, axis=0, weights=weights)
    variance = np.average(((support - centre) ** 2).sum(axis=1), weights=weights)
    fitted = Ridge(ridge * variance).fit(support, np.eye(labels.max() + 1)[labels], weights)
    return fitted.predict(queries) - 1 / (labels.max() + 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("variant", "size"), list(zip(VARIANTS, (64, 48, 24), strict=True)))
def test_the_whole_recipe_is_what_the_manual_says(variant, size, device):
    """The sizes give grids of patches that 4 divides, does not divide, and exceeds."""
    frozen = tiny_vit(depth=3, img_size=size, **VARIANTS[variant])
    method, blend = choose_method("wfrm-plus", steps=5, lr=0.01), PLUS.blend
    encoder, images = encoder_of(frozen, device, size), F.interpolate(IMAGES, size)
    frozen = copy.deepcopy(frozen).double()
    tuned, queries = copy.deepcopy(frozen).requires_grad_(), images.flip(3)
    draws = 2 * torch.rand(5, 8, DRAWS, generator=torch.Generator().manual_seed(0)) - 1

    def loss(step):
        h = tuned(method.views.apply(images, draws[step].double()))
        gradient = torch.func.grad(lambda x: prototype_loss(x, x))(h.detach())
        epsilon = 0.4 * h.detach().norm(dim=1, keepdim=True) * F.normalize(gradient)
        return (prototype_loss(h, h) + prototype_loss(h + epsilon, h)) / 2

    norms = [value for name, value in tuned.named_parameters() if "norm" in name]
    losses = train(torch.optim.AdamW(norms, lr=0.01, eps=1e-4), loss, 5)
    expected, share = 0, blend.frozen_share
    for model, say, layout in ((tuned, 1 - share, 0), (frozen, share, blend.layout_weight)):
        support, asked = (description(model, x, layout) for x in (images, queries))
        expected += say * ridge_scores(support, LABELS.numpy(), asked, blend.ridge)

    fitted = fine_tune(encoder, method, images, LABELS, chunking=Chunking(3, 4))
    assert fitted.losses == pytest.approx(losses, rel=1e-4)
    logits = fitted.logits(fitted.features(encoder, queries)).cpu()
    np.testing.assert_allclose(logits, blend.scale * expected, atol=1e-3)


def test_the_recipes_settings_stay_those_that_runs_have_stored():
    assert (
        Method(
            LayerNorms(),
            Prototypes(scale=10, projection=False),
            RelativeWFRM(rho=0.4, alpha=0.5),
            Schedule(steps=14, lr=2e-3, adapter_lr_ratio=1, adapter_weight_decay=0.01, eps=1e-4),
            Views(crop=0.25),
            Blend(frozen_share=0.4, layout_weight=0.5, ridge=0.06, scale=12),
        )
        == PLUS
    )


def test_more_images_than_columns_give_the_same_regression():
    random = np.random.RandomState(0)
    support, labels = random.normal(size=(60, 36)), np.repeat(range(3), [1, 9, 50])
    blend = Blend(frozen_share=0.25, layout_weight=1, ridge=0.1, scale=1)
    rows = torch.from_numpy(support)
    logits = blend.readout(rows, torch.from_numpy(labels), 2).logits(rows)
    tuned, frozen = (ridge_scores(half, labels, half, 0.1) for half in np.hsplit(support, [2]))
    np.testing.assert_allclose(logits, 0.75 * tuned + 0.25 * frozen, atol=1e-10)


def test_too_little_memory_for_the_blend_is_found_before_training(monkeypatch):
    monkeypatch.setattr(finetune, "spare_bytes", lambda *_: 10_000)
    monkeypatch.delattr(finetune, "Tuner")
    with pytest.raises(InputError, match=r"Blending 8 support images.*--max-memory"):
        fine_tune(encoder_of(tiny_vit()), PLUS, IMAGES, LABELS)


def test_a_relative_radius_follows_each_features_length():
    features = torch.tensor([[3.0, 4.0], [0.0, 100.0], [0.0, 0.0]])
    epsilon = RelativeWFRM(rho=0.1).epsilon(lambda h: h[:, 0].sum(), features)
    torch.testing.assert_close(epsilon, torch.tensor([[0.5, 0], [10, 0], [0, 0]]))


def test_repeating_a_class_gives_it_no_more_say():
    support, rows = F.normalize(IMAGES.flatten(1)[:, :36]), [*range(8), 1, 6, 1, 6]
    once, repeated = (Blend().readout(support[r], LABELS[r], 2) for r in (rows[:8], rows))
    torch.testing.assert_close(repeated.tensors(), once.tensors())


@pytest.mark.parametrize(
    "adapter", [PLUS.adapter, ETT(), ScaleShift(1, class_tokens=2), AllWeights()]
)
def test_a_blend_predicts_is_saved_and_is_exported_as_it_was_fitted(
    adapter, tiny, toy_images, tmp_path
):
    classifier = tiny(method=replace(PLUS, adapter=adapter)).fit(toy_images)
    model, pixels = classifier._model, torch.from_numpy(np.array(QUERIES))
    features = encode(
        encoder_of(model.backbone.model),
        pixels,
        model.adaptation.map(torch.Tensor.double),
        taps=model.taps,
    )
    expected = model.readout.logits(features.float()).softmax(dim=1)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected, atol=1e-4)
    classifier.save(tmp_path / "model")
    assert ModelFile.read(tmp_path / "model").format_version == 5
    loaded = FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), classifier.predict_proba(QUERIES))
    np.testing.assert_allclose(exported(loaded, tmp_path / "model.onnx"), expected, atol=2e-3)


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
    run = evaluate(toy_store, "wfrm-plus", 1, steps=0, precision="fp32", **options)
    with Store(toy_store) as store:
        queries = Sampler(store, way=3, shot=1, query=2).episode(0).query_images
        pixels = decode(store, queries, 32)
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


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: Blend(frozen_share=1.5), "frozen_share"),
        (lambda: Blend(layout_weight=-1), "layout_weight"),
        (lambda: Blend(ridge=0), "ridge"),
        (lambda: Blend(scale=float("nan")), "scale"),
        (lambda: replace(PLUS, adapter=None, views=None), "needs an adapter"),
        (lambda: replace(PLUS, blend=0.3), "that is a Blend"),
        (lambda: choose_method("wfrm-plus", rho=10), "share of a feature's length"),
        (lambda: choose_method("wfrm-plus+wfrm"), "already perturbed"),
    ],
)
def test_bad_settings_are_refused(make, phrase):
    with pytest.raises(InputError, match=phrase):
        make()
