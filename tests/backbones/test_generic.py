"""Every family of backbone, against its own library."""

import copy
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from fsl_wfrm import DGModel, FewShotClassifier, InputError, evaluate, evaluate_dg
from fsl_wfrm.backbones import Backbone, load_backbone, make_encoder
from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.generic import GenericEncoder
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.backbones.taps import Tap, tapped
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.parts import LayerNorms, choose_method
from tests.backbones.families import FAMILIES, SIZE, save_family
from tests.dg.helpers import write_domains
from tests.helpers import DEVICES, picture, save_timm_folder, tiny_vit

IMAGES = torch.randn(6, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 0, 1, 1])
QUERIES = [picture(label, 9) for label in range(3)]
TUNED = ["ln-tune+wfrm@rho=0.5", "lora+wfrm@rho=0.5", "full+wfrm@rho=0.5", "pmf", "wfrm-plus"]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    made = {}

    def make(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = folder, save_family(name, folder)
        return made[name]

    return make


def run_onnx(classifier, path, images):
    classifier.export(path)
    size, pixels = classifier.image_size, classifier._model.preprocessing()
    batch = np.stack([image.resize((size, size), Image.Resampling.BICUBIC) for image in images])
    batch = np.float32((batch / 255 - pixels["mean"]) / pixels["std"]).transpose(0, 3, 1, 2)
    return onnxruntime.InferenceSession(path).run(["probabilities"], {"images": batch})[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_feature_is_the_librarys_own(name, family):
    folder, own = family(name)
    encoder = make_encoder(load_backbone(folder, SIZE), SIZE)
    torch.testing.assert_close(encoder.encode(IMAGES), own(IMAGES), rtol=1e-4, atol=1e-4)

    feature, tokens = encoder.by_depth(IMAGES, range(1, encoder.depth + 1))
    torch.testing.assert_close(feature, own(IMAGES), rtol=1e-4, atol=1e-4)
    assert len(tokens) >= 2
    for token, patches in tokens.values():
        assert patches.shape[1] in (1, 4, 16, 64, 256)
        assert (token is not None) == name.endswith(("clip", "dinov3", "giant", "eva"))


@pytest.mark.parametrize(
    ("name", "mean"),
    [("siglip", 0.5), ("clip", 0.48145466), ("timm-siglip", 0.5), ("open-clip", 0.1)],
)
def test_each_brings_its_own_normalisation(name, mean, family):
    assert load_backbone(family(name)[0], SIZE).conventions.mean[0] == mean


@pytest.mark.parametrize("name", ["timm-swin", "timm-resnet", "timm-siglip"])
def test_tokens_by_depth_are_timms_intermediates(name, family):
    backbone = load_backbone(family(name)[0], SIZE)
    encoder = make_encoder(backbone, SIZE)
    (own,) = backbone.model.forward_intermediates(IMAGES, 1, norm=True, intermediates_only=True)
    _, patches = encoder.by_depth(IMAGES, [encoder.depth])[1][encoder.depth]
    torch.testing.assert_close(patches, own.flatten(2).mT, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("grid", [2, 3, 4, 7, 14])
def test_the_layout_is_adaptive_pooling(grid):
    model = tiny_vit(img_size=8 * grid)
    images = F.interpolate(IMAGES, 8 * grid)
    (patches,) = model.forward_intermediates(images, [1], norm=True, intermediates_only=True)
    cells = F.adaptive_avg_pool2d(patches, 4).flatten(2).mT
    expected = F.normalize((cells - cells.mean(dim=1, keepdim=True)).flatten(1))
    encoder = ViTEncoder(Backbone("tiny", model, Conventions()), 8 * grid)
    torch.testing.assert_close(tapped(encoder, [Tap("layout", 2)], images), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TUNED)
def test_on_a_plain_vit_both_encoders_train_alike(name, device):
    backbone = Backbone("tiny", tiny_vit(depth=3, init_values=1.0), Conventions())
    method, results = choose_method(name, steps=4, lr=1e-3), []
    if name == "wfrm-plus":  # On the generic encoder, its own adapter must turn into this one.
        methods = replace(method, adapter=LayerNorms()), method
    else:
        methods = method, method
    for kind, method in zip((ViTEncoder, GenericEncoder), methods, strict=True):
        encoder = kind(backbone, SIZE, device, torch.float64)
        fitted = fine_tune(encoder, method, IMAGES, LABELS)
        results.append((fitted.losses, fitted.logits(fitted.features(encoder, IMAGES.flip(3)))))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-7)
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["siglip", "swin", "resnet", "timm-eva", "timm-convnext"])
def test_chunks_are_exact_and_the_backbone_never_changes(name, family):
    backbone = load_backbone(family(name)[0], SIZE)
    before, encoder = copy.deepcopy(backbone.model.state_dict()), make_encoder(backbone, SIZE)
    for method in (choose_method(own, steps=3, lr=1e-3) for own in TUNED):
        if not method.lacks(encoder):
            whole, parts = (
                fine_tune(encoder, method, IMAGES, LABELS, chunking=chunking).losses
                for chunking in (Chunking(12, 12), Chunking(3, 3))
            )
            assert parts == pytest.approx(whole, rel=1e-3)
            assert len(set(whole)) == 3
    torch.testing.assert_close(backbone.model.state_dict(), before, rtol=0, atol=0)


def test_a_weight_that_is_named_like_an_edit_is_tuned(tmp_path):
    sizes = {"embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 2}
    transformers.Swinv2Model(transformers.Swinv2Config(**sizes)).save_pretrained(tmp_path)
    encoder = make_encoder(load_backbone(tmp_path, SIZE), SIZE)
    edits = fine_tune(encoder, choose_method("full", steps=1), IMAGES, LABELS).adaptation.edits
    (name,) = (name for name in edits if name.endswith("logit_scale"))
    assert not torch.equal(edits[name], encoder.weights[name])


def test_a_model_that_takes_more_than_an_image_is_refused_for_that(tmp_path):
    transformers.Siglip2VisionConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="more than an image"):
        load_backbone(tmp_path, SIZE)


def test_batch_norms_are_tuned_as_torch_would_tune_them(family):
    backbone = load_backbone(family("timm-resnet")[0], SIZE)
    model = copy.deepcopy(backbone.model).double()
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    learned = [p.requires_grad_() for norm in norms for p in norm.parameters()]
    optimiser, expected = torch.optim.AdamW(learned, lr=3e-3), []
    for _ in range(3):
        features = model(IMAGES.double())
        means = torch.stack([features[label == LABELS].mean(dim=0) for label in range(3)])
        loss = F.cross_entropy(10 * F.normalize(features) @ F.normalize(means).T, LABELS)
        optimiser.zero_grad(), loss.backward(), optimiser.step()
        expected.append(loss.item())
    encoder = make_encoder(backbone, SIZE, dtype=torch.float64)
    fitted = fine_tune(encoder, choose_method("ln-tune", steps=3), IMAGES, LABELS)
    assert fitted.losses == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_reloads_with_or_without_its_backbone(name, family, tiny, toy_images, tmp_path):
    folder = shutil.copytree(family(name)[0], tmp_path / "backbone")
    classifier = tiny(method="wfrm-plus", backbone=folder, steps=1).fit(toy_images)
    expected = classifier.predict_proba(QUERIES)
    classifier.save(tmp_path / "small"), classifier.save(tmp_path / "whole", embed_backbone=True)
    assert np.array_equal(
        FewShotClassifier.load(tmp_path / "small").predict_proba(QUERIES), expected
    )
    shutil.rmtree(folder)
    assert np.array_equal(
        FewShotClassifier.load(tmp_path / "whole").predict_proba(QUERIES), expected
    )
    assert str(tmp_path).encode() not in (tmp_path / "whole").read_bytes()
    other = family("timm-resnet" if name == "resnet" else "resnet")[0]
    with pytest.raises(InputError, match="different backbone"):
        FewShotClassifier.load(tmp_path / "small", backbone=other)


@pytest.mark.parametrize(("name", "method"), [("clip", "lora"), ("timm-resnet", "wfrm-plus")])
def test_a_model_exports(name, method, family, tiny, toy_images, tmp_path):
    classifier = tiny(method=method, backbone=family(name)[0]).fit(toy_images)
    exported = run_onnx(classifier, tmp_path / "m.onnx", QUERIES)
    np.testing.assert_allclose(exported, classifier.predict_proba(QUERIES), atol=1e-3)


def test_a_model_of_transformers_pickles(family, tiny, toy_images):
    classifier = tiny(method="wfrm-plus", backbone=family("clip")[0], steps=1).fit(toy_images)
    expected = classifier.predict_proba(QUERIES)
    assert np.array_equal(pickle.loads(pickle.dumps(classifier)).predict_proba(QUERIES), expected)
    encoder = make_encoder(load_backbone(family("clip")[0], SIZE), SIZE)
    assert torch.equal(pickle.loads(pickle.dumps(encoder)).encode(IMAGES), encoder.encode(IMAGES))


def test_another_thread_never_sees_an_episodes_tensors(family):
    backbone, seen = load_backbone(family("timm-resnet")[0], SIZE), []
    encoder, before = make_encoder(backbone, SIZE), backbone.fingerprint()
    edits = {"bn1.weight": torch.zeros_like(encoder.weights["bn1.weight"])}
    watch = torch.nn.modules.module.register_module_forward_hook
    with watch(lambda *_: seen.append(backbone.fingerprint()) if not seen else None):
        encoder.encode(IMAGES, replace(UNADAPTED, edits=edits))
    assert seen == [before]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("cait_xxs24_224", {"patch_size": 8, "embed_dim": 16, "depth": 3}),
        ("twins_pcpvt_small", {"embed_dims": [40] * 4, "depths": [1] * 4}),
    ],
)
def test_the_blend_runs_where_stages_are_unusual(name, sizes, tiny, toy_images, tmp_path):
    save_timm_folder(tmp_path, name, img_size=SIZE, **sizes)
    classifier = tiny(method="wfrm-plus", backbone=tmp_path, steps=1).fit(toy_images)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES).sum(axis=1), 1, rtol=1e-5)


