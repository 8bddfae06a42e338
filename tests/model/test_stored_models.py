"""Stored model files predict for ever as they did. Never regenerate the samples."""

import numpy as np
import pytest
import tifffile
import torch

from fsl_wfrm import FewShotClassifier, InputError, OnnxModel
from fsl_wfrm.model.file import FORMAT_VERSION, ModelFile, save_model
from fsl_wfrm.model.model import Predictor
from tests.helpers import DATA, picture

EARLIER = [
    "v1/model",
    "v2/run/models/b/erm+wfrm/seed0",
    "v3/dipa",
    "v3/lora",
    "v4/plus",
    "v5/calibrated",
    "v5/frozen-run/models/all/erm+wfrm/seed0",
    "v5/instant",
    "v5/ranged",
    "v5/resnet",
    "v5/swin",
]


@pytest.mark.parametrize("name", EARLIER)
def test_an_earlier_model_loses_nothing_in_the_newest_format(name, tiny_backbone, tmp_path):
    old = ModelFile.read(DATA / f"{name}.safetensors")
    before = old.model(None if old.has_backbone else tiny_backbone)
    save_model(before, tmp_path / "m", embed_backbone=old.has_backbone)
    new = ModelFile.read(tmp_path / "m")
    assert new.format_version == FORMAT_VERSION > old.format_version
    assert new.description.keys() == old.description.keys()
    assert new.description["backbone"].keys() == old.description["backbone"].keys()

    after, size = new.model(), before.image_size
    for field in ("classes", "training", "taps", "seen", "decoding"):
        assert getattr(after, field) == getattr(before, field)
    pixels = torch.from_numpy(np.stack([picture(label, 9, (size, size)) for label in range(2)]))
    outputs = [Predictor(model).outputs(pixels) for model in (before, after)]
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("model.safetensors", 1e-4), ("model.onnx", 1e-4), ("int8.onnx", 0.05)]
)
def test_format_6_and_its_exports_predict_and_reject_as_they_did(name, tolerance):
    """The model file finds `backbone.safetensors` by its route."""
    model = (OnnxModel if name.endswith(".onnx") else FewShotClassifier).load(DATA / "v6" / name)
    images, expected = (
        [picture(label, 9, noise=20) for label in (0, 1, 2, 7)],
        DATA / "v6/model.txt",
    )
    outputs = np.column_stack([model.predict_proba(images), model.score_samples(images)])
    np.testing.assert_allclose(outputs, np.loadtxt(expected), atol=tolerance)
    assert model.predict(images).tolist() == ["ant", "bee", "élan", None]


def test_format_6_keeps_its_images_and_their_groups():
    model = ModelFile.read(DATA / "v6/model.safetensors").model()
    assert model.kept.groups.count("hive") == 2
    assert len(model.kept.groups) == len(model.support_hashes()) == 15
    assert model.training["held_out"]["groups"] == 14


def test_a_model_of_format_1_still_reads_the_first_page_of_a_tiff(tiny_backbone, tmp_path):
    stack = np.random.RandomState(0).randint(0, 256, (5, 32, 32), np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "CYX"})
    classifier = FewShotClassifier.load(DATA / "v1/model.safetensors", backbone=tiny_backbone)
    expected = classifier.predict_proba([stack[0]])
    assert np.array_equal(classifier.predict_proba([tmp_path / "stack.tif"]), expected)


def test_images_that_were_kept_before_format_6_have_no_groups(tiny_backbone):
    kept = ModelFile.read(DATA / "v5/calibrated.safetensors").model(tiny_backbone).kept
    assert kept.groups == (None,) * 9


def test_a_sound_export_is_described_and_never_called_damaged(cli):
    lines = [line.split() for line in cli("info", DATA / "v6/model.onnx").out.splitlines()]
    assert [line[1] for line in lines if line[0] == "class"] == ["ant", "bee", "élan"]
    assert ["calibrated", "yes"] in lines
    with pytest.raises(InputError, match=r"is an ONNX file\. Give the model"):
        FewShotClassifier.load(DATA / "v6/model.onnx")
