"""Each algorithm's step, against its formula worked out on weights held in a plain dictionary."""

from copy import deepcopy
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from fsl_wfrm import FGSM, PGD, WFRM
from fsl_wfrm.dg.algorithms.crossgrad import CrossGrad
from fsl_wfrm.dg.algorithms.ddaig import DDAIG
from fsl_wfrm.dg.algorithms.eisnet import EISNet, shuffle_tiles, tile_orders, triplet_loss
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.algorithms.groupdro import GroupDRO
from fsl_wfrm.dg.algorithms.metareg import MetaReg
from fsl_wfrm.dg.algorithms.pretrained import Pretrained
from fsl_wfrm.dg.algorithms.reptile import Reptile
from fsl_wfrm.dg.algorithms.sam import SAM
from fsl_wfrm.dg.algorithms.vrex import VREx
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
DOMAINS = [torch.full((4,), source) for source in range(3)]


def start(algorithm, rho=None, **options):
    bench = Bench(algorithm, Objective(rho and WFRM(rho)), **options)
    return bench, parameters(bench.network), *bench.data()


@with_and_without_wfrm
def test_erm(rho):
    bench, w, images, labels = start(ERM(), rho)
    clean, perturbed, norm = bench.step()
    assert_weights(bench.network, descended(w, losses(w, images, labels, rho).mean()))
    assert clean.item() == pytest.approx(losses(w, images, labels).mean().item())
    assert norm.item() == pytest.approx(bench.network.heads[0].weight.norm().item())
    assert perturbed > clean if rho else perturbed.isnan()


def test_sources_weigh_the_same_whatever_their_share_of_the_batch():
    bench = Bench(ERM(), batch_size=11)
    w, (images, labels) = parameters(bench.network), bench.trainer.batches.draw(0)
    images = images.permute(0, 3, 1, 2).double() / 255
    bench.step()
    loss = losses(w, images.split([4, 4, 3]), labels.split([4, 4, 3])).mean()
    assert_weights(bench.network, descended(w, loss))


def test_each_source_has_its_own_head_when_classes_differ():
    bench, w, images, labels = start(ERM(), 0.7, ways=(2, 3, 4))
    bench.step()
    own = [head_loss(w, features(w, images[i]), labels[i], 0.7, head=i) for i in range(3)]
    assert_weights(bench.network, descended(w, sum(own) / 3))


def test_the_classifier_has_its_own_weight_decay():
    bench, w, images, labels = start(ERM(), weight_decay=0.1, classifier_weight_decay=2.0)
    bench.step()
    decay = sum((2.0 if "heads" in key else 0.1) / 2 * w[key].square().sum() for key in w)
    assert_weights(bench.network, descended(w, losses(w, images, labels).mean() + decay))


@pytest.mark.parametrize(
    ("perturbation", "step"),
    [
        (FGSM(0.05, alpha=0.3), lambda g: 0.05 * g.sign()),
        (WFRM(0.5, alpha=0.3), lambda g: 0.5 * F.normalize(g.flatten(1)).view_as(g)),
        (PGD(0.5, alpha=0.3, steps=1), lambda g: 0.5 * F.normalize(g.flatten(1)).view_as(g)),
    ],
)
@pytest.mark.parametrize("level", ["pixels", "features", "clamped"])
def test_each_perturbation_at_each_level(perturbation, step, level):
    bench = Bench(ERM(), Objective(perturbation, level == "pixels", level == "clamped"))
    w, (images, labels) = parameters(bench.network), map(torch.cat, bench.data())
    bench.step()

    def loss(x):
        return head_loss(w, features(w, x) if level == "pixels" else x, labels)

    x = images.requires_grad_() if level == "pixels" else features(w, images)
    moved = x + step(*torch.autograd.grad(loss(x), x))
    mixed = 0.7 * loss(x) + 0.3 * loss(moved.relu() if level == "clamped" else moved)
    assert_weights(bench.network, descended(w, mixed))


