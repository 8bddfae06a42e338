"""DomainBed's algorithms, SFA and SWAD, each against its formula worked out another way."""

import math
from copy import deepcopy
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_wfrm import WFRM
from fsl_wfrm.dg.algorithms.cad import CAD
from fsl_wfrm.dg.algorithms.causirl import CausIRL, kernel_distance
from fsl_wfrm.dg.algorithms.coral import CORAL, moment_distance
from fsl_wfrm.dg.algorithms.dann import DANN
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.algorithms.mixup import Mixup
from fsl_wfrm.dg.algorithms.mldg import MLDG
from fsl_wfrm.dg.algorithms.rsc import RSC
from fsl_wfrm.dg.algorithms.sfa import SFA, class_deviations
from fsl_wfrm.dg.algorithms.swad import SWAD
from fsl_wfrm.dg.algorithms.transfer import Transfer, gap
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Objective
from tests.dg.helpers import (
    LR,
    Bench,
    assert_weights,
    descended,
    features,
    gradient,
    head_loss,
    losses,
    parameters,
)

with_and_without_wfrm = pytest.mark.parametrize("rho", [None, 0.7])
SOURCES = torch.arange(3).repeat_interleave(4)


def start(algorithm, rho=None, **options):
    bench = Bench(algorithm, Objective(rho and WFRM(rho)), **options)
    return bench, parameters(bench.network), *bench.data()


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def coral(x, y):
    return F.mse_loss(x.mean(0), y.mean(0)) + F.mse_loss(x.T.cov(), y.T.cov())


def mmd(x, y):
    def k(a, b):
        squares = (a[:, None] - b).square().sum(2)
        return sum((-g * squares).exp() for g in (0.001, 0.01, 0.1, 1, 10, 100, 1000)).mean()

    return k(x, x) + k(y, y) - 2 * k(x, y)


def test_the_distances_in_one_dimension():
    assert moment_distance(column(0, 2), column(0, 4)) == 37
    assert kernel_distance(column(0), column(1)).item() == pytest.approx(7.47637, abs=1e-5)


@with_and_without_wfrm
def test_coral(rho):
    bench, w, images, labels = start(CORAL(penalty=30), rho)
    bench.step()
    distances = [coral(features(w, x), features(w, y)) for x, y in combinations(images, 2)]
    loss = losses(w, images, labels, rho).mean() + 30 * sum(distances) / 3
    assert_weights(bench.network, descended(w, loss))


@with_and_without_wfrm
@pytest.mark.parametrize("distance", [coral, mmd])
@pytest.mark.parametrize("cuts", [(3, 0, 2), (0, 1, 0)])
def test_causirl(rho, distance, cuts, monkeypatch):
    bench, w, images, labels = start(CausIRL(3, distance.__name__), rho)
    drawn = iter(cuts)
    monkeypatch.setattr(torch, "randint", lambda high, _: next(drawn) if high == 4 else None)
    bench.step()
    h, front = features(w, torch.cat(images)), torch.arange(12) % 4 < torch.tensor(cuts)[SOURCES]
    penalty = distance(h[front], h[~front]) if sum(cuts) > 1 else 0
    assert_weights(bench.network, descended(w, losses(w, images, labels, rho).mean() + 3 * penalty))


@with_and_without_wfrm
def test_dann(rho):
    bench = Bench(
        DANN(2, gradient_penalty=5, mlp_width=6, mlp_lr=0.3), Objective(rho and WFRM(rho))
    )
    for step in range(2):
        w, v, (images, labels) = (
            *map(parameters, (bench.network, bench.learner.mlp)),
            bench.data(step),
        )
        h, confusion = features(w, torch.cat(images)), 0
        for row, source in zip(h, SOURCES, strict=True):
            x = (v["0.weight"] @ row + v["0.bias"]).relu()
            x = (v["3.weight"] @ x + v["3.bias"]).relu()
            own = -(v["6.weight"] @ x + v["6.bias"]).log_softmax(0)[source]
            slope = gradient(own, {"": row}, create_graph=True)[""]
            confusion = confusion + (own + 5 * slope @ slope) / 12
        bench.step(step)
        loss = losses(w, images, labels, rho).mean() - 2 * confusion
        assert_weights(bench.network, w if step else descended(w, loss))
        assert_weights(bench.learner.mlp, descended(v, confusion, 0.3) if step else v)


