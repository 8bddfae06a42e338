import csv
import io
import json
import os
import shutil
from html.parser import HTMLParser

import pytest

from fsl_wfrm import FewShotClassifier
from fsl_wfrm.fewshot.finetune import Tuner
from tests.helpers import write_classes


@pytest.fixture
def model(tmp_path):
    return tmp_path / "m.safetensors"


@pytest.fixture
def fit(cli, tiny_backbone, model):
    fixed = ["--out", model, "--backbone", tiny_backbone, "--image-size", 32, "--steps", 2]
    return lambda support, *flags: cli("fit", support, *fixed, *flags)


@pytest.fixture
def images(toy_images, tmp_path):
    return shutil.copytree(toy_images, tmp_path / "images")


def test_fit_describes_the_support_set(cli, fit, images, model):
    lines = [" ".join(line.split()) for line in fit(images).out.splitlines()]
    assert lines[:4] == ["Class Images", "cat 3", "dog 4", "élan 1"]
    assert lines[5].startswith("Each of the 8 images is a group of its own")
    assert lines[6].startswith("Method: instant, because")
    assert lines[7] == "Held-out accuracy: 100.0% (7 images; 95% interval 48% to 100%)"
    assert "leaves out 1 " in lines[8]

    shutil.copy(images / "cat/00.png", images / "dog/again.png")
    assert "Held-out accuracy: unknown. --validate" in fit(images, "--method", "wfrm").out
    assert fit(images, "--method", "wfrm", "--format", "json").json()["held_out"] is None
    report = fit(images, "--method", "wfrm", "--validate", "--embed-backbone").out
    assert f'{images}/cat/00.png ("cat"), {images}/dog/again.png ("dog")' in report
    assert "Held-out accuracy: 92.9% (8 images in 7 groups;" in report  # Six right, and a half.
    description = cli("info", model).out
    assert "(embedded)" in description
    assert "92.9% (8 images in 7 groups;" in description
    assert "dog (5 images)" in description


def test_every_format_lists_the_classifiers_probabilities(cli, toy_model, toy_images, tmp_path):
    paths = sorted(toy_images.glob("*/*"))
    expected = FewShotClassifier.load(toy_model).predict_proba(paths)
    assert cli("predict", toy_model, toy_images, "--format", "json").json() == [
        {"path": str(p), "label": p.parent.name, "probability": pytest.approx(row.max(), abs=1e-5)}
        for p, row in zip(paths, expected, strict=True)
    ]
    (record,) = cli("predict", toy_model, paths[0], "--format", "json", "--top-k", 9).json()
    ranked = sorted(expected[0], reverse=True)
    assert [entry["probability"] for entry in record["top"]] == pytest.approx(ranked, abs=1e-5)

    archive = shutil.make_archive(tmp_path / "all", "zip", toy_images)
    text = cli("predict", toy_model, paths[0], archive, "--format", "csv", "--top-k", 2).out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert list(rows[0]) == ["path", "label", "probability", "label_2", "probability_2"]
    assert [row["label"] for row in rows] == ["cat", *(path.parent.name for path in paths)]
    assert float(rows[0]["probability_2"]) == pytest.approx(ranked[1], abs=1e-5)
    table = cli("predict", toy_model, paths[0]).out.splitlines()
    assert table[1].split() == ["cat", f"{ranked[0]:.3f}", str(paths[0])]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text(cli, fit, model, tmp_path, monkeypatch):
    names = ["<script>alert(1)", "=1+1", "a;=2"]
    monkeypatch.chdir(write_classes(tmp_path / "d", dict.fromkeys(names, 1)))
    assert fit(".").status == 0
    text = cli("predict", model, ".", "--format", "csv", "--html", tmp_path / "p.html").out
    assert [row[:2] for row in csv.reader(io.StringIO(text))][1:] == [
        [f"{name}/00.png", name] for name in ("<script>alert(1)", "'=1+1", "a;=2")
    ]
    assert '"a;=2"' in text
    page = Page((tmp_path / "p.html").read_text())
    assert {*names, "<script>alert(1)/00.png"} <= set(page.text)
    assert "script" not in dict(page.tags)
    assert [a["src"][:15] for _, a in page.tags if "src" in a] == ["data:image/jpeg"] * 3


