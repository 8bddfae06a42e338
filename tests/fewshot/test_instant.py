import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model

from benchmarks import instant as benchmark
from fsl_wfrm import DivergenceError, FewShotClassifier, InputError, evaluate
from fsl_wfrm.fewshot.evaluation import episodes as scoring
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods import instant
from fsl_wfrm.fewshot.methods.instant import Instant, instant_taps, require_room_to_solve
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.fewshot.methods.schedule import Schedule
from fsl_wfrm.images.labelled import read_labelled
from tests.backbones.families import FAMILIES, save_family
from tests.backbones.test_generic import run_onnx
from tests.helpers import DATA, picture, shared

WIDTHS = [40, 8, 8, 30, 30]
LABELS = [0, 1, 2] * 4
IMAGES = [picture(label, index, noise=40) for index, label in enumerate(LABELS)]
QUERIES = [picture(label, 100 + index, noise=40) for index, label in enumerate(LABELS)]


def taps_of(labels, seed=0, signals=(0.6,) * 5):
    """Noisy unit taps, whose class means depend on the labels alone."""
    noise, means, taps = np.random.RandomState([1, seed]), np.random.RandomState(0), []
    for width, signal in zip(WIDTHS, signals, strict=True):
        tap = signal * means.normal(size=(99, width))[labels] + noise.normal(
            size=(len(labels), width)
        )
        taps.append(F.normalize(torch.tensor(tap)))
    return torch.cat(taps, dim=1)


def solved(features, labels, identities=None, groups=None, **options):
    return Instant(**options).fit(features, WIDTHS, torch.as_tensor(labels), groups, identities)


def prior_of(features, labels):
    crowding = instant._crowding(features[:, : WIDTHS[0]], torch.as_tensor(labels))
    return Instant().prior(crowding, len(labels))


def test_the_taps_lie_at_the_documented_depths():
    assert [tuple(tap) for tap in instant_taps(12)] == [
        ("feature", 0), ("token", 4), ("mean", 6), ("layout", 8), ("layout", 12),
    ]  # fmt: skip


