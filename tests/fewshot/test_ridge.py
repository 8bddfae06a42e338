import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import helmert
from scipy.optimize import minimize, minimize_scalar
from scipy.stats import multivariate_normal
from sklearn import linear_model

from fsl_wfrm.model import ridge
from fsl_wfrm.model.ridge import Ridge, evidence, likeliest_shares


@given(st.integers(3, 14), st.integers(1, 20), st.integers(0, 2**31))
def test_the_solution_and_held_out_predictions_equal_scikit_learns(count, width, seed):
    random = np.random.RandomState(seed)
    groups = random.permutation([0, 0, 1, 1, *random.randint(count, size=count)])
    features = random.normal(3, 1, (len(groups), width))
    targets, scales = np.eye(3)[random.randint(3, size=len(groups))], random.uniform(0.1, 2, width)
    rows = random.permutation(len(groups))[1:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "BLOCK", 4)
        ours = Ridge(*map(torch.tensor, (features, rows, scales, targets[rows])), 0.3)
        held_out = ours.held_out(torch.tensor(groups[rows]))

    def refit(seen):
        return linear_model.Ridge(alpha=0.3).fit(features[seen] * scales, targets[seen])

    np.testing.assert_allclose(ours.weight, refit(rows).coef_ * scales, atol=1e-9)
    np.testing.assert_allclose(ours.bias, refit(rows).intercept_, atol=1e-9)
    for row, prediction in list(zip(rows, held_out, strict=True))[:4]:
        (expected,) = refit(rows[groups[rows] != groups[row]]).predict(features[[row]] * scales)
        np.testing.assert_allclose(prediction, expected, atol=1e-8)


def test_a_group_larger_than_the_columns_is_held_out_without_a_square_of_its_size(monkeypatch):
    random, groups = np.random.RandomState(0), np.arange(700) // 600
    features, targets = random.normal(3, 1, (700, 6)), random.normal(size=(700, 2))
    ours = Ridge(*map(torch.tensor, (features, np.arange(700), np.ones(6), targets)), 0.3)
    sizes, freedom = [], Ridge._freedom
    monkeypatch.setattr(Ridge, "_freedom", lambda r, own: sizes.append(len(own)) or freedom(r, own))
    expected = linear_model.Ridge(alpha=0.3).fit(features[600:], targets[600:]).predict(features)
    np.testing.assert_allclose(ours.held_out(torch.tensor(groups))[:600], expected[:600], atol=1e-8)
    assert sizes == [100]


def problem(way):
    """Three centred kernels, of which the first knows the labels best."""
    random = np.random.RandomState(way)
    targets = np.eye(way)[np.arange(6 * way) % way]
    views = [
        signal * targets @ random.normal(size=(way, 30)) + random.normal(size=(6 * way, 30))
        for signal in (1.0, 0.3, 0.0)
    ]
    views = [view - view.mean(axis=0) for view in views]
    return np.stack([view @ view.T / 30 for view in views]), targets


def scipy_evidence(kernels, shares, penalty, targets):
    """Of the contrasts between images and between classes, at the likeliest scale."""
    rows, columns = helmert(len(targets)), helmert(targets.shape[1])
    covariance = rows @ np.tensordot(shares, kernels, 1) @ rows.T + penalty * np.eye(len(rows))
    contrasts = columns @ targets.T @ rows.T

    def loss(log_scale):
        return -multivariate_normal(cov=np.exp(log_scale) * covariance).logpdf(contrasts).sum()

    return -minimize_scalar(loss, (-3, 0)).fun


@pytest.mark.parametrize("way", [2, 4])
def test_the_evidence_and_its_gradient_equal_scipys(way):
    (kernels, targets), shares = problem(way), np.array([0.5, 0.2, 0.9])
    value, explained, cost = evidence(
        *map(torch.tensor, (kernels, shares)), 0.1, torch.tensor(targets)
    )
    assert value == pytest.approx(scipy_evidence(kernels, shares, 0.1, targets), abs=1e-7)
    ends = [
        [scipy_evidence(kernels, shares + sign * step, 0.1, targets) for step in 1e-4 * np.eye(3)]
        for sign in (1, -1)
    ]
    np.testing.assert_allclose(explained - cost, np.subtract(*ends) / 2e-4, atol=1e-4)


def test_the_shares_reach_the_maximum_that_scipy_finds():
    (kernels, targets), prior = (
        map(torch.tensor, problem(4)),
        torch.tensor([0.1, 0.3, 0.6]).double(),
    )

    def loss(logs):
        shares = torch.as_tensor(logs).exp()
        belief = 6 * float((prior * shares.log() - shares).sum())
        return -evidence(kernels, shares, 0.1, targets)[0] - belief

    best, ours = (
        minimize(loss, prior.log().numpy()),
        likeliest_shares(kernels, prior, 6, 0.1, targets),
    )
    assert loss(prior.log()) > best.fun + 5
    assert loss(ours.log()) == pytest.approx(best.fun, abs=0.1)
    np.testing.assert_allclose(ours, np.exp(best.x), atol=0.1)
