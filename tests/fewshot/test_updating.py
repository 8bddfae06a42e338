import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.cli import main
from fsl_wfrm.fewshot.finetune import Tuner
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.model.file import ModelFile
from tests.helpers import DATA, picture, write_classes

QUERIES = [picture(label, 99) for label in range(4)]


@pytest.fixture
def fit(cli, tiny_backbone):
    def run(images, out, *flags):
        result = cli(
            "fit", images, "--out", out, "--backbone", tiny_backbone, "--image-size", 32, *flags
        )
        assert result.status == 0, result.err
        return out

    return run


def assert_same_model(one, other):
    one, other = ModelFile.read(one), ModelFile.read(other)
    assert one.description["classes"] == other.description["classes"]
    assert one.description["training"] == other.description["training"]
    assert one.tensors.keys() == other.tensors.keys()
    for name, tensor in one.tensors.items():
        assert torch.equal(tensor, other.tensors[name]), name


@pytest.mark.parametrize(
    "flags",
    [
        ["--steps", 2],
        ["--method", "wfrm", "--steps", 2, "--lr", 0.01, "--seed", 4, "--calibrate"],
        ["--method", "protonet", "--validate"],
        ["--method", "instant", "--pixel-range", "20,200", "--bands", "3,2,1"],
    ],
)
def test_an_update_equals_fitting_everything_afresh(flags, cli, fit, tmp_path):
    whole = write_classes(tmp_path / "whole", {"ant": 3, "cat": 4, "dog": 3}, size=(50, 40))
    first, more = (
        shutil.copytree(whole, tmp_path / "first"),
        shutil.copytree(whole, tmp_path / "more"),
    )
    shutil.rmtree(first / "ant")  # A new class, which sorts before the others.
    (first / "dog/02.png").unlink()  # One more image.
    (first / "cat/03.png").rename(first / "dog/wrong.png")  # A label to correct.
    for known in ("cat/00.png", "cat/01.png", "dog/00.png"):  # The rest are given twice.
        (more / known).unlink()
    old = fit(first, tmp_path / "old", "--keep-images", *flags)
    shutil.rmtree(first)

    result = cli("fit", more, "--update", old, "--out", tmp_path / "new")
    assert "4 more image(s) and 1 corrected label(s)" in result.err
    assert_same_model(tmp_path / "new", fit(whole, tmp_path / "afresh", "--keep-images", *flags))


def test_one_class_is_added_in_place_to_a_model_with_its_backbone_inside(
    cli, fit, tiny_backbone, toy_images, tmp_path
):
    backbone = shutil.copy(tiny_backbone, tmp_path / "b.safetensors")
    flags = "--keep-images", "--embed-backbone", "--backbone", backbone, "--method", "instant"
    model = fit(toy_images, tmp_path / "m", *flags)
    backbone.unlink()
    more = write_classes(tmp_path / "more", {"fox": 2})
    assert cli("fit", more, "--update", model, "--out", model, "--method", "protonet").status == 0
    loaded = FewShotClassifier.load(model)
    assert (loaded.classes_.tolist(), loaded.method_) == (["cat", "dog", "fox", "élan"], "protonet")
    assert os.fsencode(toy_images.parent) not in model.read_bytes()


def test_partial_fits_equal_one_fit(tiny, tmp_path):
    images, labels = [picture(i % 3, i) for i in range(9)], [10, 2, 7] * 3
    expected = tiny().fit(images, labels).predict_proba(QUERIES)
    classifier = tiny().partial_fit(images[:2], [10, 99]).partial_fit(images[2:4], labels[2:4])
    classifier.set_params(keep_images=True).save(tmp_path / "m")
    loaded = FewShotClassifier.load(tmp_path / "m").partial_fit(images[4:], labels[4:])
    (tmp_path / "fix/2").mkdir(parents=True)
    images[1].save(tmp_path / "fix/2/corrected.png")
    assert loaded.partial_fit(tmp_path / "fix").classes_.tolist() == [2, 7, 10]
    assert np.array_equal(loaded.predict_proba(QUERIES), expected)
    with pytest.raises(InputError, match="classes are numbers"):
        loaded.partial_fit(images[:1], ["ten"])
    assert np.array_equal(loaded.predict_proba(QUERIES), expected)


