"""The rule for what to label, on features whose structure is known."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm.fewshot.labelling.choosing import choose
from fsl_wfrm.fewshot.labelling.sketch import sketch


def clumps(sizes, noise=0.6, width=64, seed=0):
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), width, generator=random)
    scatter = noise * torch.randn(len(labels), width, generator=random)
    return F.normalize(centres[labels] + scatter), labels


def test_the_first_picks_find_every_class_and_the_commonest_first():
    features, labels = clumps([10, 80, 20, 40])
    assert labels[choose(features, [64], 4)].tolist() == [1, 3, 2, 0]


def test_each_pick_adds_the_most_cover():
    """Against the definition, tried for every candidate."""
    features, _ = clumps([7, 9, 5], noise=1.5)
    unit = F.normalize(features - features.mean(dim=0))
    likeness = (-torch.cdist(unit, unit).square()).exp()
    known = [3]
    for pick in choose(features, [64], 5, labelled=torch.tensor(known)):
        covers = torch.stack([likeness[[*known, row]].amax(0).sum() for row in range(21)])
        assert covers[pick] == pytest.approx(float(covers.max()), abs=1e-4)
        known.append(pick)


def test_a_rare_class_is_found_in_a_pool_too_large_to_compare_whole():
    features, labels = clumps([2000, 2000, 1000, 40])
    common = torch.arange(0, 5000, 450)[:11]
    assert 3 in labels[choose(features, [64], 4, labelled=common)]


def test_doubt_comes_before_size():
    features, labels = clumps([30, 15, 15])
    ahead = torch.tensor([9.0, 9.0, 0.1])[labels]
    logits = torch.stack([ahead, torch.zeros(60)], dim=1)
    assert labels[choose(features, [64], 1)].tolist() == [0]
    assert labels[choose(features, [64], 1, logits=logits)].tolist() == [2]


def test_near_copies_wait_until_nothing_else_is_left():
    """A burst whose frames differ in all but their layout, among images that are all different."""
    random = torch.Generator().manual_seed(0)
    taps = torch.randn(30, 5, 64, generator=random)
    taps[:10, 3] = taps[0, 3] + 0.2 * taps[:10, 3]
    taps[:10, 0] += 2 * taps[0, 0].clone()  # So that coverage alone would start with them.
    features = F.normalize(taps, dim=2).flatten(1)
    order = choose(features, [64] * 5, 30, labelled=torch.tensor([5]))
    assert sorted(order[:20]) == list(range(10, 30))
    assert len(order) == 29


@given(st.lists(st.sampled_from("olx"), min_size=1, max_size=12), st.integers(1, 15), st.booleans())
def test_picks_are_distinct_candidates_and_a_longer_list_starts_the_same(roles, count, alike):
    features, _ = clumps([len(roles)], noise=0 if alike else 1)
    rows = {r: torch.tensor([i for i, own in enumerate(roles) if own == r]).long() for r in "ol"}
    picks, more = (
        choose(features, [64], wanted, labelled=rows["l"], candidates=rows["o"])
        for wanted in (count, 20)
    )
    assert sorted(more) == rows["o"].tolist()
    assert picks == more[:count]


def test_more_picks_than_one_shortlist_gives():
    features, _ = clumps([600, 600], width=8)
    assert len(set(choose(features, [8], 250))) == 250


def test_sketches_keep_cosines_and_narrow_taps_whole():
    wide, _ = clumps([20, 20], noise=1, width=6000)
    narrow, _ = clumps([20, 20], width=384)
    short = sketch(torch.cat([narrow, wide], dim=1), [384, 6000])
    torch.testing.assert_close(short[:, :384], narrow)
    errors = short[:, 384:] @ short[:, 384:].T - wide @ wide.T
    assert short.shape == (40, 384 + 512)
    assert errors.abs().mean() < 0.05