def test_a_model_outlives_transformers_names_for_its_layers(family, tiny, toy_images, tmp_path):
    tiny(method="lora", backbone=family("swin")[0]).fit(toy_images).save(tmp_path / "m")
    file = ModelFile.read(tmp_path / "m")

    def older(named):
        return {key.replace("q_proj", "self.query"): value for key, value in named.items()}

    backbone = file.description["backbone"]
    description = file.description | {"backbone": backbone | {"edited": older(backbone["edited"])}}
    aged = replace(file, tensors=older(file.tensors), description=description)
    assert aged.tensors.keys() != file.tensors.keys()
    torch.testing.assert_close(aged.model().adaptation.edits, file.model().adaptation.edits)


def test_a_method_that_cannot_run_names_those_that_can(
    family, toy_store, tiny, toy_images, tmp_path
):
    options = {"backbone": family("timm-resnet")[0], "image_size": SIZE}
    with pytest.raises(InputError, match=r"ett cannot run.*plain ViT.*ln-tune") as error:
        evaluate(toy_store, "protonet,ett", 1, tmp_path / "run", **options)
    assert "lora" not in str(error.value)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=r"lora cannot run.*attention"):
        tiny(method="lora", **options).fit(toy_images)
    assert len(tiny(method="auto", **options).fit(toy_images).predict(QUERIES)) == 3


