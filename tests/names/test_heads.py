"""The closed forms, against figures and algebra that owe nothing to their code."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fsl_wfrm.parts import GDA, Instant, InstantWithNames, TipAdapter, ZeroShot

WAY, WIDTHS = 4, [12, 9]


def at(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float64).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def toy_logits(head, support=(0, 20, 70, 90), labels=(0, 0, 1, 1)):
    return head.fit(at(*support), torch.tensor(labels), at(30, 60)).logits(at(50))[0]


def test_the_rivals_give_the_logits_of_their_formulas():
    zero_shot = toy_logits(ZeroShot())
    assert zero_shot.tolist() == pytest.approx([93.969, 98.481], abs=5e-4)
    assert toy_logits(TipAdapter(1, 5.5)).tolist() == pytest.approx([94.588, 99.475], abs=5e-4)
    scores = (toy_logits(GDA(alpha=10)) - zero_shot) / 10
    assert scores.tolist() == pytest.approx([7.8334, 9.4590], abs=5e-5)


def test_gda_learns_from_one_image_a_class():
    assert toy_logits(ZeroShot()).argmax() == 1
    assert toy_logits(GDA(alpha=100), support=(55, 140), labels=(0, 1)).argmax() == 0


def task(shots, seed=0, copies=1):
    """Two taps of images, in groups of near-copies, and names that lie near their classes."""
    torch.manual_seed(seed)
    centres = torch.randn(WAY, sum(WIDTHS), dtype=torch.float64)
    labels = torch.arange(WAY).repeat_interleave(shots)
    objects = centres[labels] + 1.2 * torch.randn(len(labels), sum(WIDTHS))
    groups = torch.arange(len(labels)).repeat_interleave(copies)
    rows = objects[groups] + 0.1 * torch.randn(len(groups), sum(WIDTHS))
    features = torch.cat([F.normalize(tap) for tap in rows.split(WIDTHS, dim=1)], dim=1)
    return features, labels[groups], groups, 0.2 * F.normalize(centres[:, : WIDTHS[0]])


def solved(features, labels, groups, names):
    head = InstantWithNames()
    return head.with_names(head.fit(features, WIDTHS, labels, groups), features, names)


def gaussian_process(solution, features, labels, names, seen, objects):
    """The trust and every row's scores, from dense matrices of the `seen` rows alone."""
    scaled = features * solution.scales
    kernel = scaled @ scaled.T + 1e5  # A large constant frees the intercept.
    noise = solution.regression._penalty * torch.eye(int(seen.sum()))
    inverse = torch.linalg.inv(kernel[seen][:, seen] + noise)
    cosines = features[:, : WIDTHS[0]] @ (names - names.mean(dim=0)).T
    y, z = F.one_hot(labels, WAY).double()[seen], cosines[seen]
    products = torch.stack([(a.T @ inverse @ b).trace() for a, b in ((y, y), (z, y), (z, z))])
    trust, _ = solution.head.weigh(products[None], torch.tensor([objects]), WAY)
    return float(trust), trust * cosines + kernel[:, seen] @ inverse @ (y - trust * z)


@pytest.mark.parametrize("shots", [1, 3, 8])  # The last has more rows than columns.
def test_the_readout_is_a_gaussian_process_whose_mean_is_the_names(shots):
    features, labels, groups, names = task(shots)
    solution = solved(features, labels, groups, names)
    trust, scores = gaussian_process(solution, features, labels, names, labels >= 0, len(labels))
    assert solution.trust == pytest.approx(trust, rel=1e-4)
    assert trust > 1
    logits = solution.readout().logits(features)
    torch.testing.assert_close(logits, solution.gains * scores, rtol=1e-3, atol=1e-3)


def test_a_held_out_group_has_no_say_even_in_the_trust():
    features, labels, groups, names = task(shots=2, copies=3)
    solution = replace(solved(features, labels, groups, names), shrinkage=0.0)
    rows, logits = solution.held_out()
    assert rows.tolist() == list(range(len(labels)))
    for group in groups.unique():
        _, scores = gaussian_process(solution, features, labels, names, groups != group, 7)
        own = groups == group
        torch.testing.assert_close(logits[own], solution.gains * scores[own], rtol=1e-3, atol=1e-3)


def test_what_the_names_add_to_held_out_logits_favours_no_images_own_class():
    features, labels, groups, names = task(shots=2)
    solution = solved(features, labels, groups, names)
    plain = Instant().fit(features, WIDTHS, labels, groups)
    assert plain.shrinkage > 0.5
    added = solution.held_out()[1] - plain.held_out()[1]
    torch.testing.assert_close(added.sum(dim=1), torch.zeros(len(labels)).double())


@pytest.mark.parametrize("shots", [1, 4])
def test_wrong_names_are_not_trusted(shots):
    features, labels, groups, names = task(shots)
    right, wrong = (solved(features, labels, groups, own) for own in (names, names.roll(1, 0)))
    assert (right.is_helped(), wrong.is_helped()) == (True, False)
    assert wrong.trust < right.trust / 20


def test_names_that_are_all_alike_leave_instant_as_it_is():
    features, labels, groups, names = task(shots=3)
    solution = solved(features, labels, groups, names[:1].expand(WAY, -1))
    plain = Instant().fit(features, WIDTHS, labels).readout()
    torch.testing.assert_close(solution.readout().logits(features), plain.logits(features))
    assert not solution.is_helped()
