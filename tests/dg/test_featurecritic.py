import shutil
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from fsl_wfrm import WFRM
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.algorithms.featurecritic import FeatureCritic, FlattenedCritic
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
    same,
    weights,
    write_domains,
)

SETTINGS = {"beta": 2.0, "meta_weight": 3.0, "hidden": 5, "critic_lr": 0.01}


def whole(bench):
    return Batch(*map(torch.cat, bench.data()), (0, 1, 2), (4, 4, 4))


def stepped(bench):
    """Take step 0, with sources 2 and 0 as meta-train and half of source 1 as meta-test."""
    vars(bench.algorithm)["divide"] = lambda _, batch: (batch.only([2, 0]), batch.only([1], 0.5))
    bench.step()


def critic(omega, h, flattened):
    rows = (h.T @ h).reshape(1, -1) if flattened else h
    hidden = (rows @ omega["0.weight"].T + omega["0.bias"]).relu()
    return F.softplus(hidden @ omega["2.weight"].T + omega["2.bias"]).mean()


@pytest.mark.parametrize("kind", [FeatureCritic, FlattenedCritic])
@pytest.mark.parametrize(("rho", "summed"), [(None, True), (0.7, False)])
def test_a_step_follows_the_paper_and_its_meta_gradient_matches_finite_differences(
    kind, rho, summed
):
    bench = Bench(kind(**SETTINGS, summed=summed), Objective(rho and WFRM(rho)))
    w, omega, (x, y) = parameters(bench.network), parameters(bench.learner.critic), bench.data()
    theta, divisor = {k: v for k, v in w.items() if "extractor" in k}, 1 if summed else 2
    stepped(bench)
    label_loss = losses(w, [x[2], x[0]], [y[2], y[0]], rho).sum() / divisor

    def auxiliary(omega):
        return 2 * sum(critic(omega, features(w, x[i]), kind.flattened) for i in (2, 0)) / divisor

    def meta_loss(omega):
        old, new = (w | descended(theta, label_loss + extra) for extra in (0, auxiliary(omega)))
        before, after = (head_loss(v, features(v, x[1][:2]), y[1][:2]) for v in (old, new))
        return 3 * (after - before).tanh().item()

    assert_weights(bench.network, descended(w, label_loss + auxiliary(omega)))
    # The critic's whole update is the meta-loss's gradient: none of it comes from A itself.
    for key, after in bench.learner.critic.named_parameters():
        direction = torch.randn_like(after)
        ahead, behind = (
            meta_loss(omega | {key: omega[key] + d * direction}) for d in (1e-6, -1e-6)
        )
        slope = ((omega[key] - after) / 0.01 * direction).sum().item()
        assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-4, abs=1e-9)
        assert abs(slope) > 1e-7


def test_the_meta_gradient_is_exact_through_batch_normalisation_and_dropout():
    bench = Bench(FeatureCritic(**SETTINGS), kind="test_resnet", dropout=0.3, lr=1e-3)
    learner, batch = bench.learner, whole(bench)
    weight = learner.critic[0].weight

    def meta_loss(shift):
        weight.data += shift
        learner.zero_grad()
        torch.manual_seed(0)
        return bench.algorithm.meta_loss(learner, batch.only([0, 1]), batch.only([2]))[1]

    direction = torch.randn_like(weight)
    slope = (gradient(meta_loss(0), {"": weight})[""] * direction).sum().item()
    ahead, behind = meta_loss(1e-6 * direction).item(), meta_loss(-2e-6 * direction).item()
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)


def test_both_meta_test_passes_share_a_dropout_mask():
    bench = Bench(FeatureCritic(beta=1e-30), dropout=0.5)
    assert (
        bench.algorithm.meta_loss(
            bench.learner, *bench.algorithm.divide(bench.learner, whole(bench))
        )[1]
        == 0
    )


def test_without_a_meta_loss_the_critic_learns_nothing():
    bench = Bench(FeatureCritic(**SETTINGS | {"meta_weight": 0}))
    omega = parameters(bench.learner.critic)
    bench.step()
    assert_weights(bench.learner.critic, omega)


def test_a_vanishing_weight_gives_erm_on_the_meta_train_sources():
    bench = Bench(FeatureCritic(beta=1e-30))
    w, (x, y) = parameters(bench.network), bench.data()
    stepped(bench)
    assert_weights(bench.network, descended(w, losses(w, [x[2], x[0]], [y[2], y[0]]).mean()))


def test_a_zero_weight_gives_erm(train, tmp_path):
    options = "beta=0,warm_start=false"
    train(algorithm="erm,feature-critic", perturbation="none,wfrm", target="a", options=options)
    for ending in ("", "+wfrm"):
        names = (f"erm{ending}", f"feature-critic{ending}")
        assert same(*(weights(tmp_path / "run", "a", name) for name in names))


