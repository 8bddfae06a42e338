"""What `fit` says of a support set: its groups, its held-out accuracy and its doubtful labels."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.fewshot.fitting import tuning
from fsl_wfrm.model.estimate import Estimate
from tests.helpers import picture, scene, shared, write_scenes

NOISE = [picture(label, 0) for label in range(30)]


@pytest.mark.parametrize(("right", "total"), [(0, 5), (5, 5), (17, 25), (1, 400)])
@pytest.mark.parametrize("copies", [1, 6])
def test_the_interval_is_scipys_for_as_many_trials_as_groups(right, total, copies):
    groups = np.arange(total).repeat(copies)
    expected = binomtest(right, total).proportion_ci(method="wilson")
    interval = Estimate.of(groups < right, groups).interval
    assert interval == pytest.approx([100 * end for end in expected], abs=0.01)
    twice = np.arange(2 * total).repeat(copies)
    assert Estimate.of(twice < 2 * right, twice, held_out=True).interval == pytest.approx(interval)


@pytest.mark.parametrize("method", ["instant", "protonet"])
def test_meaningless_labels_score_at_chance_even_with_near_copies(method, tiny):
    images = [scene(number, copy) for number in range(20) for copy in range(3)]
    labels = np.repeat(list("abcd") * 5, 3)
    classifier = tiny(method=method, calibrate=True)
    held_out = classifier.fit(images, labels).held_out_
    assert (held_out["images"], held_out["groups"]) == (60, 20)
    assert held_out["interval"][0] < 25 < held_out["interval"][1]
    assert classifier.suspects_ == []
    new = [scene(number) for number in range(100, 140)]
    assert (classifier.score_samples(new) < 0.05).mean() < 0.2
    assert classifier.fit(images, labels, groups="none").held_out_["groups"] == 60


def test_one_object_in_both_classes_is_held_out_of_both(tiny):
    def board(number, is_marked):
        pixels = np.array(scene(number))
        pixels[:12, :12] = 255 * is_marked
        return pixels

    def boards(numbers):
        return [board(n, mark) for n in numbers for mark in (0, 1)], [0, 1] * len(numbers)

    classifier = tiny(method="instant").fit(*boards(range(10)))
    assert classifier.held_out_["groups"] == 10
    true = 100 * classifier.score(*boards(range(100, 140)))
    assert classifier.held_out_["accuracy"] == pytest.approx(true, abs=12)


def test_groups_are_given_by_a_list_by_folders_or_in_python(cli, tiny, tmp_path):
    flat, nested = write_scenes(tmp_path / "flat", objects=6), tmp_path / "nested"
    paths = sorted(flat.glob("*/*"))
    labels, groups = [p.parent.name for p in paths], [f"lot{int(p.name[0]) // 2}" for p in paths]
    rows = ["group,path,label"]
    for path, label, group in zip(paths, labels, groups, strict=True):
        (nested / label / group).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, nested / label / group)
        rows.append(f"{group},{label}/{path.name},{label}")
    (flat / "list.csv").write_text("\n".join(rows))

    classifier = tiny(method="instant")
    expected = classifier.fit(paths, labels, groups=groups).held_out_
    assert (expected["images"], expected["groups"]) == (12, 3)
    flags = ["--out", tmp_path / "m", "--backbone", classifier.backbone, "--image-size", 32]
    for source in ([flat / "list.csv"], [nested, "--groups", "folders"]):
        assert cli("fit", *source, *flags, "--format", "json").json()["held_out"] == expected
    assert FewShotClassifier.load(tmp_path / "m").held_out_ == expected
    assert classifier.fit(nested).held_out_["groups"] == 12
    with pytest.raises(InputError, match="12 images but 11 groups"):
        classifier.fit(paths, labels, groups=groups[1:])


def test_one_object_a_class_gives_no_estimate_and_no_calibration(tiny, tmp_path):
    classifier = tiny(method="auto").fit(write_scenes(tmp_path, objects=1, copies=5))
    assert classifier.held_out_ is None
    with pytest.raises(InputError, match="not calibrated"):
        classifier.score_samples([scene(9)])


def test_validation_scores_each_image_once_with_a_model_that_never_saw_it(tiny, monkeypatch):
    sizes, fine_tune = [], tuning.fine_tune
    monkeypatch.setattr(
        tuning, "fine_tune", lambda *a, **k: sizes.append(len(a[2])) or fine_tune(*a, **k)
    )
    labels = [0] * 6 + [1] * 4 + [2]
    images = [picture(label, index, noise=20) for index, label in enumerate(labels)]
    held_out = tiny(calibrate=True).fit(images, labels, groups="none").held_out_
    assert (held_out["accuracy"], held_out["images"], sizes) == (100, 10, [9] * 5 + [11])


def test_identical_images_under_two_labels_are_reported(tiny, caplog):
    tiny(method="instant").fit([*NOISE[:4], NOISE[0]], list("aabbc"))
    assert 'different labels: image 0 ("a"), image 4 ("c")' in caplog.text


@pytest.mark.weights
def test_a_real_mislabelled_photograph_is_found_beside_its_copy(flowers, tiny):
    classifier = tiny(method="auto", backbone="dinov2-small", image_size=112)
    paths = [path for paths in flowers.values() for path in paths[:6]]
    labels = [path.parent.name for path in paths]
    assert classifier.fit(paths, labels).suspects_ == []
    mirrored = np.asarray(Image.open(paths[0]))[:, ::-1]
    suspects = classifier.fit(
        [*paths, mirrored], ["sunflowers", *labels[1:], "sunflowers"]
    ).suspects_
    assert {(s["position"], s["label"], s["looks_like"]) for s in suspects} == {
        (position, "sunflowers", "daisy") for position in (0, 30)
    }


@pytest.mark.weights
def test_real_boards_get_an_accuracy_that_holds(tiny, tmp_path):
    shutil.unpack_archive(shared("data/pcb.zip"), tmp_path)
    paths = sorted(tmp_path.glob("pcb/*/*"), key=lambda path: path.name)
    labels = [path.parent.name for path in paths]
    classifier = tiny(method="auto", backbone="dinov2-small", image_size=112)
    held_out = classifier.fit(paths[:24], labels[:24]).held_out_
    low, high = held_out["interval"]
    assert held_out["groups"] == 12
    assert low < 100 * classifier.score(paths[24::3], labels[24::3]) < high
