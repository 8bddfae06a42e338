import csv
import io
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from fsl_wfrm import DGModel, FewShotClassifier, InputError
from fsl_wfrm.cli import main
from fsl_wfrm.model.scorecard import Scorecard, calibration_error, reliability
from tests.cli.test_fit import Page
from tests.helpers import DATA, picture, scene, write_classes, write_scenes

NAMES = ["cat", "dog", "élan"]
DG_MODEL = DATA / "v2/run/models/b/erm+wfrm/seed0.safetensors"


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Images of the toy model's classes, many of which it gets wrong."""
    return write_classes(tmp_path_factory.mktemp("test"), dict.fromkeys(NAMES, 15), noise=400)


def test_the_figures_are_scikit_learns(cli, toy_model, noisy):
    paths, classifier = sorted(noisy.glob("*/*")), FewShotClassifier.load(toy_model)
    truth, guesses = [path.parent.name for path in paths], classifier.predict(paths)
    scores = cli("score", toy_model, noisy, "--format", "json").json()
    assert 30 < scores["accuracy"] < 95
    assert scores["accuracy"] == pytest.approx(100 * metrics.accuracy_score(truth, guesses))
    assert scores["accuracy"] == pytest.approx(100 * classifier.score(noisy))
    assert scores["accuracy_interval"][0] < scores["accuracy"] < scores["accuracy_interval"][1]
    assert scores["confusion"] == metrics.confusion_matrix(truth, guesses).tolist()
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(truth, guesses)
    assert scores["classes"] == [
        pytest.approx({"label": name, "images": 15, "precision": 100 * p, "recall": 100 * r})
        for name, p, r in zip(NAMES, precisions, recalls, strict=True)
    ]
    confidence = classifier.predict_proba(paths).max(axis=1)
    gaps, _ = np.histogram(confidence, 10, (0, 1), weights=confidence - (guesses == truth))
    assert scores["calibration_error"] == pytest.approx(np.abs(gaps).sum() / 45, abs=1e-5)

    rows = list(csv.DictReader(io.StringIO(cli("score", toy_model, noisy, "--format", "csv").out)))
    assert [[int(row[f"taken_for_{n}"]) for n in NAMES] for row in rows] == scores["confusion"]
    assert f"Accuracy: {scores['accuracy']:.1f}%" in cli("score", toy_model, noisy).out


def test_certainty_falls_in_the_last_bin():
    bins = reliability([1.0, 0.9, 0.5, 0.55], [True, False, True, True])
    assert bins[:, 0].tolist() == [0, 0, 0, 0, 0, 2, 0, 0, 0, 2]
    assert calibration_error(bins) == pytest.approx((0.9 + 0.95) / 4)


def test_a_zip_and_a_list_score_as_their_folder_does(cli, toy_model, noisy, tmp_path):
    lines = [f"{path},{path.parent.name}" for path in noisy.glob("*/*")]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *lines]), encoding="utf-8")
    sources = noisy, shutil.make_archive(tmp_path / "all", "zip", noisy), tmp_path / "list.csv"
    assert len({cli("score", toy_model, source).out for source in sources}) == 1


def test_an_unreadable_image_shifts_no_label(cli, toy_model, noisy, tmp_path):
    images = shutil.copytree(noisy, tmp_path / "images")
    (images / "cat/0.jpg").write_text("oops")
    cli("score", toy_model, images).assert_refused("cat/0.jpg")
    skipped = cli("score", toy_model, images, "--skip-unreadable")
    assert skipped.out == cli("score", toy_model, noisy).out


