"""A user's own parts, and every built-in method, from fitting to shipping."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime
import pytest
import torch

from fsl_wfrm import FGSM, FewShotClassifier, InputError, evaluate, parts
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.results import load_run
from tests.helpers import DEVICES, documented_code, picture

QUERIES = [picture(label, 9) for label in range(3)]
WFRM = parts.choose_method("wfrm")


def exported(classifier, path):
    classifier.export(path)
    pixels = (np.array(QUERIES) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    inputs = {"images": np.float32(pixels.transpose(0, 3, 1, 2))}
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def test_the_docs_page_runs_as_a_script(toy_store, toy_images, tiny_backbone, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(toy_store, tmp_path / "data/dtd.h5")
    shutil.copytree(toy_images, tmp_path / "photos")
    code, small = documented_code("extending.md", "BitFit"), f"{str(tiny_backbone)!r}"
    small = f"backbone={small}, image_size=32)"
    code = code.replace("shot=5)", f"shot=5, {small}").replace("(mine)", f"(mine, {small}")
    (tmp_path / "script.py").write_text(code.replace("episodes=10", "episodes=2"))
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)

    run = load_run(tmp_path / "runs/mine")
    assert [(row["method"], row["episodes"]) for row in run.summary()] == [
        (name, 2) for name in ("wfrm", "mine", "mixed")
    ]
    assert run.manifest.methods["mine"]["head"] == {"type": "Smoothed", "smoothing": 0.1}
    loaded = FewShotClassifier.load(tmp_path / "mine.safetensors")
    assert loaded.method_ == "custom"
    assert loaded.predict(sorted(toy_images.glob("dog/*"))).tolist() == ["dog"] * 4
    name = "blocks.0.mlp.fc1.bias"
    learned = ModelFile.read(tmp_path / "mine.safetensors").tensors[f"adaptation.{name}"]
    assert (learned - load_backbone(tiny_backbone).model.get_parameter(name)).abs().max() > 0.005


@pytest.mark.parametrize(
    "name",
    ["dipa+wfrm", "ln-tune", "lora+wfrm", "linear-probe+wfrm", "pmf", "protonet-euclidean"],
)
def test_rivals_are_fitted_saved_and_exported(name, tiny, toy_images, tmp_path):
    classifier = tiny(method=name).fit(toy_images)
    expected = classifier.predict_proba(QUERIES)
    frozen = tiny(method="protonet").fit(toy_images).predict_proba(QUERIES)
    assert not np.allclose(expected, frozen, atol=1e-3)
    classifier.save(tmp_path / "model")
    assert ModelFile.read(tmp_path / "model").format_version == 6
    loaded = FewShotClassifier.load(tmp_path / "model")
    assert loaded.method_ == name
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), expected)
    np.testing.assert_allclose(exported(loaded, tmp_path / "model.onnx"), expected, atol=2e-3)


def test_a_linear_probe_can_be_cross_validated(cli, toy_images, tiny_backbone, tmp_path):
    flags = ("--backbone", tiny_backbone, "--image-size", 32, "--out", tmp_path / "m")
    result = cli("fit", toy_images, "--method", "linear-probe", "--validate", *flags)
    assert "Method: linear-probe\nHeld-out accuracy: 100.0% (7 images;" in result.out


class Nearest(parts.Readout):
    def __init__(self, support, members):
        self.support, self.members = support, members

    def logits(self, features):
        distances = (features[:, None] - self.support).square().sum(dim=2)
        return (-distances[:, None] - 1e4 * ~self.members).amax(dim=2)


class NearestState(parts.HeadState):
    def readout(self, support):
        return Nearest(support, torch.arange(self.way).to(self.labels)[:, None] == self.labels)


@dataclass(frozen=True)
class NearestNeighbour:
    def start(self, support, labels, generator):
        return NearestState(labels)


def test_any_readout_predicts_and_exports_but_is_not_saved(tiny, toy_images, tmp_path):
    method = parts.Method(None, NearestNeighbour(), schedule=parts.Schedule(steps=0))
    classifier = tiny(method=method).fit(toy_images)
    images = sorted(toy_images.glob("*/*"))
    assert classifier.predict(images).tolist() == [path.parent.name for path in images]
    probabilities = exported(classifier, tmp_path / "model.onnx")
    np.testing.assert_allclose(probabilities, classifier.predict_proba(QUERIES), atol=1e-3)
    with pytest.raises(InputError, match="cannot hold a Nearest"):
        classifier.save(tmp_path / "model")


@pytest.mark.parametrize("device", DEVICES)
def test_a_users_python_runs_at_every_step(device, tiny_backbone):
    calls = []

    @dataclass(frozen=True)
    class Counted(parts.Perturbation):
        def epsilon(self, loss_fn, features):
            calls.append(features.sum().item())
            return torch.zeros_like(features)

    method = replace(WFRM, perturbation=Counted(1), schedule=parts.Schedule(steps=9))
    encoder = ViTEncoder(load_backbone(tiny_backbone), 32, device)
    fine_tune(encoder, method, torch.from_numpy(np.array(QUERIES * 2)), torch.arange(6) // 2)
    assert len(set(calls)) == 9


@dataclass(frozen=True)
class HoldsATensor(parts.LayerNorms):
    weight: torch.Tensor


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"adapter": parts.LoRA}, "adapter must be an instance of a dataclass"),
        ({"head": None}, "head must be"),
        ({"perturbation": "wfrm"}, "that is a Perturbation"),
        ({"schedule": parts.Views()}, "that is a Schedule"),
        ({"adapter": type("Undecorated", (parts.LoRA,), {})()}, "dataclass"),
        ({"adapter": HoldsATensor(torch.ones(2))}, "fields of HoldsATensor"),
        ({"adapter": None, "views": parts.Views(crop=0.1)}, "Views need an adapter"),
    ],
)
def test_bad_parts_are_refused(changes, phrase):
    with pytest.raises(InputError, match=phrase):
        replace(WFRM, **changes)


def test_a_run_notices_changed_settings_and_a_method_with_nothing_to_learn(
    toy_store, tiny_backbone, tmp_path
):
    def run(method):
        flags = {"backbone": tiny_backbone, "image_size": 32, "steps": 1}
        evaluate(toy_store, {"mine": method}, 1, tmp_path, **flags)

    with pytest.raises(InputError, match="nothing to learn"):
        run(parts.Method(None, parts.EuclideanPrototypes()))
    run(replace(WFRM, adapter=parts.LoRA(2)))
    with pytest.raises(InputError, match="mine adapter rank is 2 in one and 3"):
        run(replace(WFRM, adapter=parts.LoRA(3)))


@dataclass(frozen=True)
class Textbook(parts.Perturbation):
    def epsilon(self, loss_fn, features):
        loss_fn(features).backward()
        return self.rho * features.grad.sign()


@pytest.mark.parametrize("name", ["ett", "pmf", "linear-probe"])
def test_a_perturbation_may_use_backward(name, tiny, toy_images):
    ours, theirs = (
        tiny(method=replace(parts.choose_method(name), perturbation=step)).fit(toy_images)
        for step in (FGSM(0.5), Textbook(0.5))
    )
    np.testing.assert_allclose(
        ours.predict_proba(QUERIES), theirs.predict_proba(QUERIES), atol=1e-6
    )


class CarelessState(parts.AdapterState):
    def __init__(self, bias):
        super().__init__()
        self.bias, self.dropout = torch.nn.Parameter(bias), torch.nn.Dropout(0.5)

    def forward(self):
        return parts.Adaptation(edits={"norm.bias": self.dropout(self.bias)})


class LayerState(parts.HeadState):
    def __init__(self, width, labels):
        super().__init__(labels)
        self.layer = torch.nn.Linear(width, self.way, bias=False)

    def readout(self, support):
        return parts.LinearReadout(self.layer.weight, self.layer.bias)


def part(start):
    return dataclass(type("Mine", (), {"start": staticmethod(start)}))()


def test_shared_weights_dropout_and_unseeded_draws_do_no_harm(tiny, toy_images, tmp_path):
    method = parts.Method(
        part(lambda setup: CarelessState(setup.weights["norm.bias"])),
        part(lambda support, labels, _: LayerState(support.shape[1], labels)),
    )
    state = torch.get_rng_state()
    tiny(method=method).fit(toy_images).save(tmp_path / "model")
    assert torch.equal(state, torch.get_rng_state())
    assert ModelFile.read(tmp_path / "model").tensors["adaptation.norm.bias"].all()
    torch.manual_seed(5)
    again, loaded = tiny(method=method).fit(toy_images), FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(again.predict_proba(QUERIES), loaded.predict_proba(QUERIES))
    with pytest.raises(InputError, match="does not keep your own Method"):
        loaded.fit(toy_images)


def head(readout):
    state = type("State", (parts.HeadState,), {"readout": staticmethod(readout)})
    return part(lambda support, labels, _: state(labels))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"adapter": part(lambda setup: parts.Edits({}))}, "Mine has nothing to learn"),
        ({"adapter": part(lambda setup: {})}, "instance of AdapterState, not dict"),
        ({"head": part(lambda *_: None)}, "instance of HeadState"),
        ({"head": head(parts.CosineReadout)}, r"\[1, 3\] logits, not \[1, 8\]"),
        ({"head": head(lambda support: support), "schedule": parts.Schedule(0)}, "of Readout"),
    ],
)
def test_mistakes_in_parts_are_named(changes, phrase, tiny, toy_images):
    with pytest.raises(InputError, match=phrase):
        tiny(method=replace(WFRM, **changes), steps=None).fit(toy_images)