@settings(max_examples=20)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(0, 2**31))
def test_the_logits_equal_refitting_with_and_without_each_image(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    features = taps_of(labels, seed)
    solution, ridge = solved(features, labels), prior_of(features, labels)[1]
    scaled, one_hot = (features * solution.scales).numpy(), np.eye(len(sizes))[labels]
    taps = np.split(scaled, np.cumsum(WIDTHS)[:-1], axis=1)
    np.testing.assert_allclose([tap.var(axis=0, ddof=1).sum() for tap in taps], solution.shares)

    centred, tau = scaled - scaled.mean(axis=0), 0
    if max(sizes) > 1:
        kernel, same = centred @ centred.T, labels[:, None] == labels
        signal = max(
            kernel[same ^ np.eye(len(labels), dtype=bool)].mean() - kernel[~same].mean(), 1e-3
        )
        tau = 0.75 * (max(float(solution.shares.sum()) - signal, 0) + ridge) / signal

    def logits(seen):
        model = linear_model.Ridge(alpha=ridge).fit(scaled[seen], one_hot[seen])
        counts = one_hot[seen].sum(axis=0)
        return 12 * model.predict(scaled) * (1 + tau / counts) / (1 + tau / np.mean(sizes))

    everything = np.arange(len(labels))
    np.testing.assert_allclose(solution.readout().logits(features), logits(everything), atol=1e-6)
    rows, held_out = solution.held_out()
    assert rows.tolist() == [row for row in everything if sizes[labels[row]] > 1]
    for row, ours in zip(rows.tolist(), held_out, strict=True):
        np.testing.assert_allclose(ours, logits(everything != row)[row], atol=1e-6)


def test_a_non_finite_feature_is_an_error():
    features = taps_of(np.array(LABELS))
    features[3, 2] = torch.inf
    with pytest.raises(DivergenceError, match="not finite"):
        solved(features, LABELS)


def test_copies_count_once_and_a_class_that_they_empty_cannot_win():
    labels = np.arange(9) % 3
    features, identities = taps_of(labels), torch.tensor([*range(9), 0, 0, 4])
    plain, copied = (
        solved(features, labels),
        solved(features[identities], labels[identities], identities),
    )
    torch.testing.assert_close(copied.readout().weight, plain.readout().weight)
    torch.testing.assert_close(copied.held_out(), plain.held_out())

    identities = torch.tensor([*range(9), 0])
    rows, logits = solved(features[identities], [*labels, 3], identities).held_out()
    assert rows.tolist() == list(range(9))
    assert (~logits.isfinite()).nonzero().tolist() == [[0, 3]]


def test_near_copies_are_no_evidence_and_leave_with_their_group():
    """Only the fourth tap tells copies of one object from others, and no tap knows the classes."""
    groups = torch.arange(16).repeat_interleave(4)
    labels, features = groups % 2, taps_of(groups.numpy(), signals=(0, 0, 0, 5, 0))
    plain, grouped = solved(features, labels), solved(features, labels, groups=groups)
    first = solved(features[::4], labels[::4])
    torch.testing.assert_close(grouped.shares, first.shares)
    scores = [(s.held_out()[1].argmax(dim=1) == labels).float().mean() for s in (plain, grouped)]
    assert scores[0] > scores[1] + 0.15


def test_copies_of_an_object_count_for_less_than_other_objects_and_for_more_than_nothing():
    labels, groups = torch.tensor([0] * 3 + [1] * 9), torch.tensor([0, 1, 2, *[3, 4, 5] * 3])
    features = taps_of(np.array([0, 0, 0, 1, 1, 1]))[groups] + 0.1 * taps_of(labels.numpy(), 1)
    solution = solved(features, labels, groups=groups, familiar_ridge=0.3)
    few, copied = solution.labels.bincount(solution.worths)
    assert few == 3 < copied < 6


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2], [0, 0, 1], [0, 1] * 3, [0, 1] * 100])
@pytest.mark.parametrize("identical", [False, True])
def test_degenerate_support_sets_give_finite_answers(labels, identical):
    features = taps_of(labels).float()
    support = features[:1].expand_as(features) if identical else features
    solution = solved(support, labels)
    assert solution.readout().logits(features).isfinite().all()
    assert solution.held_out()[1].isfinite().all()


@pytest.mark.parametrize("limit", [500, 40])
def test_the_evidence_finds_the_tap_that_knows_the_classes(limit, monkeypatch):
    monkeypatch.setattr(instant, "_EVIDENCE_IMAGES", limit)
    labels, signals = np.repeat(range(4), 20), (0, 0, 0, 1.5, 0)
    features = taps_of(labels, signals=signals)
    solution, prior = solved(features, labels), prior_of(features, labels)[0]
    assert (prior.argmax(), solution.shares.argmax()) == (0, 3)


def test_a_large_class_does_not_swallow_the_small_ones():
    labels, truth = np.repeat(range(4), [1, 2, 3, 30]), np.repeat(range(4), 100)
    support, queries = taps_of(labels), taps_of(truth, seed=1)
    plain, ours = (
        np.mean(
            solved(support, labels, **options).readout().logits(queries).argmax(1).numpy() == truth
        )
        for options in ({"rebalance": 0}, {})
    )
    assert ours > plain + 0.15


def test_bad_settings_and_too_little_memory_are_refused():
    with pytest.raises(InputError, match="closed form"):
        replace(METHODS["instant"], schedule=Schedule(steps=3))
    with pytest.raises(InputError, match="each of the 5 taps"):
        Instant(familiar=(1.0,))
    require_room_to_solve(10_000, 100, 13_824, 1_200_000_000)
    with pytest.raises(InputError, match="--max-memory"):
        require_room_to_solve(10_000, 100, 13_824, 900_000_000)