def test_images_are_in_the_file_only_if_asked_for(tiny, toy_images, tmp_path, caplog):
    row = np.array(Image.open(toy_images / "cat/00.png"))[5].tobytes()
    for keep_images in (False, True):
        for call in ("fit", "partial_fit"):
            classifier = tiny(method="instant", keep_images=keep_images)
            caplog.clear()
            getattr(classifier, call)(toy_images).save(tmp_path / "m")
            is_told = "without the images" in caplog.text
            assert is_told == (call == "partial_fit" and not keep_images)
            assert (row in (tmp_path / "m").read_bytes()) == keep_images


def test_what_cannot_be_updated_says_why(cli, fit, toy_model, toy_images, tmp_path):
    def update(model, *flags, images=toy_images):
        return cli("fit", images, "--update", model, "--out", tmp_path / "new", *flags)

    update(toy_model).assert_refused("--keep-images")
    with pytest.raises(InputError, match="--keep-images"):
        FewShotClassifier.load(toy_model).partial_fit(toy_images)
    update(DATA / "v2/run/models/b/erm+wfrm/seed0.safetensors").assert_refused("Run `dg` again")
    model = fit(toy_images, tmp_path / "m", "--keep-images", "--method", "protonet")
    update(model, "--image-size", 48).assert_refused("cannot change --image-size")
    (tmp_path / "empty").mkdir()
    update(model, images=tmp_path / "empty").assert_refused("no class folders")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("moment", [(Tuner, "step"), (os, "fsync")])
def test_an_interrupted_update_leaves_the_model_whole(
    moment, cli, fit, toy_images, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = fit(toy_images, tmp_path / "m", "--keep-images", "--method", "wfrm", "--steps", 1)
    before, more = model.read_bytes(), write_classes(tmp_path / "more", {"fox": 2})
    monkeypatch.setattr(*moment, interrupt)
    result = cli("fit", more, "--update", model, "--out", model)
    assert (result.status, f"{model} is as it was" in result.err) == (130, True)
    assert (model.read_bytes(), sorted(tmp_path.iterdir())) == (before, [model, more])


def test_saving_in_place_keeps_the_only_copy_of_a_backbone(
    tiny, tiny_backbone, toy_images, tmp_path
):
    backbone, path = shutil.copy(tiny_backbone, tmp_path / "b.safetensors"), tmp_path / "m"
    classifier = tiny(method="instant", backbone=backbone, keep_images=True)
    classifier.fit(toy_images).save(path, embed_backbone=True)
    backbone.unlink()
    FewShotClassifier.load(path).partial_fit(QUERIES[3:], ["fox"]).save(path)
    assert "fox" in FewShotClassifier.load(path).classes_
    FewShotClassifier.load(path).save(path, embed_backbone=False)
    assert not ModelFile.read(path).has_backbone


def test_an_update_keeps_a_stored_share_to_reject(cli, tiny, toy_images, tmp_path):
    path, more = tmp_path / "m", write_classes(tmp_path / "more", {"fox": 2})
    tiny(method="instant", keep_images=True).fit(toy_images).set_params(reject=0.99).save(path)
    assert cli("fit", more, "--update", path, "--out", path, "--method", "protonet").status == 0
    loaded = FewShotClassifier.load(path)
    assert (loaded.reject, None in loaded.predict(QUERIES)) == (0.99, True)
    assert cli("predict", path, more, "--format", "json").json()[0]["label"] is None


def test_a_loaded_instant_model_can_be_fitted_on_one_image_a_class(tiny, toy_images, tmp_path):
    tiny(method="instant").fit(toy_images).save(tmp_path / "m")
    loaded = FewShotClassifier.load(tmp_path / "m").fit(QUERIES, list("abcd"))
    assert loaded.predict(QUERIES).tolist() == list("abcd")


def test_the_subfolders_of_one_known_class_are_not_new_classes(cli, fit, toy_images, tmp_path):
    model = fit(toy_images, tmp_path / "m", "--keep-images", "--method", "protonet")
    more = write_classes(tmp_path / "more/cat", {"day": 2, "night": 1}, noise=300).parent
    assert cli("score", model, more, "--format", "json").json()["classes"][0]["images"] == 3
    classifier = FewShotClassifier.load(model).partial_fit(more)
    assert classifier.classes_.tolist() == ["cat", "dog", "élan"]
    assert "New class" not in cli("fit", more, "--update", model, "--out", model).err
    assert ModelFile.read(model).description["training"]["images_per_class"] == [6, 4, 1]

    wrapped = write_classes(tmp_path / "wrapped/cat", {"dog": 1, "Cat": 1}, noise=9).parent
    assert 'New class(es): "Cat".' in cli("fit", wrapped, "--update", model, "--out", model).err


def test_two_updates_of_one_model_take_turns(fit, toy_images, tmp_path, monkeypatch):
    model, finish = fit(toy_images, tmp_path / "m", "--keep-images"), Fitter.finish
    monkeypatch.setattr(Fitter, "finish", lambda *given: time.sleep(0.5) or finish(*given))

    def update(label):
        (folder := tmp_path / f"more{label}/class{label}").mkdir(parents=True)
        picture(label, 0).save(folder / "0.png")
        with pytest.raises(SystemExit) as stop:
            main(["fit", str(folder.parent), "--update", str(model), "--out", str(model)])
        return stop.value.code or 0

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(update, [7, 8])) == [0, 0]
    assert {"class7", "class8"} < set(ModelFile.read(model).description["classes"])