def test_dg_trains_a_model_of_transformers(family, tmp_path):
    tree = write_domains(tmp_path / "tree")
    options = {"backbone": family("swin")[0], "image_size": SIZE, "steps": 2, "batch_size": 4}
    (trial,) = evaluate_dg(tree, tmp_path / "run", target="a", precision="fp32", **options).trials
    paths = sorted(tree.glob("a/*/*"))
    labels = DGModel.load(tmp_path / "run/models/a/erm/seed0.safetensors").predict(paths)
    assert (labels == [path.parent.name for path in paths]).sum() == trial.correct


def test_the_memory_estimate_is_what_a_further_image_keeps(family):
    encoder = make_encoder(load_backbone(family("timm-resnet")[0], SIZE), SIZE)
    stem = 4 * encoder.backbone.model.bn1.num_features * (SIZE // 2) ** 2
    assert 2 * stem < encoder.graph_bytes(UNADAPTED) < 30 * stem


LARGE = pytest.mark.skipif(
    not os.environ.get("FSL_WFRM_LARGE_WEIGHTS"), reason="set FSL_WFRM_LARGE_WEIGHTS=1 to download"
)


@LARGE
@pytest.mark.weights
@pytest.mark.parametrize(
    "name",
    [
        "google/siglip-base-patch16-224",
        "microsoft/swin-tiny-patch4-window7-224",
        "timm/resnet18.tv_in1k",
        "timm/vit_small_patch16_224.dino",
    ],
)
def test_real_weights_from_photographs_to_onnx(name, flowers, tmp_path):
    held_out = [Image.open(paths[-1]).convert("RGB") for paths in flowers.values()]
    squares = [image.resize((224, 224), Image.Resampling.BICUBIC) for image in held_out[:2]]
    if name.startswith("timm/"):
        own = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        pixels = timm.data.resolve_model_data_config(own) | {"crop_pct": 1.0}
        expected = own(torch.stack(list(map(timm.data.create_transform(**pixels), squares))))
    else:
        own = transformers.AutoModel.from_pretrained(name)
        pixels = transformers.AutoImageProcessor.from_pretrained(name)(squares, return_tensors="pt")
        expected = getattr(own, "get_image_features", own)(**pixels).pooler_output
    ours = make_encoder(load_backbone(name), 224).encode(torch.from_numpy(np.stack(squares)))
    print(name, "largest difference", float((ours - expected.detach()).abs().max()))
    torch.testing.assert_close(ours, expected, rtol=0, atol=5e-4)

    paths = [path for paths in flowers.values() for path in paths[:3]]
    classifier = FewShotClassifier("wfrm-plus", backbone=name, steps=1)
    classifier.fit(paths, [path.parent.name for path in paths]).save(tmp_path / "m")
    loaded = FewShotClassifier.load(tmp_path / "m")
    probabilities = loaded.predict_proba(held_out)
    np.testing.assert_array_equal(probabilities, classifier.predict_proba(held_out))
    print(name, "right:", (probabilities.argmax(axis=1) == range(5)).sum(), "of 5")
    assert (probabilities.argmax(axis=1) == range(5)).sum() >= 3
    exported = run_onnx(loaded, tmp_path / "m.onnx", held_out)
    np.testing.assert_allclose(exported, probabilities, atol=1e-3)
