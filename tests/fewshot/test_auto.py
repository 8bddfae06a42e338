"""`--method auto` keeps fine-tuning only when held-out groups show that it is better."""

import numpy as np
import pytest
from scipy.stats import binomtest

from fsl_wfrm.fewshot.finetune import Tuner
from fsl_wfrm.fewshot.fitting import auto
from fsl_wfrm.fewshot.methods.instant import Solution
from tests.helpers import DEVICES, picture

NOISE = [picture(label, 0) for label in range(16)], list("aabb") * 4
EASY = [picture(i % 2, i, noise=60) for i in range(12)], list("ab") * 6


@pytest.fixture
def fit(tiny, caplog):
    def run(support, **options):
        with caplog.at_level("INFO", "fsl_wfrm"):
            return tiny(**{"method": "auto", "steps": 1, "device": "cpu"} | options).fit(*support)

    return run


@pytest.fixture
def instant_seems_poor(monkeypatch):
    """Its held-out predictions are all wrong, so any sound method beats it."""
    held_out = Solution.held_out
    monkeypatch.setattr(Solution, "held_out", lambda s: (held_out(s)[0], -held_out(s)[1]))


@pytest.mark.parametrize(("better", "worse"), [(4, 0), (5, 0), (7, 1), (8, 2), (9, 2), (0, 0)])
def test_winning_is_scipys_sign_test(better, worse):
    ours = dict(enumerate([0] * better + [1] * worse + [1, 0]))
    theirs = dict(enumerate([1] * better + [0] * worse + [1, 0]))
    chance = binomtest(better, better + worse, alternative="greater").pvalue if better else 1
    assert auto._wins(theirs, ours) == (chance < 0.05)


def test_a_cpu_does_not_fine_tune_unless_given_time(fit, caplog, monkeypatch):
    monkeypatch.delattr(Tuner, "step")
    assert fit(NOISE).method_ == "instant"
    assert "--time-limit" in caplog.text


@pytest.mark.parametrize(("rho", "name"), [(None, "wfrm-plus"), (10, "wfrm")])
def test_a_candidate_that_is_no_better_is_dropped(rho, name, fit, caplog):
    classifier, instant = fit(NOISE, time_limit=1e4, rho=rho), fit(NOISE, method="instant")
    assert f"held-out groups, {name} scored" in caplog.text
    assert (classifier.method_, classifier.held_out_) == ("instant", instant.held_out_)
    assert np.array_equal(classifier.predict_proba(EASY[0]), instant.predict_proba(EASY[0]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_winner_is_kept_with_its_own_accuracy_and_calibration(device, fit, instant_seems_poor):
    classifier = fit(EASY, device=device, rho=10, time_limit=1e4 if device == "cpu" else None)
    named = fit(EASY, device=device, method="wfrm", calibrate=True)
    assert (classifier.method_, classifier.held_out_) == ("wfrm", named.held_out_)
    assert classifier.held_out_["accuracy"] > 70
    assert classifier.score_samples(NOISE[0]) == pytest.approx(named.score_samples(NOISE[0]))


def test_a_check_that_overruns_or_diverges_leaves_instant(
    fit, instant_seems_poor, caplog, monkeypatch
):
    assert fit(EASY, time_limit=1e4, rho=10, lr=1e30, steps=3).method_ == "instant"
    assert "wfrm failed" in caplog.text
    clock = iter(range(0, 10**9, 3000))
    monkeypatch.setattr(auto, "monotonic", lambda: next(clock))
    assert fit(EASY, time_limit=1e4).method_ == "instant"
    assert "ran out" in caplog.text