def test_support_images_and_their_near_copies_are_left_out(cli, tiny, tmp_path):
    support = write_scenes(tmp_path / "support", objects=3)
    tiny(method="instant").fit(support).save(model := tmp_path / "m")
    images = write_scenes(tmp_path / "test", objects=4, first=10)
    clean = cli("score", model, images, "--format", "json")
    assert "Left out" not in clean.err

    shutil.copy(support / "a/0_0.png", images / "a/renamed.png")
    mirrored = Image.open(support / "b/1_0.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    mirrored.resize((90, 90)).save(images / "b/again.jpg", quality=70)
    result = cli("score", model, images, "--format", "json")
    assert result.json() == clean.json() | {"in_support_set": 1, "near_copies": 1}
    assert all(name in result.err for name in ("renamed.png", "again.jpg"))
    assert cli("score", model, images, "--groups", "none", "--format", "json").json()["images"] == 9
    cli("score", model, support).assert_refused("learned from all 6")


def test_copies_do_not_narrow_the_interval(cli, tiny, tmp_path):
    tiny(method="instant").fit(write_scenes(tmp_path / "support", objects=3)).save(tmp_path / "m")
    images = write_scenes(tmp_path / "test", objects=4, copies=5, first=10)
    grouped, alone = (
        cli("score", tmp_path / "m", images, "--groups", groups, "--format", "json").json()
        for groups in ("auto", "none")
    )
    assert (grouped["images"], grouped["groups"], alone["groups"]) == (40, 8, 40)
    assert np.ptp(grouped["accuracy_interval"]) > 1.7 * np.ptp(alone["accuracy_interval"])


def test_the_page_has_the_matrix_the_diagram_and_each_mistake(cli, tiny, tmp_path):
    names = ["<script>a", "b&c", "d"]
    tiny().fit([picture(i, 99, noise=0) for i in range(3)], names).save(tmp_path / "m")
    images = write_classes(tmp_path / "test", dict.fromkeys(names, 9), noise=400)
    flags = "--format", "json", "--html", tmp_path / "p.html"
    confusion = np.array(cli("score", tmp_path / "m", images, *flags).json()["confusion"])
    page = Page((tmp_path / "p.html").read_text(encoding="utf-8"))
    kinds = [attributes["src"][11:14] for _, attributes in page.tags if "src" in attributes]
    assert kinds == ["svg"] + ["jpe"] * (27 - confusion.trace())
    assert len(kinds) > 1
    assert set(names) <= set(page.text)
    assert "script" not in dict(page.tags)
    assert sum("--p" in a.get("style", "") for tag, a in page.tags if tag == "td") == (
        np.count_nonzero(confusion)
    )


def test_folders_name_classes_that_are_numbers(tiny, tmp_path):
    classifier = tiny().fit([picture(label, 9, noise=0) for label in range(2)], [7, 12])
    assert classifier.score(write_classes(tmp_path, {"7": 2, "12": 3}, noise=5)) == 1


def test_a_released_model_of_dg_is_scored(cli, tmp_path):
    images = write_classes(tmp_path, {"ant": 3, "élan": 4})
    scores = cli("score", DG_MODEL, images, "--format", "json").json()
    assert scores["accuracy"] == pytest.approx(100 * DGModel.load(DG_MODEL).score(images))
    assert (scores["images"], scores["in_support_set"]) == (7, None)


def test_mistakes(cli, toy_model, tmp_path):
    (tmp_path / "empty").mkdir()
    cli("score", toy_model, tmp_path / "empty").assert_refused("no class folders")
    images = write_classes(tmp_path / "images", {"cat": 1, "Dog": 1})
    cli("score", toy_model, images).assert_refused('does not know "Dog"', '"dog"')
    with pytest.raises(InputError, match='does not know "Dog"'):
        FewShotClassifier.load(toy_model).score(images)
    cli("evaluate", toy_model, images).assert_refused(f"fsl-wfrm score {toy_model}")
    cli("score", toy_model, images, "--html", toy_model).assert_refused("ending in .html")


def test_one_class_is_enough(cli, toy_model, tmp_path):
    images = write_classes(tmp_path, {"cat": 2}, noise=5)
    cat, dog, _ = cli("score", toy_model, images, "--format", "json").json()["classes"]
    assert cat == {"label": "cat", "images": 2, "precision": 100, "recall": 100}
    assert dog == {"label": "dog", "images": 0, "precision": None, "recall": None}


def test_calibrating_into_another_model_spares_its_kept_images(cli, tiny, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for first, model in ((0, ours), (10, theirs)):
        support = write_scenes(tmp_path / str(first), objects=2, first=first)
        tiny(method="instant", keep_images=True).fit(support).save(model)
    before, images = theirs.read_bytes(), write_scenes(tmp_path / "test", objects=2, first=20)
    cli("score", ours, images, "--calibrate-into", theirs).assert_refused("kept images")
    assert theirs.read_bytes() == before
    assert cli("score", ours, images, "--calibrate-into", ours).status == 0


def test_calibrating_in_place_undoes_no_update(cli, tiny, tmp_path, monkeypatch):
    model, support = tmp_path / "m", write_scenes(tmp_path / "support", objects=2)
    tiny(method="instant", keep_images=True).fit(support).save(model)
    (tmp_path / "more/c").mkdir(parents=True)
    scene(99).save(tmp_path / "more/c/0.png")
    update = ["fit", tmp_path / "more", "--update", model, "--out", model, "--recalibrate"]
    calibrated = Scorecard.calibrated

    with ThreadPoolExecutor() as pool:

        def while_updating(*given):
            pool.submit(main, list(map(str, update)))
            time.sleep(1)
            return calibrated(*given)

        monkeypatch.setattr(Scorecard, "calibrated", while_updating)
        images = write_scenes(tmp_path / "test", objects=2, first=20)
        assert cli("score", model, images, "--calibrate-into", model).status == 0
    assert FewShotClassifier.load(model).classes_.tolist() == ["a", "b", "c"]
