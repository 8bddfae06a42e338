"""An ONNX file in the place of its model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks.ship import PlainLoop
from fsl_wfrm import FewShotClassifier, InputError, OnnxModel
from tests.helpers import DATA, ROOT, documented_code, picture, write_classes

ALL = "--format", "json", "--top-k", 3
NO_TELEMETRY = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
def stop_before_telemetry(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.addaudithook(stop_before_telemetry)
"""


def numbers(row):
    return [guess["probability"] for guess in row["top"]] + [row.get("familiarity", 0)]


def assert_same_rows(ours, expected):
    assert [(r["path"], r["label"]) for r in ours] == [(r["path"], r["label"]) for r in expected]
    np.testing.assert_allclose([*map(numbers, ours)], [*map(numbers, expected)], atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--reject", 0.2]])
def test_it_reads_and_rejects_awkward_files_as_its_model_does(cli, shipped, awkward, flags):
    own, exported = (
        cli("predict", shipped / name, awkward / "plain", *ALL, *flags).json()
        for name in ("birds.safetensors", "birds.onnx")
    )
    assert_same_rows(exported, own)
    assert len({row["probability"] for row in own}) >= 6
    assert (None in [row["label"] for row in own]) == bool(flags)


def test_bands_and_a_saved_reject_travel_with_both_files(cli, scientific, awkward):
    def predict(name, *flags):
        return cli("predict", scientific / name, awkward / "bands", *ALL, *flags)

    own = predict("birds.safetensors").json()
    assert [row["label"] for row in own] == [3, 7, None]
    assert_same_rows(predict("birds.onnx").json(), own)
    for name in ("birds.safetensors", "birds.onnx"):
        assert None not in [row["label"] for row in predict(name, "--no-reject").json()]
        assert [row["label"] for row in predict(name, "--reject", 0.999).json()] == [None] * 3
        predict(name, "--reject", 0.1, "--no-reject").assert_refused("either")


def test_the_class_answers_as_the_classifier_does(scientific, awkward):
    own, images = FewShotClassifier.load(scientific / "birds.safetensors"), awkward / "bands"
    exported = OnnxModel.load(scientific / "birds.onnx")
    assert exported.classes_.tolist() == [3, 7]
    assert exported.predict(images).tolist() == [3, 7, None]
    assert exported.score(images, [3, 3, 7]) == pytest.approx(1 / 3)
    for name in ("predict_proba", "score_samples", "transform"):
        ours, expected = (getattr(model, name)(images) for model in (exported, own))
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_commands_and_the_class_import_no_torch_and_send_no_telemetry(cli, shipped, tmp_path):
    new = write_classes(tmp_path / "new", {"cat": 8, "dog": 8}, noise=60)
    model = str(shutil.copy(shipped / "birds.onnx", tmp_path))
    shutil.copy(picture_file := new / "cat/00.png", tmp_path / "photo.jpg")
    commands = [
        ["predict", model, str(picture_file), "--html", "p.html", "--sort-into", "sorted"],
        ["score", model, str(new), "--html", "s.html", "--format", "json"],
    ]
    code = f"""{NO_TELEMETRY}
from fsl_wfrm.cli import app
for command in {commands!r}:
    app(command, standalone_mode=False)
{documented_code("ship.md", "OnnxModel.load")}
assert "torch" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    ours = json.loads(output.splitlines()[-1])
    expected = cli("score", shipped / "birds.safetensors", new, "--format", "json").json()
    assert ours.pop("calibration_error") == pytest.approx(expected.pop("calibration_error"), 1e-2)
    assert ours == expected
    assert ours["in_support_set"] >= 10


def test_the_recipe_agrees_with_predict_or_stops(cli, shipped, scientific, awkward):
    def classify(folder, paths):
        code = NO_TELEMETRY + "sys.modules['torch'] = sys.modules['fsl_wfrm'] = None\n"
        code += documented_code("ship.md", "import onnxruntime")
        code += "for path in sys.argv[1:]:\n    try: print(json.dumps(classify(path)))\n"
        code += "    except ValueError: print('null')"
        lines = subprocess.check_output([sys.executable, "-c", code, *paths], cwd=folder)
        return [json.loads(line) for line in lines.splitlines()]

    rows = cli("predict", shipped / "birds.safetensors", awkward / "plain", *ALL).json()
    answers = classify(shipped, [row["path"] for row in rows])
    for row, answer in zip(rows, answers, strict=True):
        stops = row["path"].endswith(("deep.png", "deep.tif", "white ink.png"))
        expected = [row["label"], pytest.approx(row["probability"], abs=1e-4)]
        assert answer == (None if stops else expected)
    assert classify(scientific, [awkward / "plain/photo.jpg"]) == [None]


def test_the_stated_steps_give_the_very_same_numbers(toy_images):
    """Anything less would become a visible difference in an int8 file of real weights."""
    paths = sorted(toy_images.glob("*/*"))
    for file in (DATA / "v6/model.onnx", DATA / "v6/int8.onnx"):
        ours = [OnnxModel.load(file).predict_proba(path)[0] for path in paths]
        assert np.array_equal(ours, PlainLoop(file).run(paths)[0])


def test_the_metadata_states_the_steps_and_no_path(shipped, scientific):
    model = onnx.load(scientific / "birds.onnx")
    steps = json.loads({p.key: p.value for p in model.metadata_props}["preprocessing"])
    assert (steps["pixel_range"], steps["bands"]) == ([0, 1023], [5, 1, 3])
    assert (steps["alpha_background"], steps["orientation"]) == ("white", "exif")
    for folder in (ROOT, shipped.parent):
        assert f"{folder}/".encode() not in (shipped / "birds.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "probabilities", "labels"),
    [
        ("v5/plain", [0.476245, 0.617793], ["élan", "ant"]),
        ("v5/rejecting", [0.433283, 0.241392], [None, "élan"]),
    ],
)
def test_stored_files_predict_what_their_models_did(name, probabilities, labels):
    deep = Image.fromarray(np.asarray(picture(0, 9).convert("L")).astype(np.uint16) * 4)
    model, images = OnnxModel.load(DATA / f"{name}.onnx"), [picture(0, 9), deep]
    assert model.predict_proba(images)[:, 0] == pytest.approx(probabilities, abs=1e-4)
    assert model.predict(images).tolist() == labels


def test_mistakes(cli, shipped, tmp_path):
    model, photos, path = shipped / "birds.onnx", shipped / "photos", tmp_path / "m.onnx"
    cli("predict", path, photos).assert_refused("does not exist")
    for content in (b"", b"text", model.read_bytes()[:5000]):
        path.write_bytes(content)
        cli("predict", path, photos).assert_refused("damaged")
    for props, phrase in (
        ({}, "not made by"),
        ({"format": "fsl-wfrm-onnx", "format_version": "99"}, "Upgrade"),
        ({"format": "fsl-wfrm-onnx", "format_version": "3"}, "damaged"),
    ):
        other = onnx.load(model)
        onnx.helper.set_model_props(other, props)
        onnx.save(other, path)
        cli("predict", path, photos).assert_refused(phrase)

    cli("predict", model, photos, "--backbone", "x").assert_refused("its own backbone")
    cli("predict", model, photos, "--device", "cuda").assert_refused("on the CPU")
    page = tmp_path / "p.html"
    cli("predict", model, photos, "--html", page, "--explain").assert_refused("the model file")
    cli("score", model, photos, "--calibrate-into", tmp_path / "n").assert_refused("the model file")
    cli("embed", model, photos, "--out", tmp_path / "f.npz").assert_refused("--features")
    cli("export", model, tmp_path / "again.onnx").assert_refused("is an ONNX file")
    with pytest.raises(InputError, match="calibrated model"):
        OnnxModel.load(DATA / "v5/plain.onnx", reject=0.1)


def test_content_and_not_the_name_tells_the_two_kinds_apart(cli, shipped, tmp_path):
    for name, disguise in (("birds.onnx", "m.safetensors"), ("birds.safetensors", "m.onnx")):
        path = shutil.copy(shipped / name, tmp_path / disguise)
        assert len(cli("predict", path, shipped / "photos/cat", "--format", "json").json()) == 5
