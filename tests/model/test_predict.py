import itertools
import re

import numpy as np
import pytest
import torch
from PIL import Image

from fsl_wfrm import FewShotClassifier
from fsl_wfrm.inspection.explain import heat_map
from fsl_wfrm.inspection.pages import Gallery, write_predictions
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.model.predict import Prediction, predict
from tests.helpers import DATA, DEVICES, picture, tiny_vit


def test_an_endless_stream_is_read_only_a_little_ahead(toy_model):
    counter, image = itertools.count(), picture(0, 0)
    predictions = predict(
        Predictor(ModelFile.read(toy_model).model()), (image for _ in counter), None
    )
    assert next(itertools.islice(predictions, 1000, None)).name == "image 1000"
    assert next(counter) < 1500


def test_the_gallery_keeps_the_least_confident_in_order(tmp_path):
    gallery = Gallery(limit=3)
    for value in (0.9, 0.3, 0.55, 0.01, 0.6, 0.8):
        row = np.array([value, 1 - value])
        outputs = {"probabilities": row, "logits": np.log(row)}
        gallery.add(Prediction(str(value), 0, None, np.array(picture(0, 0)), outputs), row.max())
    write_predictions(tmp_path / "p.html", gallery, ["a", "b"], top_k=1)
    text = (tmp_path / "p.html").read_text()
    assert re.findall("<small>(.*?)</small>", text) == ["0.55", "0.6", "0.3"]
    assert "The 3 least confident of 6 images" in text


def test_embed_writes_the_backbones_features(cli, tiny, toy_images, tmp_path):
    tiny(method="protonet").fit(toy_images).save(tmp_path / "m")
    assert cli("embed", tmp_path / "m", toy_images, "--out", tmp_path / "f.npz").status == 0
    with np.load(tmp_path / "f.npz") as arrays:
        paths, features = arrays["paths"].tolist(), arrays["features"]
    assert paths == list(map(str, sorted(toy_images.glob("*/*"))))
    pixels = np.stack([Image.open(path) for path in paths]) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = tiny_vit(init_values=1.0)(torch.tensor(pixels).permute(0, 3, 1, 2).float())
    np.testing.assert_allclose(features, expected.detach(), atol=1e-4)
    cli("embed", tmp_path / "m", toy_images, "--out", paths[0]).assert_refused("ending in .npz")


def test_explain_adds_a_heat_map_to_each_picture(cli, toy_model, toy_images, tmp_path):
    cli("predict", toy_model, toy_images, "--explain").assert_refused("--html")
    flags = "--html", tmp_path / "p.html", "--explain"
    assert cli("predict", toy_model, toy_images, *flags).status == 0
    figures = re.findall("<figure>(.*?)</figure>", (tmp_path / "p.html").read_text())
    assert [len(set(re.findall('src="(.*?)"', figure))) for figure in figures] == [2] * 8


@pytest.mark.parametrize(
    "path", ["v2/run/models/b/erm+wfrm/seed0", "v3/dipa", "v4/plus", "v5/swin", "v5/resnet"]
)
@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_model_has_heat_maps(path, device, tiny_backbone):
    file = ModelFile.read(DATA / f"{path}.safetensors")
    predictor = Predictor(file.model(None if file.has_backbone else tiny_backbone), device)
    heat = heat_map(predictor, torch.tensor(np.array(picture(0, 0, (predictor.image_size,) * 2))))
    assert heat.isfinite().all()
    assert len(heat.unique()) > 2


@pytest.mark.weights
def test_a_heat_map_finds_the_flower_among_noise(flowers):
    paths = [path for own in flowers.values() for path in own[:2]]
    classifier = FewShotClassifier("protonet", image_size=112)
    predictor = classifier.fit(paths, [path.parent.name for path in paths])._predictor()
    for own in flowers.values():
        scene = picture(0, 0, (112, 112)).convert("L").convert("RGB")
        scene.paste(Image.open(own[0]).resize((56, 112)), (56, 0))
        heat = heat_map(predictor, torch.tensor(np.array(scene)))
        assert heat[:, 4:].mean() > heat[:, :4].mean()


@pytest.mark.parametrize("command", [["suggest"], ["embed", "--out", "f.npz"]])
def test_an_empty_folder_is_refused(command, cli, toy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(*command, toy_model, tmp_path).assert_refused("There are no images")
    assert not any(tmp_path.iterdir())