@with_and_without_wfrm
def test_sam(rho):
    bench, w, images, labels = start(SAM(radius=0.2), rho)
    bench.step()
    up = gradient(losses(w, images, labels, rho).mean(), w)
    length = torch.cat([g.flatten() for g in up.values()]).norm()
    peak = {key: w[key] + 0.2 * up[key] / length for key in w}
    assert_weights(bench.network, descended(w, losses(peak, images, labels, rho).mean()))


@pytest.mark.parametrize(
    ("algorithm", "objective"),
    [
        (SAM(), Objective()),
        (ERM(), Objective(PGD(1.0), on_pixels=True)),
        (ERM(), Objective(WFRM(1.0))),
    ],
)
def test_extra_passes_leave_batch_statistics_as_erms(algorithm, objective):
    benches = [Bench(ERM(), kind="test_resnet"), Bench(algorithm, objective, kind="test_resnet")]
    before = deepcopy(dict(benches[0].network.named_buffers()))
    for bench in benches:
        bench.step()
    plain, other = (dict(bench.network.named_buffers()) for bench in benches)
    torch.testing.assert_close(other, plain)
    assert any(not torch.equal(before[key], plain[key]) for key in plain)


def test_sam_with_no_radius_is_erm_even_with_dropout():
    erm, sam = Bench(ERM(), dropout=0.5), Bench(SAM(radius=0), dropout=0.5)
    erm.step(), sam.step()
    assert_weights(sam.network, parameters(erm.network))


@with_and_without_wfrm
def test_groupdro_keeps_its_weights_between_steps(rho):
    bench, q = Bench(GroupDRO(step_size=3), Objective(rho and WFRM(rho))), torch.ones(3) / 3
    for step in range(2):
        w = parameters(bench.network)
        own = losses(w, *bench.data(step), rho)
        q = F.normalize(q * (3 * own.detach()).exp(), p=1, dim=0)
        bench.learner.optimiser.state.clear()
        bench.step(step)
        assert_weights(bench.network, descended(w, q @ own))


@with_and_without_wfrm
def test_vrex_switches_its_weight_and_forgets_its_momentum(rho):
    bench = Bench(VREx(penalty=40, switch_step=1), Objective(rho and WFRM(rho)))
    for step, weight in enumerate([1, 40]):
        w = parameters(bench.network)
        own = losses(w, *bench.data(step), rho)
        bench.step(step)
        loss = own.mean() + weight * (own - own.mean()).square().sum() / 3
        assert_weights(bench.network, descended(w, loss))


@with_and_without_wfrm
@pytest.mark.parametrize("warm", [True, False])
def test_ddaig(rho, warm):
    bench, w, images, labels = start(DDAIG(channels=4, warm_up_epochs=3 * warm), rho)
    judge, generator = parameters(bench.learner.judge), deepcopy(bench.learner.generator)
    bench.step()

    def changed():
        return [x + 0.3 * generator(x) for x in images]

    loss = losses(w, changed(), labels).mean() - losses(judge, changed(), DOMAINS).mean()
    expected = descended(dict(generator.named_parameters()), loss)
    assert_weights(bench.learner.generator, expected)
    generator.load_state_dict(expected)
    loss = losses(w, images, labels, rho).mean()
    if not warm:
        loss = (loss + losses(w, changed(), labels, rho).mean()) / 2
    assert_weights(bench.network, descended(w, loss))
    assert_weights(bench.learner.judge, descended(judge, losses(judge, images, DOMAINS).mean()))


@with_and_without_wfrm
def test_crossgrad(rho):
    bench, w, images, labels = start(CrossGrad(strength=500, clip=3e-5), rho)
    judge = parameters(bench.learner.judge)
    bench.step()

    def moved(weights, targets):
        z = ((torch.cat(images) - 0.5) / 0.25).requires_grad_()
        (up,) = torch.autograd.grad(losses(weights, (z / 4 + 0.5).chunk(3), targets).mean(), z)
        assert 0 < (up.abs() > 3e-5).double().mean() < 1
        return ((z.detach() + 500 * up.clamp(-3e-5, 3e-5)) / 4 + 0.5).chunk(3)

    loss = losses(w, images, labels, rho) + losses(w, moved(judge, DOMAINS), labels, rho)
    assert_weights(bench.network, descended(w, loss.mean() / 2))
    loss = losses(judge, images, DOMAINS) + losses(judge, moved(w, labels), DOMAINS)
    assert_weights(bench.learner.judge, descended(judge, loss.mean() / 2))