def test_unreadable_images_are_named_before_any_training(fit, images, model):
    (images / "cat/bad.jpg").write_text("oops")
    (images / "dog/gone.png").symlink_to("nowhere")
    fit(images).assert_refused("cat/bad.jpg", "dog/gone.png")
    assert not model.exists()
    result = fit(images, "--skip-unreadable")
    assert (result.status, model.exists()) == (0, True)
    assert "Skipping 2 unreadable" in result.err
    (images / "élan/00.png").write_text("oops")
    fit(images, "--skip-unreadable").assert_refused('no readable image: "élan"')


def test_predict_labels_what_it_can_and_names_the_rest(cli, toy_model, images):
    (images / "cat/bad.jpg").write_text("oops")
    for flags, status in (([], 2), (["--skip-unreadable"], 0)):
        result = cli("predict", toy_model, images, "--format", "json", *flags)
        assert (result.status, len(json.loads(result.out))) == (status, 8)
        assert "cat/bad.jpg" in result.err


@pytest.mark.parametrize("failure", ["diverges", "interrupted", "disk full"])
def test_a_failed_fit_leaves_the_old_model_whole(
    failure, fit, images, model, toy_model, monkeypatch
):
    def fail(*_):
        raise KeyboardInterrupt if failure == "interrupted" else OSError(28, "No space left")

    shutil.copy(toy_model, model)
    if failure != "diverges":
        monkeypatch.setattr(*((Tuner, "step") if failure == "interrupted" else (os, "fsync")), fail)
    assert fit(images, "--method", "wfrm", "--lr", 1e30 if failure == "diverges" else 0.1).status
    assert model.read_bytes() == toy_model.read_bytes()
    assert sorted(model.parent.iterdir()) == [images, model]


def test_mistakes(cli, fit, images, toy_model, tmp_path):
    photo = images / "cat/00.png"
    (tmp_path / "empty").mkdir()
    fit(images / "cat").assert_refused("no class folders")
    fit(images, "--method", "svm").assert_refused("auto, protonet")
    fit(images, "--groups", "files").assert_refused("auto, folders, none")
    fit(images, "--time-limit", -1).assert_refused("--time-limit")
    fit(images, "--out", images).assert_refused("is a folder")
    fit(images, "--out", photo / "m").assert_refused("Cannot write")
    fit(images, "--out", photo).assert_refused("is not a model")
    cli("export", toy_model, toy_model).assert_refused("also an input")
    cli("predict", toy_model, "--html", photo, images).assert_refused("ending in .html")
    cli("predict", toy_model, tmp_path / "empty").assert_refused("no images")
    cli("predict", toy_model, tmp_path / "none.png").assert_refused("does not exist")
    cli("predict", toy_model, photo, "--top-k", 0).assert_refused("--top-k")
    cli("predict", photo, photo).assert_refused("not an fsl-wfrm model")
    (images / "bird").mkdir()
    fit(images).assert_refused('no images: "bird"')


def test_files_of_other_kinds_are_never_written_over(
    cli, fit, images, toy_model, toy_store, tiny_backbone, tmp_path
):
    for original in (toy_store, tiny_backbone):
        copy = tmp_path / original.name
        shutil.copy(original, copy)
        fit(images, "--out", copy).assert_refused("is not a model that fsl-wfrm wrote")
        cli("export", toy_model, copy).assert_refused("is not an ONNX model")
        assert copy.read_bytes() == original.read_bytes()
    os.mkfifo(tmp_path / "pipe")
    fit(images, "--out", tmp_path / "pipe").assert_refused("pipe")


def test_a_private_model_stays_private(fit, images, model):
    model.touch(0o600)
    assert fit(images, "--embed-backbone").status == 0
    assert model.stat().st_mode & 0o777 == 0o600
    assert b'\\"name\\": \\"tiny.safetensors' in model.read_bytes()
