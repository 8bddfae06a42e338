"""`fsl-wfrm invert`."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fsl_wfrm import DGModel, evaluate_dg
from fsl_wfrm.inspection.inversion import trained_radius, worst_cases
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.model.model import Predictor
from tests.dg.helpers import FROZEN, QUICK


@pytest.fixture(scope="module")
def model(tree, tmp_path_factory):
    out = tmp_path_factory.mktemp("inverted")
    options = {"perturbation": "wfrm", "rho": 0.3, "target": "a", "device": "cpu"}
    evaluate_dg(tree, out, **QUICK | options)
    return out / "models/a/erm+wfrm/seed0.safetensors"


def test_the_page_shows_pictures_that_have_the_features_and_their_errors(
    cli, model, tree, tmp_path
):
    folder = shutil.copytree(tree / "a/bee", tmp_path / "a&b" / "bee")
    flags = "--count", 2, "--thumbnail", 0, "--smoothness", 0, "--steps", 150
    outcome = cli("invert", model, folder, "--out", tmp_path / "page.html", *flags)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    cards = re.findall(r'alt="(.*?)" src=".*?,(.*?)"><figcaption>(.*?)</figcaption>', page)
    assert [kind for kind, *_ in cards] == ["original", "clean", "FGSM-F", "WFRM"] * 2
    assert "a&amp;b" in page
    pictures = [np.array(Image.open(io.BytesIO(base64.b64decode(card[1])))) for card in cards[:4]]
    original = np.array(Image.open(folder / "0.png").resize((16, 16)))
    assert np.array_equal(pictures[0], original)
    for picture, (*_, caption) in zip(pictures[1:], cards[1:], strict=False):
        error = np.mean((picture.astype(float) - original) ** 2)
        figures = f"MSE {error / 255**2:.4f}, PSNR {10 * np.log10(255**2 / error):.2f} dB"
        assert figures in caption
    assert [line.split()[-7:-4] for line in outcome.out.splitlines()[1:4]] == [
        ["bee", "clean", "0.00"],
        ["bee", "FGSM-F", "0.30"],
        ["bee", "WFRM", "0.30"],
    ]
    loaded, grey = DGModel.load(model), np.full_like(original, 128)
    true, clean, start = loaded.transform([*pictures[:2], grey])
    assert np.linalg.norm(clean - true) < np.linalg.norm(start - true) / 4
    chances = loaded.predict_proba(pictures)[:, 1]
    assert chances[3] < chances[1]


@pytest.mark.parametrize("label", [None, 2])
def test_the_steps_are_those_of_the_cross_entropy(label, model):
    fitted, h = ModelFile.read(model).model(), torch.rand(1, 64, generator=torch.Generator())
    used, features = worst_cases(Predictor(fitted), h, label, 2.0)
    weight, bias = fitted.readout.weight, fitted.readout.bias
    chances = F.linear(h, weight, bias).softmax(dim=1)
    assert used == (chances.argmax() if label is None else label)
    up = chances @ weight - weight[used]
    torch.testing.assert_close(features, torch.cat([h, h + up.sign() / 4, h + 2 * up / up.norm()]))


def test_a_frozen_models_radius_is_in_its_features_units(cli, train, tree, tmp_path, tiny_backbone):
    options = FROZEN | {"backbone": tiny_backbone, "weights": None, "image_size": 32}
    train(target="a", perturbation="fgsm", rho=0.01, **options)
    path = tmp_path / "run/models/a/erm+fgsm/seed0.safetensors"
    features = DGModel.load(path).transform(sorted(tree.glob("[bc]/*/*")))
    width = features.shape[1]
    expected = 0.01 * width**0.5 * np.linalg.norm(features, axis=1).mean()
    assert trained_radius(ModelFile.read(path).model(), width) == pytest.approx(expected, rel=0.01)
    outcome = cli("invert", path, tree / "a/ant/0.png", "--out", tmp_path / "p.html", "--steps", 2)
    assert outcome.status == 0


def test_mistakes_are_refused(cli, model, toy_model, tree, tmp_path):
    page, torn = tmp_path / "page.html", tmp_path / "torn.png"
    torn.write_bytes(b"no image")
    (tmp_path / "empty").mkdir()
    cli("invert", toy_model, tree, "--out", page).assert_refused("made by `fit`")
    cli("invert", model, tree, "--out", model).assert_refused(".html")
    cli("invert", model, tree, "--out", page, "--rho", "nan").assert_refused("--rho")
    cli("invert", model, tmp_path / "empty", "--out", page).assert_refused("no images")
    cli("invert", model, torn, "--out", page, "--skip-unreadable").assert_refused("torn.png")
    assert not page.exists()