@pytest.mark.parametrize(("turns", "moving"), [(1, [1, 3, 5]), (2, [2, 5])])
def test_danns_network_and_mlp_take_turns(turns, moving):
    bench, moved = Bench(DANN(mlp_steps=turns), optimiser="adam", lr=1e-3), []
    for step in range(6):
        before = bench.network.heads[0].bias.clone()
        bench.step(step)
        moved += [step + 1] * (not torch.equal(before, bench.network.heads[0].bias))
    assert moved == moving
    assert {g["betas"] for o in bench.learner.optimisers for g in o.param_groups} == {(0.5, 0.9)}


@with_and_without_wfrm
@pytest.mark.parametrize(("f", "b", "hidden"), [(1 / 3, 0.3, 22), (0, 0.5, 1)])
def test_rsc(rho, f, b, hidden):
    bench, w, images, labels = start(RSC(f, b), rho)
    bench.step()
    h, y = features(w, torch.cat(images)), torch.cat(labels)

    def true(rows, then=lambda logits: logits):
        return then(rows @ w["heads.0.weight"].T + w["heads.0.bias"])[range(12), y]

    g = gradient(true(h).sum(), {"": h}, retain_graph=True)[""].numpy()
    mask = torch.from_numpy(g < np.percentile(g, 100 * (1 - f), axis=1, keepdims=True))
    assert set((~mask).sum(1).tolist()) <= {hidden, hidden - 1} - {0}
    before, after = (true(rows, lambda z: z.softmax(1)).detach().numpy() for rows in (h, h * mask))
    mask[before - after < np.percentile(before - after, 100 * (1 - b))] = True
    assert not mask.all()
    assert_weights(bench.network, descended(w, head_loss(w, h * mask, y, rho)))


@with_and_without_wfrm
@pytest.mark.parametrize("ways", [(3, 3, 3), (2, 3, 4)])
def test_mixup(rho, ways, monkeypatch):
    bench, w, x, y = start(Mixup(), rho, ways=ways)
    monkeypatch.setattr(Mixup, "draw", lambda *_: ([2, 0, 1], column(0.2, 0.9, 0.6)[:, 0]))
    bench.step()
    total = 0
    for i, j, share in ((2, 0, 0.2), (0, 1, 0.9), (1, 2, 0.6)):

        def loss(h, i=i, j=j, share=share):
            first, second = (head_loss(w, h, y[k], head=k * (ways[0] == 2)) for k in (i, j))
            return share * first + (1 - share) * second

        h = features(w, share * x[i] + (1 - share) * x[j])
        up = F.normalize(gradient(loss(h), {"": h})[""])
        total = total + (loss(h) + loss(h + (rho or 0) * up)) / 6
    assert_weights(bench.network, descended(w, total))


def test_mixup_with_whole_images_is_erm_and_draws_from_a_beta(monkeypatch):
    torch.manual_seed(0)
    ring, shares = Mixup(0.2).draw(4000)
    assert sorted(ring) == list(range(4000)) != ring
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / 5.6), abs=0.02)
    monkeypatch.setattr(Mixup, "draw", lambda *_: ([1, 2, 0], torch.ones(3)))
    erm, mixup, uneven = Bench(ERM()), Bench(Mixup()), Bench(Mixup(), batch_size=11)
    erm.step(), mixup.step()
    assert_weights(mixup.network, parameters(erm.network))
    assert uneven.step()[0].isfinite()