def test_the_warm_start_is_erms_selected_network(train, tmp_path):
    train("erm", target="a")
    run = train("critic", target="a", algorithm="feature-critic", options="critic_only_until=1")
    assert run.trials[0].step == 2
    assert same(
        weights(tmp_path / "erm", "a", "erm"), weights(tmp_path / "critic", "a", "feature-critic")
    )


def test_the_phases():
    shares = {"critic_only_until": 0.2, "critic_decay_at": 0.4, "critic_frozen_from": 0.7}
    bench = Bench(FeatureCritic(**SETTINGS | shares), kind="test_resnet", lr=1e-3)
    seen, sources = [], []
    objective = bench.learner.objective
    bench.learner.objective = lambda n, batch, change: (
        sources.append(len(batch.sizes)) or objective(n, batch)
    )
    for step in range(10):
        parts = bench.network, bench.learner.critic
        before = [deepcopy(part.state_dict()) for part in parts]
        bench.step(step)
        moved = [not same(b, part.state_dict()) for b, part in zip(before, parts, strict=True)]
        seen.append((*moved, bench.learner.critic_optimiser.param_groups[0]["lr"]))
    assert seen == (
        [(False, True, 0.01)] * 2
        + [(True, True, 0.01)] * 2
        + [(True, True, 0.001)] * 3
        + [(True, False, 0.001)] * 3
    )
    assert sources == [2] * 7 + [3] * 3


def test_the_sources_are_divided_at_random_but_for_the_one_that_always_trains():
    bench = Bench(FeatureCritic(always_train="domain1"), lr=LR)
    divisions = [bench.algorithm.divide(bench.learner, whole(bench)) for _ in range(30)]
    assert {(t.sources, v.sources) for t, v in divisions} == {((1, 0), (2,)), ((1, 2), (0,))}
    assert {(t.sizes, v.sizes) for t, v in divisions} == {((4, 4), (2,))}


@pytest.mark.parametrize("summed", [False, True])
def test_on_the_whole_batch_it_differs_from_erm_only_by_the_critic(summed):
    bench = Bench(FeatureCritic(**SETTINGS, whole_batch=True, summed=summed), Objective(WFRM(0.7)))
    w, omega, (x, y) = parameters(bench.network), parameters(bench.learner.critic), bench.data()
    stepped(bench)
    auxiliary = 2 * sum(critic(omega, features(w, x[i]), False) for i in (2, 0))
    loss = losses(w, x, y, 0.7).sum() + auxiliary
    assert_weights(bench.network, descended(w, loss / (1 if summed else 3)))


def test_a_quiet_critic_leaves_the_first_step_to_the_labels_but_learns_from_it():
    erm, quiet = Bench(ERM()), Bench(FeatureCritic(**SETTINGS, whole_batch=True, quiet_start=True))
    erm.step(), quiet.step()
    assert_weights(quiet.network, parameters(erm.network))
    assert quiet.learner.critic[2].weight.any()


def test_the_virtual_rate_lengthens_only_the_virtual_step():
    """The loss is linear in the step only if that is too short to cross a ReLU's corner."""
    benches = [Bench(FeatureCritic(beta=1e-7, virtual_lr=rate)) for rate in (0, 3 * LR)]
    arguments = [(b.learner, whole(b).only([0, 1]), whole(b).only([2])) for b in benches]
    usual, longer = (
        b.algorithm.meta_loss(*own)[1] for b, own in zip(benches, arguments, strict=True)
    )
    assert (longer / usual).item() == pytest.approx(3, rel=1e-3)
    torch.testing.assert_close(*([p.grad for p in b.network.parameters()] for b in benches))


def test_a_warm_start_is_not_shared_between_heads_for_other_classes(train, tmp_path):
    """Without "a", the sources are those of one of leave-one-out's trainings on all domains."""
    data = write_domains(tmp_path / "data", "abcd")
    for name in "bcd":
        shutil.rmtree(data / name / "ant")
    options = {"algorithm": "feature-critic", "options": "hidden=4", "selection": "leave-one-out"}
    options |= {"data": data, "steps": 1, "validate_every": 1}
    both, alone = train("both", target="a,none", **options), train(target="none", **options)
    assert both.summary()[-1] == alone.summary()[0]
    row = "all", "feature-critic@leave-one-out"
    assert same(weights(tmp_path / "both", *row), weights(tmp_path / "run", *row))


def test_a_users_algorithm_that_is_also_called_erm_is_no_warm_start(train, tmp_path):
    own = type("ERM", (ERM,), {"step": lambda self, learner, batch, step: learner.losses(batch)})
    options = {"target": "a", "options": "hidden=4", "steps": 1, "validate_every": 1}
    train("both", algorithm={"own": own(), "feature-critic": "feature-critic"}, **options)
    train(algorithm="feature-critic", **options)
    row = "a", "feature-critic"
    assert same(weights(tmp_path / "both", *row), weights(tmp_path / "run", *row))
