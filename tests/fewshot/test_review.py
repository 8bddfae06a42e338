from dataclasses import fields

import pytest
from scipy.stats import binomtest

from fsl_wfrm.backbones import make_encoder
from fsl_wfrm.fewshot.fitting import auto
from fsl_wfrm.fewshot.fitting import fitter as fitting
from fsl_wfrm.fewshot.fitting.fitter import FitSettings, Fitter
from fsl_wfrm.fewshot.fitting.review import Estimate
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.results.statistics import wilson_interval
from tests.helpers import picture


@pytest.mark.parametrize(("right", "total"), [(0, 5), (5, 5), (17, 25), (1, 400)])
def test_wilsons_interval_matches_scipy(right, total):
    expected = binomtest(right, total).proportion_ci(method="wilson")
    assert wilson_interval(right, total) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.weights
@pytest.mark.parametrize(
    ("held_out", "images", "size", "method"),
    [
        (None, 5, 224, "instant"),
        (Estimate(19, 20), 20, 224, "instant"),
        (Estimate(18, 20), 20, 224, "wfrm-plus"),
        (Estimate(30, 50), 50, 224, "wfrm-plus"),
        (Estimate(30, 60), 60, 224, "instant"),
        (Estimate(30, 200), 200, 112, "wfrm-plus"),
    ],
)
def test_the_documented_rule_of_auto(held_out, images, size, method, dinov2):
    assert auto.choose(held_out, images, make_encoder(dinov2, size))[0] == method


def fitter_of(classifier, images, labels):
    support = SupportSet.of(images, labels, classifier.image_size)
    names = [field.name for field in fields(FitSettings)]
    return Fitter(support, FitSettings(**{name: getattr(classifier, name) for name in names}))


NOISE = [picture(label, 0) for label in range(30)]


def test_meaningless_labels_score_at_chance_even_with_copies(tiny):
    fitter = fitter_of(tiny(method="auto", steps=15), NOISE * 3, list("abcde") * 18)
    assert fitter.method_name == "wfrm-plus"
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


@pytest.mark.parametrize(("rho", "method"), [(1, "wfrm-plus"), (10, "wfrm")])
def test_auto_takes_the_rho_of_either_method_and_says_which(rho, method, tiny, caplog):
    with caplog.at_level("INFO", "fsl_wfrm"):
        classifier = tiny(method="auto", rho=rho, steps=1).fit(NOISE[:12], list("abc") * 4)
    assert classifier.method_ == method
    assert f"Method: {method}, because" in caplog.text