@with_and_without_wfrm
def test_cad(rho):
    bench, w, images, labels = start(CAD(0.3, 0.05), rho)
    bench.step()
    h, y, terms = features(w, torch.cat(images)), torch.cat(labels), []
    for i in range(12):
        odds = {j: (h[i] @ h[j] / 0.05).exp() for j in range(12) if j != i}
        foreign = sum(odds[j] for j in odds if j // 4 != i // 4) / sum(odds.values())
        terms += [-0.05 / 0.07 * foreign.log()] * bool((y == y[i]).sum() > 1)
    loss = losses(w, images, labels, rho).mean() + 0.3 * sum(terms) / len(terms)
    assert_weights(bench.network, descended(w, loss))


def test_cad_on_equal_features_and_on_classes_that_occur_once():
    equal, expected = torch.ones(12, 5), -0.1 / 0.07 * math.log(8 / 11)
    assert CAD().bottleneck(equal, torch.zeros(12), SOURCES).item() == pytest.approx(expected)
    assert CAD().bottleneck(equal, torch.arange(12), SOURCES) == 0


@with_and_without_wfrm
@pytest.mark.parametrize("radius", [1e-3, 2])
def test_transfer(rho, radius):
    bench, w, images, labels = start(Transfer(3, radius, ascent_steps=2, ascent_lr=0.05), rho)
    bench.step()
    heads = {key: w[key] for key in w if "heads" in key}

    def spread(weights):
        own = losses(weights, images, labels).sort().values
        return 3 * (own[-1] - own[0])

    first = gradient(losses(w, images, labels, rho).mean(), w)
    w = {key: (w[key] - LR * first[key]).detach().requires_grad_() for key in w}
    second = gradient(spread(w | heads), w)
    w |= {k: w[k] - LR * (second[k] + 0.9 * first[k]) for k in w if k not in heads}
    assert_weights(bench.network, w)
    adversary = {key: w[key] for key in heads}
    for _ in range(2):
        adversary = descended(adversary, -spread(w | adversary), 0.05)
        length = torch.cat([(adversary[k] - w[k]).flatten() for k in heads]).norm().item()
        adversary = {k: w[k] + (adversary[k] - w[k]) * min(1, radius / length) for k in heads}
    assert (length > radius) == (radius < 1)
    assert_weights(bench.learner.adversary, {k[6:]: v for k, v in adversary.items()})


def test_identical_sources_leave_transfer_no_gap():
    batch = Batch(
        torch.rand(4, 64).double().repeat(3, 1), SOURCES[::3].repeat(3), (0, 1, 2), (4,) * 3
    )
    assert gap(Bench(Transfer()).learner.adversary, batch.images, batch) == 0


@with_and_without_wfrm
@pytest.mark.parametrize(("tested", "pairs"), [(2, [(2, 0)]), (1, [(2, 1), (0, 1)])])
def test_mldg(rho, tested, pairs, monkeypatch):
    bench, w, x, y = start(MLDG(0.4, tested), rho, optimiser="adam", lr=0.01)
    monkeypatch.setattr(torch, "randperm", lambda _: torch.tensor([2, 0, 1]))
    bench.step()
    total = dict.fromkeys(w, 0)
    for i, j in pairs:
        first = gradient(losses(w, [x[i]], [y[i]], rho).sum(), w)
        inner = {k: w[k] - 0.01 * first[k] / (first[k].abs() + 1e-8) for k in w}
        second = gradient(losses(inner, [x[j]], [y[j]], rho).sum(), inner)
        total = {k: total[k] + (first[k] + 0.4 * second[k]) / 3 for k in w}
    torch.testing.assert_close({k: p.grad for k, p in bench.network.named_parameters()}, total)
    expected = {k: w[k] - 0.01 * total[k] / (total[k].abs() + 1e-8) for k in w}
    torch.testing.assert_close(parameters(bench.network), expected)


@with_and_without_wfrm
def test_sfa(rho, monkeypatch):
    bench, draws = Bench(SFA(0.2, 0.3, 0.6, window=20), Objective(rho and WFRM(rho))), []
    images, earlier = map(torch.cat, bench.data(1))
    recent = features(parameters(bench.network), images).detach()
    bench.step(1)
    bench.learner.optimiser.state.clear()
    w, (images, labels) = parameters(bench.network), map(torch.cat, bench.data())
    real = torch.randn_like
    monkeypatch.setattr(torch, "randn_like", lambda t: draws.append(real(t)) or draws[-1])
    bench.step()
    z, a, b = draws
    own = [(z[i, 8:][earlier == y], recent[earlier == y]) for i, y in enumerate(labels)]
    xi = torch.stack([z @ (h - h.mean(0)) / math.sqrt(len(h) - 1) for z, h in own])
    noisy = (1 + 0.2 * a) * features(w, images) + 0.3 * b + 0.6 * xi
    assert_weights(bench.network, descended(w, head_loss(w, noisy, labels, rho)))


def test_sfas_class_noise_has_the_classs_covariance():
    torch.manual_seed(0)
    recent, classes = (
        torch.randn(12, 3) @ torch.randn(3, 3) + 50,
        torch.tensor([0] * 6 + [1] * 5 + [2]),
    )
    noise = class_deviations(torch.ones(40_000), recent, classes)
    torch.testing.assert_close(noise.T @ noise / 40_000, recent[6:11].T.cov(), rtol=0.05, atol=0.03)
    assert not class_deviations(torch.tensor([2, 3]), recent, classes).any()


@pytest.mark.parametrize(
    ("later", "valley"),
    [
        ([], range(2, 5)),
        ([1.44] * 6, range(2, 5)),
        ([1.42] + [1.44] * 6, range(2, 6)),
        ([9] * 5 + [1], range(2, 11)),
    ],
)
def test_swads_valley_starts_at_the_third_loss_under_a_threshold_of_1_43(later, valley):
    assert SWAD().valley([3, 2, 1, 1.1, 1.2, *later]) == valley
    assert SWAD().valley([4, 3, 2, 1]) == range(3, 4)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 1.2, 2, 5]), min_size=1, max_size=14),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_swad_returns_the_mean_of_its_valley_though_it_keeps_few_segments(curve, first, last):
    learner = Bench(swad := SWAD(first, last)).learner
    for count, loss in enumerate(curve, start=1):
        learner.segment.fill_(count**2)
        assert len(learner.memory["recent"]) < max(first, last)
        if swad.review(learner, loss, count == len(curve)):
            break
    expected = np.mean([(index + 1) ** 2 for index in swad.valley(curve)])
    assert learner.network.heads[0].bias[0].item() == pytest.approx(expected)


