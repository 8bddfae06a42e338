"""Backbones going in, and model files coming out."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from sklearn.neighbors import NearestNeighbors

from fsl_wfrm import DGModel, FewShotClassifier, InputError
from fsl_wfrm.backbones.modules import build_module
from fsl_wfrm.dg.network.backbones import choose_extractor
from fsl_wfrm.dg.network.scoring import svm
from fsl_wfrm.dg.recipes import RECIPES
from fsl_wfrm.report.overall import decathlon_score
from fsl_wfrm.results import load_run
from tests.dg.helpers import CLASSES, flags, same, weights, write_decathlon, write_domains
from tests.helpers import DEVICES, documented_code, save_timm_folder, tiny_vit

MODEL = "run/models/a/erm+wfrm/seed0.safetensors"


def load_extractor(name, size, weights=None):
    return choose_extractor(RECIPES["default"], name, weights, None, size)


@pytest.mark.parametrize(
    "kind", ["convnet", "domainbed-convnet", "test_resnet", "test_vit", "offsets"]
)
def test_the_model_file_gives_the_reported_accuracy_and_exports(
    kind, tree, tmp_path, cli, tiny_backbone
):
    options = {"backbone": kind, "weights": "random", "image_size": 32, "lr": 0.01}
    if kind == "offsets":
        options = {"backbone": tiny_backbone, "image_size": 32}
    given = flags(target="a", perturbation="wfrm", rho=0.1, **options)
    assert cli("dg", tree, "--out", tmp_path / "run", *given).status == 0
    (row,) = cli("report", tmp_path / "run", "--format", "json").json()
    model = tmp_path / MODEL
    predictions = cli("predict", model, tree / "a", "--format", "json").json()
    hits = [f"/{p['label']}/" in p["path"] for p in predictions]
    assert 100 * np.mean(hits) == pytest.approx(row["accuracy"])
    assert "erm+wfrm" in cli("info", model).out
    assert "erm+wfrm 1/1 seeds" in cli("info", tmp_path / "run").out
    if kind in ("test_vit", "domainbed-convnet"):
        return  # Exporting is slow, and the others cover both kinds of layer.

    assert cli("export", model, tmp_path / "m.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    pixels, paths = json.loads(metadata["preprocessing"]), [p["path"] for p in predictions]
    images = np.array([Image.open(path).resize((32, 32)) for path in paths]) / 255
    images = np.float32((images - pixels["mean"]) / pixels["std"]).transpose(0, 3, 1, 2)
    (exported,) = session.run(["probabilities"], {"images": images})
    assert json.loads(metadata["classes"]) == list(CLASSES)
    np.testing.assert_allclose(exported, DGModel.load(model).predict_proba(paths), atol=1e-4)


def test_the_documented_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_domains(tmp_path / "pacs", ["photo", "sketch", "cartoon"])
    shutil.copy(tmp_path / "pacs/photo/ant/0.png", tmp_path / "new_sketch.png")
    code = documented_code("python.md", "evaluate_dg(")
    scope = {}
    exec(code.replace('recipe="pacs"', 'backbone="convnet", image_size=16, steps=2'), scope)
    assert len(scope["run"].trials) == 3


def test_each_class_refuses_the_others_model(train, tmp_path, toy_model):
    train(target="a", perturbation="wfrm")
    with pytest.raises(InputError, match="DGModel loads it"):
        FewShotClassifier.load(tmp_path / MODEL)
    with pytest.raises(InputError, match="FewShotClassifier loads it"):
        DGModel.load(toy_model)


def test_a_frozen_vit_starts_as_timms_and_learns_only_offsets(train, tmp_path, tiny_backbone):
    images = torch.randn(2, 3, 32, 32)
    built = load_extractor(str(tiny_backbone), 32).build()
    torch.testing.assert_close(built(images), tiny_vit(init_values=1.0)(images))
    options = {"algorithm": "erm,feature-critic,metareg", "heterogeneous": True}
    train(target="a", backbone=tiny_backbone, image_size=32, **options)
    for name in options["algorithm"].split(","):
        learned = weights(tmp_path / "run", name)
        assert list(learned) == ["adaptation.offsets"]
        assert learned["adaptation.offsets"].any()


@pytest.mark.parametrize("as_file", [False, True])
def test_timm_weights_load_from_a_folder_or_a_file(as_file, tmp_path):
    model = save_timm_folder(tmp_path / "model", "test_convnext")
    source = ("test_convnext", 32, str(tmp_path / "model/model.safetensors"))
    built = load_extractor(*source if as_file else (str(tmp_path / "model"), 32)).build()
    images = torch.randn(2, 3, 32, 32)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    torch.testing.assert_close(built(images), expected)
    with pytest.raises(InputError, match="do not fit"):
        load_extractor("test_resnet", *source[1:]).build()


@pytest.mark.weights
def test_the_real_resnet_equals_timms():
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    built = load_extractor("timm/resnet18.a1_in1k", 64).build()
    torch.testing.assert_close(built(images), model(images), atol=1e-4, rtol=1e-4)


def test_domainbeds_digit_network_is_written_out():
    extractor = choose_extractor(RECIPES["domainbed-mnist"], None, None, None, None)
    built, functional = extractor.build(), torch.nn.functional
    w, x = built.body.state_dict(), (images := torch.rand(2, 3, 28, 28))
    for i, (channels, stride) in enumerate([(64, 1), (128, 2), (128, 1), (128, 1)]):
        assert w[f"{3 * i}.weight"].shape == (channels, x.shape[1], 3, 3)
        x = functional.conv2d(x, w[f"{3 * i}.weight"], w[f"{3 * i}.bias"], stride, padding=1)
        x = functional.group_norm(x.relu(), 8)
    torch.testing.assert_close(built(images), x.mean(dim=(2, 3)))
    assert extractor.weights is None


def test_alexnets_features_are_its_fc7(tmp_path):
    model, images = torchvision.models.alexnet().eval(), torch.randn(2, 3, 64, 64)
    save_file(model.state_dict(), tmp_path / "alexnet")
    after, before = (
        load_extractor(name, 64, str(tmp_path / "alexnet")).build()(images)
        for name in ("alexnet", "alexnet-before-relu")
    )
    torch.testing.assert_close(model.classifier[6](after), model(images))
    torch.testing.assert_close(before.relu(), after)
    assert before.min() < 0


@pytest.mark.parametrize(
    "architecture",
    [
        {"name": "local-dir:/x", "arguments": {}},
        {"name": "test_resnet", "arguments": {"checkpoint_path": "/x"}},
    ],
)
def test_a_stored_architecture_cannot_make_timm_read_files(architecture):
    with pytest.raises(InputError, match=r"has no model|multiple values"):
        build_module("x", {"type": "timm", **architecture}, 32, {})


@pytest.mark.parametrize("freeze", [False, True])
def test_only_the_named_parts_change(freeze, train, tmp_path):
    start = save_timm_folder(tmp_path / "model", "test_resnet").state_dict()
    options = {"tune": "layer3,layer4", "freeze_batch_norm": freeze, "lr": 1e-3}
    train(target="a", backbone=tmp_path / "model", **options)
    end = weights(tmp_path / "run", "a", "erm")
    changed = [k for k in start if not torch.equal(end.get(f"backbone.{k}", start[k]), start[k])]
    assert {key.split(".")[0] for key in changed} == {"layer3", "layer4"}
    assert any("running_mean" in key for key in changed) != freeze


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_trains_close_to_float32(device, train):
    options = {"target": "a", "perturbation": "wfrm", "steps": 3, "device": device}
    runs = [train(precision, precision=precision, **options) for precision in ("fp32", "bf16")]
    exact, fast = (run.trials[0].curves["perturbed_loss"] for run in runs)
    assert fast != exact
    assert fast == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("device", DEVICES)
def test_in_bfloat16_each_step_sees_the_weights_of_the_last(device, train, tree, tmp_path):
    options = {"optimiser": "adam", "lr": 0.002, "steps": 40, "augmentation": "none"}
    (trial,) = train(target="a", precision="bf16", device=device, **options).trials
    assert trial.curves["clean_loss"][-1] < 0.3
    paths = sorted(tree.glob("a/*/*"))
    labels = DGModel.load(tmp_path / "run/models/a/erm/seed0.safetensors").predict(paths)
    assert np.mean(labels == [path.parent.name for path in paths]) > 0.7 < trial.accuracy / 100


def test_decathlons_score_gives_the_published_figure():
    accuracies = {"aircraft": 20.94, "dtd": 38.88, "vgg-flowers": 58.53, "ucf101": 50.82}
    assert decathlon_score(accuracies) == pytest.approx(344.0, abs=0.05)
    assert decathlon_score({"svhn": 100 - 3.45, "gtsrb": 100}) == pytest.approx(1250)


def test_a_heterogeneous_run_on_decathlons_layout(cli, tmp_path):
    targets = {"aircraft": 2, "dtd": 3, "vgg-flowers": 2, "ucf101": 2}
    root = write_decathlon(tmp_path / "vd", {"imagenet12": 4, "svhn": 2, "gtsrb": 3} | targets)
    given = flags(algorithm="erm,feature-critic", lr=1e-3)
    outcome = cli("dg", root, "--out", tmp_path / "run", *given)
    assert "Decathlon score" in outcome.out, outcome.err
    rows = cli("report", tmp_path / "run", "--format", "json", "--overall").json()
    assert len(rows) == 5 * 2 * 2
    own = {row["dataset"]: row for row in rows if row["method"] == "feature-critic@knn"}
    accuracies = {name: own[name]["accuracy"] for name in targets}
    assert own["overall"]["decathlon_score"] == pytest.approx(decathlon_score(accuracies))

    # The saved extractor gives the reported figure through a nearest-neighbour vote of our own.
    path = tmp_path / "run/models/feature-critic/seed0.safetensors"
    fitted, scored = (sorted(root.glob(f"data/dtd/{part}/*/*")) for part in ("train", "val"))
    model, labels = DGModel.load(path), np.repeat([0, 1, 2], 6)
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(model.transform(fitted))
    votes = [
        np.bincount(labels[row]).argmax() for row in search.kneighbors(model.transform(scored))[1]
    ]
    assert 100 * np.mean(votes == labels) == pytest.approx(accuracies["dtd"])

    cli("predict", path, scored[0]).assert_refused("no classifier")
    assert cli("export", path, tmp_path / "m.onnx").status == 0
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_outputs()[0].name == "features"
    given = flags(algorithm="pretrained", backbone=path, target="dtd")
    cli("dg", root, "--out", tmp_path / "again", *given)
    assert same(
        weights(tmp_path / "again", "pretrained"), weights(tmp_path / "run", "feature-critic")
    )

    # Each target costs an SVM's search, so the other algorithms get one.
    given = flags(algorithm="pretrained,crossgrad,reptile,metareg", lr=1e-3, target="dtd")
    cli("dg", root, "--out", tmp_path / "one", *given)
    assert len(cli("report", tmp_path / "one", "--format", "json").json()) == 4 * 2
    sources = load_run(tmp_path / "one").manifest.settings["domains"]
    assert list(sources) == ["gtsrb", "imagenet12", "svhn"]


def test_the_svm_searches_both_kernels():
    points = np.random.default_rng(0).normal(0, 0.1, (40, 2))
    labels = np.arange(40) % 2
    points[:, 0] += labels
    search = svm(points, labels)
    tried = {(p["kernel"], p["C"], p.get("gamma")) for p in search.cv_results_["params"]}
    kernels = [("linear", None), ("rbf", 1e-3), ("rbf", 1e-4)]
    assert tried == {(kind, cost, gamma) for kind, gamma in kernels for cost in (1, 10, 100, 1000)}
    assert search.predict([[0, 0], [1, 0]]).tolist() == [0, 1]


def test_every_unreadable_image_is_named(train, tree, tmp_path):
    train(target="a", perturbation="wfrm")
    model = DGModel.load(tmp_path / MODEL)
    (tmp_path / "torn.png").write_bytes(b"no image")
    images = [tmp_path / "torn.png", tree / "a/ant/0.png", tmp_path / "absent.png"]
    for call in (model.predict, model.transform):
        with pytest.raises(InputError, match=r"(?s)2 image.*torn\.png.*absent\.png"):
            call(images)
