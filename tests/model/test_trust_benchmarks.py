"""The benchmarks of `fit`'s figures, on a few real images and a tiny backbone."""

import pytest
import torch

from benchmarks import auto, explain, support_sets, trust
from fsl_wfrm.episodes.convert import convert
from tests.helpers import shared, write_classes


def rows_of(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setitem(
        support_sets.SOURCES, "omniglot", (*support_sets.SOURCES["omniglot"][:2], 2, 14)
    )
    monkeypatch.setitem(support_sets.SOURCES, "flowers", ("flowers", "flowers", 2, 14))
    data = shared("data/flowers.zip").parent
    return [str(data), "--out", str(tmp_path), "--image-size", "48", "--draws", "1"]


def test_a_draw_keeps_objects_whole_across_classes():
    labels, groups = torch.arange(20) % 2, torch.arange(20) // 4
    images = support_sets.ImageSet([], None, labels, groups, None, [])
    for seed in range(5):
        rows, rest = support_sets.draw(images, 3, seed, way=None)
        assert (len(rows), len(rest), len(groups[rows].unique())) == (12, 8, 3)


def test_copies_flatter_only_an_estimate_without_groups(flags, tiny_backbone, capsys):
    trust.main(["copies", *flags, "--backbones", str(tiny_backbone), "--sets", "flowers+copies"])
    flattered, _, printed, *_ = map(float, rows_of(capsys.readouterr().out)[0][2:])
    assert flattered > printed


def test_characters_and_flowers_reject_each_other(flags, tiny_backbone, capsys):
    trust.main(
        ["reject", *flags, "--backbones", str(tiny_backbone), "--sets", "omniglot", "flowers"]
    )
    _, labels, known, foreign, *_ = rows_of(capsys.readouterr().out)[-1]
    assert (labels, float(known) + 25 < float(foreign)) == ("All", True)


def test_auto_resumes(flags, tiny_backbone, capsys, monkeypatch):
    flags += ["--backbone", str(tiny_backbone), "--sets", "flowers", "--shot", "2"]
    auto.main(flags)
    ((_, instant, chosen, _, kept),) = rows_of(table := capsys.readouterr().out)
    assert (chosen, kept) == (instant, "0 of 1")  # Four groups cannot show a gain.
    monkeypatch.delattr(auto, "trial")
    auto.main(flags)
    assert capsys.readouterr().out == table


def test_explain(tiny_backbone, tmp_path, capsys):
    images = write_classes(tmp_path / "clean", dict.fromkeys("abcdefgh", 20), noise=10)
    store = convert(images, tmp_path / "clean.h5")
    explain.main([str(store), "--backbones", str(tiny_backbone), "--image-size", "64"])
    ((_, images, *drops),) = rows_of(capsys.readouterr().out)
    own, random, _ = (float(cell.split()[0]) for cell in drops)
    assert images == "20"
    assert own > random
