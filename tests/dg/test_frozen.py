"""`--recipe frozen`: one encoding of each image, and linear layers on the features."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from fsl_wfrm import DGModel
from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.dg.algorithms.swad import SWAD
from fsl_wfrm.model.model import Predictor
from tests.dg.helpers import FROZEN, same, weights
from tests.helpers import DEVICES, tiny_vit

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture
def frozen(train, tiny_backbone):
    usual = {"recipe": "frozen", "backbone": tiny_backbone, "image_size": 32, "target": "a"}
    return lambda *arguments, **options: train(*arguments, **usual | options)


def images_of(tree, pattern):
    paths = sorted(tree.glob(f"{pattern}/*/*"))
    return paths, np.array([path.parent.name for path in paths])


def test_erm_is_logistic_regression_on_features_of_mean_length_one(frozen, tree, tmp_path):
    for name in "abc":  # With these as splits, every image is trained on.
        for part in ("train", "val"):
            shutil.copytree(tree / name, tmp_path / "data" / name / part)
    options = {"steps": 600, "validate_every": 600, "batch_size": 24, "weight_decay": 0.01}
    frozen(data=tmp_path / "data", **options)
    model = DGModel.load(tmp_path / "run/models/a/erm/seed0.safetensors", device="cpu")
    (known, labels), (unseen, _) = images_of(tree, "[bc]"), images_of(tree, "a")
    length = np.linalg.norm(model.transform(known), axis=1).mean()

    def inputs(paths):  # The bias is decayed too, so it is one more weight.
        return np.c_[model.transform(paths) / length, np.ones(len(paths))]

    expected = LogisticRegression(C=1 / (0.01 * 48), fit_intercept=False, tol=1e-8)
    expected = expected.fit(inputs(known), labels).predict_proba(inputs(unseen))
    np.testing.assert_allclose(model.predict_proba(unseen), expected, atol=2e-3)
    assert expected.std() > 0.02


def test_the_backbone_is_left_as_it_is(frozen, tree, tmp_path):
    frozen(weight_decay=0)
    assert set(weights(tmp_path / "run", "a", "erm")) == {"readout.weight", "readout.bias"}
    model = DGModel.load(tmp_path / "run/models/a/erm/seed0.safetensors", device="cpu")
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    images = (torch.tensor(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    expected = tiny_vit(init_values=1.0)(images.permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(model.transform(list(pixels)), expected, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_every_algorithm_that_needs_no_pixels_saves_the_model_that_was_scored(
    device, frozen, tree, tmp_path
):
    names = [name for name, algorithm in ALGORITHMS.items() if algorithm.needs != "pixels"]
    assert set(ALGORITHMS) - set(names) == {"ddaig", "eisnet", "crossgrad"}
    options = {"perturbation": "wfrm", "rho": 0.02, "options": "mldg.meta_test=1,hidden=4"}
    run = frozen(algorithm=names, device=device, steps=20, validate_every=10, **options)
    paths, labels = images_of(tree, "a")
    for trial in run.trials:
        model = DGModel.load(tmp_path / f"run/models/a/{trial.method}/seed0.safetensors")
        assert (model.predict(paths) == labels).sum() == trial.correct
    assert len(run.trials) == len(names)


def test_a_penalty_on_features_has_a_map_to_act_on(frozen, tmp_path):
    for penalty in (0, 1000):
        frozen(f"{penalty}", algorithm="coral", options={"penalty": penalty}, weight_decay=0)
    assert not same(*(weights(tmp_path / out, "a", "coral") for out in ("0", "1000")))


def test_swad_leaves_the_first_steps_out_of_its_average(frozen, monkeypatch):
    valleys, real = [], SWAD.valley
    monkeypatch.setattr(SWAD, "valley", lambda *own: valleys.append(real(*own)) or valleys[-1])
    frozen(algorithm="swad", steps=100, validate_every=None, weight_decay=0)
    assert len(valleys) == 4
    assert valleys[-1].start > 0


def test_the_sources_choose_the_decay_or_rho_unless_it_is_given(frozen):
    methods = frozen(perturbation="none,wfrm").manifest.methods
    assert methods["erm"]["lists"] == {"weight_decay": [0, 1e-5, 1e-4, 1e-3]}
    assert methods["erm+wfrm"]["lists"] == {"rho": [0.05, 0.1, 0.2, 0.4]}
    given = frozen("given", perturbation="none,wfrm", rho=0.3, weight_decay=0.1)
    assert [trial.values for trial in given.trials] == [{}, {}]


def test_each_image_is_encoded_once_even_across_launches(train, tmp_path, monkeypatch):
    counts, real = [], Predictor.outputs

    def counting(predictor, images):
        counts.append(len(images))
        return real(predictor, images)

    def kill(update):
        if update.task == "encoding" and update.done > 24:
            raise KeyboardInterrupt

    train("whole", **FROZEN)
    monkeypatch.setattr(Predictor, "outputs", counting)
    with pytest.raises(KeyboardInterrupt):
        train(**FROZEN, progress=kill, checkpoint_seconds=0)
    train(**FROZEN)
    train(**FROZEN, algorithm="vrex", seeds=2)
    assert sum(counts) == 72
    assert same(*(weights(tmp_path / out, "b", "erm") for out in ("whole", "run")))


def test_a_model_of_all_domains_is_described_and_exported(frozen, cli, tree, tmp_path):
    frozen(target="none", algorithm="coral", weight_decay=0)
    path = tmp_path / "run/models/all/coral/seed0.safetensors"
    assert "coral" in cli("info", path).out
    assert "coral 1/1 seeds" in cli("info", tmp_path / "run").out
    assert cli("export", path, tmp_path / "m.onnx").status == 0
    image = Image.open(tree / "a/ant/0.png").resize((32, 32))
    pixels = np.float32((np.array(image) / 255 - MEAN) / STD).transpose(2, 0, 1)[None]
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    (exported,) = session.run(["probabilities"], {"images": pixels})
    np.testing.assert_allclose(exported, DGModel.load(path).predict_proba(image), atol=1e-4)