@with_and_without_wfrm
def test_reptile(rho):
    bench, w, images, labels = start(Reptile(outer_step=0.3), rho)
    bench.step()
    inner, velocity = w, dict.fromkeys(w, 0)
    for x, y in zip(images, labels, strict=True):
        down = gradient(losses(inner, [x], [y], rho).mean(), inner)
        velocity = {key: 0.9 * velocity[key] + down[key] for key in w}
        inner = {key: inner[key] - LR * velocity[key] for key in w}
    assert_weights(bench.network, {key: w[key] + 0.3 * (inner[key] - w[key]) for key in w})


def test_pretrained_changes_only_the_classifier():
    bench = Bench(Pretrained(), kind="test_resnet")
    before = deepcopy(bench.network.state_dict())
    bench.step()
    changed = {k for k, v in bench.network.state_dict().items() if not torch.equal(v, before[k])}
    assert changed == {"heads.0.weight", "heads.0.bias"}


def triplets(anchors, keys, labels, queue, queue_labels, margin):
    terms = []
    for a, p, n in product(range(len(anchors)), range(len(keys)), range(len(queue))):
        if a != p and labels[a] == labels[p] and queue_labels[n] not in (-1, labels[a]):
            near, far = ((anchors[a] - other).square().sum() for other in (keys[p], queue[n]))
            terms += [near - far + margin] if near < far < near + margin else []
    return terms


@with_and_without_wfrm
def test_eisnet(rho, monkeypatch):
    bench, _, images, labels = start(EISNet(unshuffled=0, queue=20, momentum=0.5, grey=1), rho)
    learner, puzzles = bench.learner, torch.arange(12) * 2
    monkeypatch.setattr(torch, "randint", lambda *_: puzzles)
    bench.step(1)  # Fills some of the queue, and leaves the momentum copy behind.
    learner.optimiser.state.clear()
    w = parameters(bench.network) | {k: v for k, v in parameters(learner).items() if k[0] in "je"}
    slow = {
        k[2:] if k[0] == "0" else f"embed{k[1:]}": v
        for k, v in parameters(learner.follower).items()
    }
    slow = {key: (slow[key] + w[key]).detach() / 2 for key in slow}
    queue, queue_labels = learner.queue.clone(), learner.queue_labels.clone()
    bench.step()

    def linear(weights, name, h):
        return h @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    images, labels = torch.cat(images), torch.cat(labels)
    keys = F.normalize(linear(slow, "embed", features(slow, images)))
    queue, queue_labels = torch.cat([queue[12:], keys]), torch.cat([queue_labels[12:], labels])
    grey = images.clone()
    luma = torch.tensor([0.2989, 0.587, 0.114], dtype=torch.float64)
    grey[..., :15, :15] = torch.einsum("bcij,c->bij", images, luma)[:, None, :15, :15]
    h = features(w, shuffle_tiles(grey, tile_orders()[puzzles]))
    terms = triplets(F.normalize(linear(w, "embed", h)), keys, labels, queue, queue_labels, 2)
    loss = head_loss(w, h, labels, rho) + 0.7 * F.cross_entropy(linear(w, "jigsaw", h), puzzles)
    expected = descended(w, loss + 0.5 * sum(terms) / len(terms))
    assert_weights(
        learner, {k if k[:2] in ("ji", "em") else f"network.{k}": v for k, v in expected.items()}
    )
    torch.testing.assert_close(learner.queue, queue)
    assert torch.equal(learner.queue_labels, queue_labels)