@pytest.fixture
def scores(toy_store, tiny_backbone):
    def run(methods):
        options = {"backbone": tiny_backbone, "image_size": 32, "way": 3, "shot": 2, "query": 3}
        found = evaluate(toy_store, methods, 12, precision="fp32", **options).scores
        return {score.key: score.correct for score in found}

    return run


def test_frozen_methods_share_one_pass_and_a_full_cache_changes_no_score(scores, monkeypatch):
    apart, encode, seen = scores("protonet") | scores("instant"), FrozenPass.encode, []

    def spy(self, images):
        seen.extend(image.numpy().tobytes() for image in images)
        return encode(self, images)

    monkeypatch.setattr(FrozenPass, "encode", spy)
    assert scores("protonet,instant") == apart
    once = len(seen)
    assert once == len(set(seen))

    held, score = [], scoring.Scorer._score
    monkeypatch.setattr(scoring, "_CACHE_BYTES", 10 * 4 * 36 * 32)
    monkeypatch.setattr(
        scoring.Scorer, "_score", lambda s, *a: held.append(len(s._features)) or score(s, *a)
    )
    assert scores("protonet,instant") == apart
    assert (max(held), len(seen) > 2 * once) == (10, True)


def test_the_benchmark_gives_evaluates_scores_and_resumes(
    scores, toy_store, tiny_backbone, tmp_path, capsys, monkeypatch
):
    flags = f"--image-size 32 --way 3 --shots 2 --query 3 --episodes 12 --backbone {tiny_backbone}"
    arguments = [str(toy_store), "--out", str(tmp_path), *flags.split()]
    expected = [100 * np.mean(list(scores(name).values())) / 3 for name in benchmark.PAIR]
    benchmark.main([*arguments, "--encode-only"])
    monkeypatch.setattr(FrozenPass, "encode", None)
    benchmark.main(arguments)
    cells = capsys.readouterr().out.splitlines()[2].split("|")
    assert [float(cell) for cell in cells[2:4]] == pytest.approx(expected, abs=0.051)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_of_backbone_fits_and_reloads(name, tmp_path):
    save_family(name, tmp_path / name)
    classifier = FewShotClassifier("instant", backbone=tmp_path / name, image_size=32)
    classifier.fit(IMAGES, LABELS).save(tmp_path / "m")
    assert classifier.score(QUERIES, LABELS) > 0.8
    reloaded = FewShotClassifier.load(tmp_path / "m").predict_proba(QUERIES)
    assert np.array_equal(reloaded, classifier.predict_proba(QUERIES))


def test_queries_never_affect_each_other_here_or_in_onnx(tiny, tmp_path):
    classifier = tiny(method="instant").fit(IMAGES, LABELS)
    alone = np.concatenate([classifier.predict_proba(image) for image in QUERIES])
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), alone, atol=1e-5)
    np.testing.assert_allclose(run_onnx(classifier, tmp_path / "m.onnx", QUERIES), alone, atol=1e-4)


def test_a_stored_model_gives_its_stored_probabilities():
    classifier = FewShotClassifier.load(DATA / "v5/instant.safetensors")
    expected = np.loadtxt(DATA / "v5/instant.txt")
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected, atol=1e-4)


@pytest.mark.weights
def test_at_one_shot_it_gains_on_a_real_alphabet_and_holds_on_real_birds(tmp_path):
    with zipfile.ZipFile(shared("data/omniglot.zip")) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if "/Greek/" in name])
    gains = []
    for source in (next(tmp_path.rglob("Greek")), shared("data/cu_birds.zip")):
        classes = list(read_labelled(source).by_class().values())[:6]
        support, queries = [c[0] for c in classes], [f for c in classes for f in c[1:7]]
        protonet, ours = (
            FewShotClassifier(method, image_size=112)
            .fit(support, range(6))
            .score(queries, np.repeat(range(6), 6))
            for method in ("protonet", "instant")
        )
        gains.append(ours - protonet)
    assert gains[0] > 0.05
    assert gains[1] > -0.03
