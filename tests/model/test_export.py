import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fsl_wfrm import DGModel, FewShotClassifier, OnnxModel
from fsl_wfrm.runtime.devices import overriding
from tests.helpers import DATA, picture, tiny_vit, write_classes


def assert_exports(classifier, images, path, batches):
    classifier.export(path)
    size, session = classifier.image_size, onnxruntime.InferenceSession(path)
    pixels = np.stack([image.resize((size, size), Image.Resampling.BICUBIC) for image in images])
    pixels = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    expected = classifier.predict_proba(images)
    for batch in batches:
        (ours,) = session.run(None, {"images": pixels[:batch].astype(np.float32)})
        np.testing.assert_allclose(ours, expected[:batch], atol=1e-4)


@pytest.mark.parametrize("method", ["protonet", "wfrm"])
def test_any_batch_size(method, tiny, toy_images, tmp_path):
    classifier = tiny(method=method, precision="bf16").fit(toy_images)
    images = [picture(index % 4, index) for index in range(37)]
    assert_exports(classifier, images, tmp_path / "m.onnx", batches=(1, 2, 37))


@pytest.mark.weights
def test_real_weights_and_photographs(flowers, tmp_path):
    paths = [path for paths in flowers.values() for path in paths[:2]]
    classifier = FewShotClassifier("wfrm", image_size=56, steps=3)
    classifier.fit(paths, [path.parent.name for path in paths])
    images = [Image.open(paths[-1]) for paths in flowers.values()]
    assert_exports(classifier, images, tmp_path / "m.onnx", batches=(1, 5))


@pytest.mark.parametrize("method", ["instant", "wfrm-plus"])
def test_further_outputs_come_only_when_asked_for(method, tiny, tmp_path):
    support = [picture(index % 3, index, noise=30) for index in range(15)]
    classifier = tiny(method=method, calibrate=True).fit(support, [0, 1, 2] * 5)
    images = [picture(index % 6, index, noise=30) for index in range(20, 44)]
    if method == "instant":
        assert_exports(classifier, images, tmp_path / "one.onnx", batches=[3])

    classifier.set_params(reject=0.1).export(tmp_path / "all.onnx", features=True)
    pixels = (np.stack(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    session = onnxruntime.InferenceSession(tmp_path / "all.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names == ["probabilities", "features", "familiarity", "rejected"]
    *numbers, rejected = session.run(None, {"images": np.float32(pixels.transpose(0, 3, 1, 2))})
    calls = classifier.predict_proba, classifier.transform, classifier.score_samples
    for ours, call in zip(numbers, calls, strict=True):
        np.testing.assert_allclose(ours, call(images), atol=2e-4)
    assert rejected.tolist() == [label is None for label in classifier.predict(images)]
    assert 0 < rejected.sum() < len(images)


def test_a_callers_choice_of_tf32_does_not_stop_it_and_is_kept(toy_model, tmp_path):
    classifier, convolutions = FewShotClassifier.load(toy_model), torch.backends.cudnn.conv
    with overriding(convolutions, "fp32_precision", "ieee"):
        assert_exports(classifier, [picture(2, 5)], tmp_path / "m.onnx", [1])
        assert convolutions.fp32_precision == "ieee"


def test_int8_is_smaller_and_says_how_often_it_agrees(cli, shipped, tmp_path):
    model, path = shipped / "birds.safetensors", tmp_path / "small.onnx"
    images = write_classes(tmp_path / "new", dict.fromkeys("abcdef", 20), noise=300)
    result = cli("export", model, path, "--int8", "--check", images)
    assert [own.name for own in sorted(tmp_path.iterdir())] == ["new", "small.onnx"]
    assert path.stat().st_size < 0.8 * (shipped / "birds.onnx").stat().st_size

    own, small = FewShotClassifier.load(model), OnnxModel.load(path)
    same = (own.predict(images) == small.predict(images)).sum()
    gap = np.abs(own.predict_proba(images) - small.predict_proba(images)).max()
    assert same >= 110
    assert gap > 1e-4
    assert f"on {same} of 120 images" in result.out
    assert float(re.search(r"(\S+) at most", result.out)[1]) == pytest.approx(gap, rel=0.1)
    last = sorted(images.glob("*/*"))[-1]
    assert np.array_equal(small.predict_proba(last)[0], small.predict_proba(images)[-1])
    assert small.score_samples(images) == pytest.approx(own.score_samples(images), abs=0.2)


def test_int8_spares_a_layer_with_outliers_and_is_checked_on_kept_images(
    cli, tiny, shipped, tmp_path
):
    """One unit is a thousand times the others, and is then ignored."""
    weights = tiny_vit(embed_dim=128, mlp_ratio=40, depth=1).state_dict()
    weights["blocks.0.mlp.fc1.bias"][0] = 1e4
    weights["blocks.0.mlp.fc2.weight"][:, 0] = 0
    save_file(weights, tmp_path / "vit.safetensors", metadata={"num_heads": "2"})
    options = {"backbone": tmp_path / "vit.safetensors", "keep_images": True, "reject": 0.1}
    classifier = tiny(method="protonet", **options).fit(shipped / "photos")
    classifier.save(tmp_path / "m")
    result = cli("export", tmp_path / "m", tmp_path / "m.onnx", "--int8")
    assert "15 of 15 kept images" in result.out
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    small, images = OnnxModel.load(tmp_path / "m.onnx"), shipped / "photos"
    assert small.reject == 0.1
    assert small.predict_proba(images) == pytest.approx(classifier.predict_proba(images), abs=0.02)


def test_int8_of_convolutions_says_that_it_is_unchecked(cli, tmp_path):
    model, path = DATA / "v2/run/models/b/erm+wfrm/seed0.safetensors", tmp_path / "m.onnx"
    result = cli("export", model, path, "--int8")
    assert (result.out, "unchecked" in result.err) == ("", True)
    assert "ConvInteger" in {node.op_type for node in onnx.load(path).graph.node}
    images = [picture(0, index) for index in range(9)]
    expected = DGModel.load(model).predict_proba(images)
    assert OnnxModel.load(path).predict_proba(images) == pytest.approx(expected, abs=0.02)


def test_images_to_check_are_looked_for_first(cli, toy_model, tmp_path):
    refusal = cli("export", toy_model, tmp_path / "m.onnx", "--check", tmp_path)
    refusal.assert_refused("There are no images")
    assert "Tracing" not in refusal.err