def test_eisnets_momentum_copy_evaluates_and_a_tenth_of_the_tiles_are_grey():
    bench, shown = Bench(EISNet(unshuffled=1), kind="test_resnet", batch_size=300, lr=1e-3), []
    before = deepcopy(dict(bench.learner.follower.named_buffers()))
    bench.network.register_forward_pre_hook(lambda _, images: shown.extend(images))
    bench.step()
    torch.testing.assert_close(dict(bench.learner.follower.named_buffers()), before)
    colourless = (
        (shown[0][:, 0] == shown[0][:, 1])[:, :15, :15].view(-1, 3, 5, 3, 5).all(dim=(2, 4))
    )
    assert colourless.double().mean().item() == pytest.approx(0.1, abs=0.02)
    assert colourless.all(dim=(1, 2)).sum() == 0


def test_eisnet_samples_no_more_negatives_than_asked():
    torch.manual_seed(0)
    anchors = F.normalize(torch.randn(2, 8, dtype=torch.float64))
    queue, queue_labels = F.normalize(torch.randn(30, 8, dtype=torch.float64)), torch.ones(30)
    arguments = anchors, anchors.flip(0), torch.zeros(2), queue, queue_labels
    loss = triplet_loss(*arguments, EISNet(negatives=1))
    terms = triplets(*arguments, 2)
    assert len(terms) > 10
    assert any(torch.isclose(loss, (a + b) / 2) for a, b in product(terms, terms))


def test_the_jigsaw_moves_whole_tiles_by_distant_orders():
    orders = tile_orders()
    assert orders[0].tolist() == list(range(9))
    distances = (orders[:, None] != orders).sum(dim=2) + 9 * torch.eye(31)
    assert distances.min() >= 7
    images = torch.rand(31, 3, 7, 7)
    shuffled = shuffle_tiles(images, orders)

    def tile(image, index):
        return image[:, 2 * (index // 3) :, 2 * (index % 3) :][:, :2, :2]

    for row, place in product(range(31), range(9)):
        assert torch.equal(tile(shuffled[row], place), tile(images[row], orders[row, place]))
    assert torch.equal(shuffled[..., 6], images[..., 6])


@pytest.mark.parametrize("ways", [(3, 3, 3), (2, 3, 4)])
def test_metaregs_gradient_matches_finite_differences(ways):
    bench, _, images, labels = start(MetaReg(inner_steps=2), ways=ways)
    learner, shared = bench.learner, ways[0] == ways[1]
    learner.psi.data.uniform_(0, 0.01)
    batch = Batch(torch.cat(images), torch.cat(labels), (0, 1, 2), (4, 4, 4))
    (actual,) = torch.autograd.grad(
        bench.algorithm.meta_loss(learner, batch.only([1]), batch.only([2])), learner.psi
    )

    def outer(psi):
        w, key = (
            parameters(learner.scout),
            "heads.1.weight" if shared else "extractor.body.7.weight",
        )
        for _ in range(2):
            loss = head_loss(w, features(w, images[1]), labels[1], head=1)
            w[key] = descended(w, loss + (psi * w[key].abs()).sum())[key]
        return head_loss(w, features(w, images[2]), labels[2], head=1 if shared else 2).item()

    direction, psi = torch.randn_like(learner.psi), learner.psi.detach()
    expected = (outer(psi + 1e-7 * direction) - outer(psi - 1e-7 * direction)) / 2e-7
    assert (actual * direction).sum().item() == pytest.approx(expected, rel=1e-4)


@with_and_without_wfrm
def test_metareg_learns_its_penalty_and_then_trains_a_fresh_network_under_it(rho):
    bench, w, images, labels = start(MetaReg(penalty_lr=0.1), rho)
    assert bench.trainer.training.steps == range(-5, 10)
    bench.trainer.step(-1, *bench.trainer.batches.draw(14))
    psi = bench.learner.psi.detach().clone()
    assert psi.min() == 0 < psi.max()
    bench.step()
    loss = losses(w, images, labels, rho).mean() + (psi * w["heads.0.weight"].abs()).sum()
    assert_weights(bench.network, descended(w, loss))
    assert torch.equal(bench.learner.psi, psi)
