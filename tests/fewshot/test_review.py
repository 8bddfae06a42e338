import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics.pairwise import cosine_similarity

from fsl_wfrm import FewShotClassifier
from fsl_wfrm.fewshot import fitting
from fsl_wfrm.fewshot.fitting import FitSettings, Fitter
from fsl_wfrm.fewshot.review import Estimate, Review, review
from fsl_wfrm.fewshot.supportset import SupportSet
from fsl_wfrm.results.statistics import wilson_interval
from tests.helpers import picture


@given(st.lists(st.integers(1, 4), min_size=2, max_size=7), st.integers(0, 2**31))
def test_the_estimates_equal_refitting_without_each_image(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    features = np.random.RandomState(seed).normal(size=(len(labels), 8)) + np.eye(8)[labels] * 2
    names = tuple(map(str, range(len(labels))))
    support = SupportSet(
        tuple(range(len(sizes))), names, None, torch.tensor(labels), torch.arange(len(labels))
    )
    hits = []
    for row, label in enumerate(labels):
        if sizes[label] > 1:
            rest, others = np.delete(features, row, 0), np.delete(labels, row)
            means = [rest[others == c].mean(axis=0) for c in range(len(sizes))]
            (similarity,) = cosine_similarity(features[[row]], means)
            hits.append(similarity.argmax() == label)

    found = review(support, torch.tensor(features))
    if hits:
        assert (found.frozen.correct, found.frozen.total) == (sum(hits), len(hits))
    else:
        assert found.frozen is None


@pytest.mark.parametrize(("right", "total"), [(0, 5), (5, 5), (17, 25), (1, 400)])
def test_wilsons_interval_matches_scipy(right, total):
    expected = binomtest(right, total).proportion_ci(method="wilson")
    assert wilson_interval(right, total) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("frozen", "given", "method"),
    [
        (Estimate(19, 20), {}, "protonet"),
        (Estimate(19, 20), {"rho": 10}, "protonet"),
        (Estimate(18, 20), {}, "wfrm-plus"),
        (None, {}, "wfrm-plus"),
        *((Estimate(18, 20), {name: 1}, "wfrm") for name in ("lr", "rho")),
        (Estimate(18, 20), {"steps": 5, "alpha": 1}, "wfrm-plus"),
    ],
)
def test_the_documented_rule_of_auto(frozen, given, method):
    settings = FitSettings(**FewShotClassifier(**given).get_params())
    assert settings.choice(Review({}, frozen, [], []))[0] == method


def fitter_of(classifier, images, labels):
    support = SupportSet.of(images, labels, classifier.image_size)
    return Fitter(support, FitSettings(**classifier.get_params()))


NOISE = [picture(label, 0) for label in range(30)]


@pytest.mark.parametrize(("steps", "method"), [(15, "wfrm"), (None, "wfrm-plus")])
def test_meaningless_labels_score_at_chance_even_with_copies(steps, method, tiny):
    classifier = tiny(method="auto", steps=steps, lr=steps and 0.01)
    fitter = fitter_of(classifier, NOISE * 3, list("abcde") * 18)
    assert fitter.method_name == method
    for estimate in (fitter.review.frozen, fitter.validate()):
        assert estimate.total == 30
        assert estimate.accuracy < 45


def test_a_model_at_chance_accuses_no_label(tiny):
    assert fitter_of(tiny(), NOISE, list("ab") * 15).review.suspects == []


def test_validation_scores_each_image_once_with_a_model_that_never_saw_it(tiny, monkeypatch):
    sizes, fine_tune = [], fitting.fine_tune
    monkeypatch.setattr(
        fitting, "fine_tune", lambda *a, **k: sizes.append(len(a[2])) or fine_tune(*a, **k)
    )
    labels = [0] * 6 + [1] * 4 + [2]
    images = [picture(label, index, noise=20) for index, label in enumerate(labels)]
    estimate = fitter_of(tiny(), images, labels).validate()
    assert (estimate.correct, estimate.total, sizes) == (10, 10, [9] * 5)


def test_identical_images_under_two_labels_are_reported(tiny):
    fitter = fitter_of(tiny(), [*NOISE[:4], NOISE[0]], list("aabbc"))
    assert fitter.review.conflicts == [[("image 0", "a"), ("image 4", "c")]]
    assert fitter.validate().total == 4


@pytest.mark.weights
def test_a_real_mislabelled_photograph_is_found(flowers, tiny):
    classifier = tiny(backbone="dinov2-small", image_size=112)
    paths = [path for paths in flowers.values() for path in paths[:6]]
    labels = [path.parent.name for path in paths]
    assert fitter_of(classifier, paths, labels).review.suspects == []
    labels[0] = "sunflowers"
    suspects = fitter_of(classifier, paths, labels).review.suspects
    assert suspects == [(str(paths[0]), "sunflowers", "daisy")]
