"""A project's features, suggestions and model."""

import csv
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import ImageOps
from safetensors.torch import load_file

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.fewshot.digits import write_digits
from fsl_wfrm.fewshot.frozen import FrozenPass
from tests.helpers import DEVICES, documented_code, picture


def label_truly(project, count):
    for _ in range(count):
        (guess,) = project.suggest(1)
        project.label(guess.image, guess.image[:3])


@pytest.fixture
def project(launch):
    project = launch()
    project.encode()
    return project


def assert_equals_fit(cli, project, *flags):
    own, other = project.storage.model, project.storage.root.with_name("fit.safetensors")
    flags = "--image-size", 32, *flags
    fitted = cli("fit", project.storage.labels, "--out", other, "--method", "instant", *flags)
    assert fitted.status == 0, fitted.err
    torch.testing.assert_close(load_file(own), load_file(other), atol=1e-3, rtol=1e-3)
    assert cli("info", own).out.replace(str(own), str(other)) == cli("info", other).out


@pytest.mark.parametrize("device", DEVICES)
def test_the_model_and_predictions_are_those_of_fit_and_predict(
    cli, launch, folder, tiny_backbone, device
):
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    with launch(device=device) as project:
        project.encode()
        label_truly(project, 9)
        ours = list(csv.reader(project.predictions()))
        label_truly(project, 1)  # Closing brings the model up to date.
        project.undo()
    assert_equals_fit(cli, project, "--backbone", tiny_backbone)
    printed = cli("predict", project.storage.model, folder, "--format", "csv").out
    theirs = list(csv.reader(printed.splitlines()))
    assert [row[:2] for row in ours] == [row[:2] for row in theirs]
    assert [float(row[2]) for row in ours[1:]] == pytest.approx(
        [float(row[2]) for row in theirs[1:]], abs=1e-4
    )
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_a_range_and_bands_work_as_in_fit_and_are_remembered(cli, launch, tiny_backbone, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for index in range(6):
        rgb = 4 * np.asarray(picture(index % 2, index, noise=30), np.uint16)
        bands = np.dstack([rgb[..., :2], rgb])
        tifffile.imwrite(
            scans / f"{index}.tif", bands, photometric="minisblack", planarconfig="contig"
        )
    with launch(scans, pixel_range="0,1023", bands="5,4,3") as project:
        project.prepare()
    with launch(scans, backbone=None, image_size=None) as project:
        project.encode()
        for index in range(6):
            project.label(f"{index}.tif", "ab"[index % 2])
    flags = "--pixel-range", "0,1023", "--bands", "5,4,3"
    assert_equals_fit(cli, project, "--backbone", tiny_backbone, *flags)


def test_only_new_pictures_are_encoded_after_a_restart(launch, folder, monkeypatch):
    counts, encode = [], FrozenPass.encode

    def encoded_on(**flags):
        counts.clear()
        with launch(**flags) as project:
            assert project.encode() == 0
            return sum(counts), len(project.pool.rows)

    monkeypatch.setattr(FrozenPass, "encode", lambda *a: counts.append(len(a[1])) or encode(*a))
    with launch() as project:
        assert project.encode(10) == 35
        assert len({name[:3] for name in project.pool.encoded}) == 3  # In a random order.
    assert encoded_on() == (35, 45)
    assert encoded_on() == (0, 45)
    (folder / "ant/00.png").rename(folder / "renamed.png")
    shutil.copy(folder / "ant/01.png", folder / "copy.png")
    picture(7, 0).save(folder / "new.png")
    picture(7, 1).save(folder / "bee/00.png")
    assert encoded_on() == (2, 47)
    assert encoded_on(bands="1") == (46, 47)


def test_three_suggestions_find_three_classes_and_guesses_are_then_right(project):
    assert {guess.label for guess in project.suggest(5)} == {None}
    label_truly(project, 3)
    assert sorted(project.classes) == ["ant", "bee", "cow"]
    label_truly(project, 6)
    guesses = project.suggest(100)
    assert len(guesses) == 45 - 9 - 9
    assert np.mean([guess.label == guess.image[:3] for guess in guesses]) > 0.9
    bees = project.predicted("bee")
    assert {own.image for own in bees} == {own.image for own in guesses if own.label == "bee"}
    assert project.predicted_counts()["bee"] == len(bees)
    assert [own.probability for own in bees] == sorted(own.probability for own in bees)


def test_what_was_decided_or_held_back_is_never_suggested(project):
    first, second = (guess.image for guess in project.suggest(2))
    project.skip(first)
    project.mark_none(second)
    label_truly(project, 30)  # So that doubt sets in, and must allow for the image of no class.
    held_back = project.to_check()
    left = {guess.image for guess in project.suggest(100, first=held_back[0])}
    assert left == {*project.in_folder} - {first, second, *held_back, *project.labels}
    assert (len(left), len(held_back)) == (4, 9)


def test_the_check_counts_random_images_that_are_never_learned_from(project):
    label_truly(project, 9)
    before = project.save_model().read_bytes()
    skipped, *images = project.to_check()
    truths = ["elk", "elk", *(image[:3] for image in images[2:])]
    project.skip(skipped, check=True)
    for image, truth in zip(images, truths, strict=True):
        project.label(image, truth, check=True)
    project.label(images[-1], truths[-1])  # Once a check, always a check.
    check = project.check()
    classifier = FewShotClassifier.load(project.storage.model)
    guesses = classifier.predict([project.pool.path(image) for image in images])
    assert check.estimate.accuracy == pytest.approx(100 * np.mean(guesses == truths))
    assert check.estimate.interval[0] < check.estimate.accuracy <= 75 < check.estimate.interval[1]
    assert (check.estimate.images, check.skipped, project.to_check()) == (8, 1, [])
    assert project.save_model().read_bytes() == before


def test_a_near_copy_of_a_learned_image_does_not_count_in_the_check(launch, folder):
    detailed = picture(0, 0).effect_spread(12)
    detailed.save(folder / "one.png")
    ImageOps.mirror(detailed).save(folder / "mirrored.png")
    project = launch()
    project.label(["one.png", "ant/00.png", "ant/01.png"], "ant")
    project.label(["bee/00.png", "bee/01.png"], "bee")
    project.label("mirrored.png", "ant", check=True)
    check = project.check()
    assert (check.estimate, check.near_copies) == (None, 1)


def test_a_wrong_label_is_suspected_until_it_is_given_again(launch, folder):
    (folder / "ant/00.png").rename(folder / "bee/stray.png")
    project = launch(labels=folder)
    (suspect,) = project.suspects()
    assert (suspect.path, suspect.label, suspect.looks_like) == ("bee/stray.png", "bee", "ant")
    project.label("bee/stray.png", "bee")
    assert project.suspects() == []


def test_unreadable_images_are_listed_and_stop_nothing(launch, folder):
    (folder / "ant/broken.png").write_text("not an image")
    project = launch(labels=folder)
    assert project.encode() == 0
    assert list(project.problems) == ["ant/broken.png"]
    assert "broken" not in project.storage.labels.read_text()
    assert len(list(project.predictions())) == 1 + 45


def test_no_model_is_left_once_a_single_class_is(project, tmp_path):
    label_truly(project, 2)
    assert project.save_model().exists()
    project.merge_classes(*project.classes)
    assert (project.save_model(), project.storage.model.exists()) == (None, False)
    with pytest.raises(InputError, match="at least two classes"):
        project.export(tmp_path / "model.onnx")


def test_the_documented_loop(folder, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsl_wfrm.fewshot.labelling.project.BACKBONE", tiny_backbone)
    monkeypatch.setattr("fsl_wfrm.backbones.Backbone.default_size", 32)
    folder.rename("photos")
    scope = {"ask": lambda image: image[:3]}
    exec(documented_code("label.md", "LabelProject"), scope)
    assert len(scope["project"].labels) == 20
    assert FewShotClassifier.load("birds/model.safetensors").score("photos") > 0.9


def test_the_demos_folder_is_completed_and_not_written_again(tmp_path):
    write_digits(tmp_path)
    (tmp_path / "digit-0007.png").unlink()
    changed = (tmp_path / "digit-0008.png").stat().st_mtime_ns
    write_digits(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1797
    assert (tmp_path / "digit-0008.png").stat().st_mtime_ns == changed