@with_and_without_wfrm
def test_swad_averages_every_step_stops_early_and_recomputes_statistics(rho, monkeypatch):
    options = {"kind": "test_resnet", "lr": 0.01, "steps": 20, "validate_every": 2}
    objective, curve = Objective(rho and WFRM(rho)), iter([3, 1, 1.1, 5, 5])
    erm, swad, path = (
        Bench(ERM(), objective, **options),
        Bench(SWAD(2, 2), objective, **options),
        [],
    )
    for step in range(6):
        erm.step(step)
        path.append(parameters(erm.network))
    monkeypatch.setattr("fsl_wfrm.dg.trainer.Trainer._on_sources", lambda *_: next(curve, 50))
    trained = swad.trainer.run()
    assert (len(trained.history), trained.validations) == (10, {20: 50})
    assert_weights(swad.network, {k: sum(w[k] for w in path[2:]) / 4 for k in path[0]})
    expected = deepcopy(swad.network)
    torch.optim.swa_utils.update_bn([torch.cat(swad.data(i)[0]) for i in range(3)], expected)
    running = {k: v for k, v in expected.state_dict().items() if "running" in k}
    torch.testing.assert_close({k: trained.states[20][k] for k in running}, running)


@pytest.mark.parametrize("kind", [CAD, CausIRL, CORAL, DANN, MLDG, RSC, SFA, SWAD, Transfer])
def test_each_trains_when_sources_have_their_own_classes_and_shares(kind):
    bench = Bench(kind(), Objective(WFRM(0.7)), ways=(2, 3, 4), batch_size=11, steps=3)
    before = parameters(bench.network)["extractor.body.0.weight"]
    assert bench.trainer.run().history.isfinite().all()
    assert not torch.equal(before, bench.network.extractor.body[0].weight)