def test_a_forgotten_update_does_not_destroy_kept_images(cli, fit, tiny, toy_images, tmp_path):
    model = fit(toy_images, tmp_path / "m", "--keep-images")
    before, more = model.read_bytes(), write_classes(tmp_path / "more", {"fox": 2, "owl": 2})
    flags = ["--out", model, "--backbone", tiny().backbone, "--image-size", 32]
    cli("fit", more, *flags).assert_refused("8 labelled image(s)", "--update", "--overwrite")
    with pytest.raises(InputError, match="overwrite"):
        tiny(method="instant").fit(more).save(model)
    assert model.read_bytes() == before
    fit(toy_images, model, "--keep-images", "--method", "protonet")  # It has them all.
    fit(more, model, "--overwrite")
    assert ModelFile.read(model).description["classes"] == ["fox", "owl"]


def test_an_update_keeps_a_model_calibrated_and_asks_before_replacing_that(
    cli, fit, toy_images, tmp_path
):
    model = fit(toy_images, tmp_path / "m", "--keep-images")
    more = write_classes(tmp_path / "more", {"fox": 2})
    update = "fit", more, "--update", model, "--out", model
    assert cli(*update, "--method", "wfrm", "--steps", 1).status == 0
    assert cli("predict", model, more, "--reject", 0.05).status == 0

    camera = write_classes(
        tmp_path / "camera", dict.fromkeys(["cat", "dog", "fox", "élan"], 5), noise=300
    )
    assert cli("score", model, camera, "--calibrate-into", model, "--groups", "none").status == 0
    before = model.read_bytes()
    cli(*update).assert_refused("calibrated on 20 other images", "--recalibrate")
    with pytest.raises(InputError, match="recalibrate"):
        FewShotClassifier.load(model).partial_fit(more)
    assert model.read_bytes() == before
    assert cli(*update, "--recalibrate").status == 0
    assert cli(*update).status == 0


def test_an_update_remembers_the_groups_that_were_given(tiny, tmp_path):
    images = [picture(index, 0) for index in range(10)]
    classifier = tiny(method="instant", keep_images=True)
    classifier.fit(images[:8], list("ab") * 4, groups=[1, 1, 2, 2, 3, 3, 4, 4]).save(tmp_path / "m")
    loaded = FewShotClassifier.load(tmp_path / "m")
    assert loaded.partial_fit(images[8:], ["a", "b"], groups=[4, 5]).held_out_["groups"] == 5
