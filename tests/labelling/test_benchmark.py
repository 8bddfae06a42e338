"""The benchmark of accuracy against labels."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import label
from tests.helpers import ROOT, write_classes


def test_its_max_herding_makes_the_picks_that_were_worked_out_from_the_formula():
    angles = torch.tensor([0.0, 10, 25, 80, 90, 180]).deg2rad()
    assert label.max_herding(torch.stack([angles.cos(), angles.sin()], dim=1), 3) == [2, 4, 5]


@given(st.integers(0, 1000), st.booleans())
def test_no_object_is_in_both_the_pool_and_the_test(seed, is_skewed):
    labels, objects = torch.arange(12 * 32) // 32, torch.arange(12 * 32) // 4
    pool, test = label.split(labels, objects, is_skewed, seed)
    assert not torch.isin(objects[pool], objects[test]).any()
    assert labels[test].unique(return_counts=True)[1].tolist() == [8] * 10
    counts = labels[pool].unique(return_counts=True)[1]
    assert (len(counts), counts.max(), counts.min()) == (10, 24, 3 if is_skewed else 24)


def test_suggested_labels_beat_random_ones_on_clear_classes(tiny_backbone, tmp_path, monkeypatch):
    folder = write_classes(tmp_path / "toy", dict.fromkeys("abcdefghij", 12), noise=30)
    monkeypatch.setattr(label, "BUDGETS", (10, 20))
    monkeypatch.setattr(label, "gains", lambda scores: "")  # It needs 50 labels.
    tiny = "--backbone", str(tiny_backbone), "--image-size", "32"
    label.main([str(folder), "--out", str(tmp_path), "--draws", "2", *tiny])
    scores = json.loads((tmp_path / "label.json").read_text())
    ours, random = (
        label.over_sets(scores, "even", way)[:, 0] for way in (label.OURS, label.RANDOM)
    )
    assert ours.mean() > random.mean() + 10


def test_the_manuals_tables_are_those_of_the_kept_scores():
    scores = json.loads((label.SCORES / "label.json").read_text())
    text = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert label.accuracies(scores) in text
    assert label.gains(scores) in text
