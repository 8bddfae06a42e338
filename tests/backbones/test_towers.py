"""Models of transformers whose image tower or feature is not the usual one, and their sizes."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.model.model import Predictor
from tests.backbones.families import SIZE, SMALL, TEXT, VIT, save_family
from tests.backbones.test_generic import IMAGES, QUERIES, run_onnx
from tests.helpers import randomise, save_timm_folder, tiny_vit

TOWERS = {"text_config": TEXT, "vision_config": VIT}
EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 32}
BEIT = VIT | {"vocab_size": 8, "use_mask_token": True, "use_shared_relative_position_bias": True}
CLASSIFIERS = {
    "siglip": lambda: hf.SiglipForImageClassification(hf.SiglipConfig(**TOWERS)),
    "clip": lambda: hf.CLIPForImageClassification(hf.CLIPConfig(**TOWERS)),
    "metaclip": lambda: hf.MetaClip2ForImageClassification(hf.MetaClip2Config(**TOWERS)),
    "beit": lambda: hf.BeitForMaskedImageModeling(hf.BeitConfig(**BEIT)),
}
WITH_TEXT = {
    "metaclip": lambda: hf.MetaClip2Model(hf.MetaClip2Config(projection_dim=24, **TOWERS)),
    "align": lambda: hf.AlignModel(hf.AlignConfig(text_config=TEXT, vision_config=EFFICIENTNET)),
    "blip": lambda: hf.BlipModel(hf.BlipConfig(**TOWERS)),
}


def saved(make, folder):
    model = randomise(make())
    if isinstance(model, hf.AlignModel):  # Or its many layers would wash the image out.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight.data *= 2
    model.save_pretrained(folder)
    return model


def what_the_head_reads(model):
    head, seen = getattr(model, "classifier", None) or model.lm_head, []
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(IMAGES)
    return seen[0] if seen[0].ndim == 2 else seen[0].mean(dim=1)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_model_that_was_trained_on_its_patches_gives_their_mean(name, tmp_path):
    expected = what_the_head_reads(saved(CLASSIFIERS[name], tmp_path))
    for source in (tmp_path, tmp_path / "model.safetensors"):
        ours = make_encoder(load_backbone(source, SIZE), SIZE).encode(IMAGES)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", WITH_TEXT)
def test_an_image_tower_gives_its_own_feature(name, tmp_path):
    model = saved(WITH_TEXT[name], tmp_path)
    own = model.vision_model if name == "blip" else model.get_image_features
    ours = make_encoder(load_backbone(tmp_path, SIZE), SIZE).encode(IMAGES)
    assert not torch.allclose(ours[0], ours[1], rtol=1e-3, atol=0)
    torch.testing.assert_close(ours, own(pixel_values=IMAGES).pooler_output, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "make", [*(CLASSIFIERS[name] for name in ("siglip", "clip", "beit")), WITH_TEXT["align"]]
)
def test_they_are_tuned_and_reloaded(make, tiny, toy_images, tmp_path):
    saved(make, tmp_path / "backbone")
    classifier = tiny(method="wfrm-plus", backbone=tmp_path / "backbone", steps=1).fit(toy_images)
    expected = classifier.predict_proba(QUERIES)
    for embed in (False, True):
        classifier.save(tmp_path / "m", embed_backbone=embed)
        loaded = FewShotClassifier.load(tmp_path / "m")
        assert np.array_equal(loaded.predict_proba(QUERIES), expected)


def test_the_mean_patch_is_exported_with_none_of_the_owners_folders(tiny, toy_images, tmp_path):
    saved(CLASSIFIERS["clip"], tmp_path / "backbone")
    classifier = tiny(method="protonet", backbone=tmp_path / "backbone", steps=None, lr=None)
    exported = run_onnx(classifier.fit(toy_images), tmp_path / "m.onnx", QUERIES)
    np.testing.assert_allclose(exported, classifier.predict_proba(QUERIES), atol=1e-4)
    for folder in (tmp_path.name, tmp_path.parent.name, "site-packages"):
        assert folder.encode() not in (tmp_path / "m.onnx").read_bytes()


def test_a_tower_that_lacks_a_tensor_is_refused_without_blaming_the_network(tmp_path):
    saved(WITH_TEXT["metaclip"], tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["vision_model.post_layernorm.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"post_layernorm\.bias is missing"):
        load_backbone(tmp_path, SIZE)


def save_vit(folder, **options):
    hf.ViTModel(hf.ViTConfig(**VIT | options)).save_pretrained(folder)


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda folder: save_vit(folder, image_size=384), 384),
        (lambda folder: save_family("siglip", folder), SIZE),
        (lambda folder: save_family("timm-swin", folder), SIZE),
        (lambda f: save_timm_folder(f, "vit_tiny_patch16_384", depth=1, embed_dim=12), 384),
        (lambda f: save_timm_folder(f, "swinv2_tiny_window8_256", embed_dim=3, depths=[1]), 256),
        (lambda folder: save_family("open-clip", folder), SIZE),
        (lambda folder: save_family("convnext", folder), 224),
        (lambda folder: save_family("timm-resnet", folder), 224),
        (lambda folder: save_family("dinov2-giant", folder), 224),
        (lambda folder: save_timm_folder(folder, "vit_small_patch14_dinov2", **SMALL), 224),
    ],
)
def test_only_a_model_of_a_fixed_size_has_its_own_default(save, expected, tmp_path):
    save(tmp_path)
    backbone = load_backbone(tmp_path, None)
    assert backbone.default_size == expected
    assert backbone.fingerprint() == load_backbone(tmp_path, expected).fingerprint()


@pytest.mark.parametrize(("patch", "expected"), [(8, 224), (12, 48)])
def test_a_lone_file_has_its_own_size_only_if_224_is_impossible(patch, expected, tmp_path):
    torch.save(tiny_vit(img_size=48, patch_size=patch, embed_dim=64).state_dict(), tmp_path / "w")
    assert load_backbone(tmp_path / "w", None).default_size == expected


def test_fit_takes_a_fixed_size_from_its_backbone(toy_images, tmp_path):
    save_vit(tmp_path, image_size=48)
    FewShotClassifier("protonet", backbone=tmp_path).fit(toy_images).save(tmp_path / "m")
    assert ModelFile.read(tmp_path / "m").description["preprocessing"]["image_size"] == 48


def test_a_size_is_refused_as_the_backbone_loads(tiny_backbone, tmp_path):
    with pytest.raises(InputError, match=r"multiple of the patch size.*Use 32 or 40"):
        load_backbone(tiny_backbone, 35)
    save_family("convnext", tmp_path)
    with pytest.raises(InputError, match="cannot take images of 3 pixels"):
        load_backbone(tmp_path, 3)


def test_an_overflow_in_float16_names_its_remedy(tiny, toy_images, tmp_path):
    weights = save_timm_folder(tmp_path / "convolutional", "test_resnet").state_dict()
    weights["conv1.0.weight"] *= 1e6
    save_file(weights, tmp_path / "convolutional/model.safetensors")
    backbone = load_backbone(tmp_path / "convolutional", SIZE)
    assert make_encoder(backbone, SIZE).encode(IMAGES).isfinite().all()
    with pytest.raises(InputError, match=r"not finite.*--precision fp32"):
        make_encoder(backbone, SIZE, dtype=torch.float16)

    weights = tiny_vit(embed_dim=64).state_dict()
    weights["blocks.0.mlp.fc1.weight"] *= 1e6
    save_file(weights, tmp_path / "vit.safetensors")
    tiny(backbone=tmp_path / "vit.safetensors", precision="fp32").fit(toy_images).save(
        tmp_path / "m"
    )
    with pytest.raises(DivergenceError, match=r"not finite.*--precision fp32"):
        Predictor(ModelFile.read(tmp_path / "m").model(), dtype=torch.float16).outputs(IMAGES)
    with pytest.raises(DivergenceError, match="--precision fp32"):
        tiny(backbone=tmp_path / "vit.safetensors", precision="fp16").fit(toy_images)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sharded", [0.02896, 0.39761, 0.57343]), ("siglip", [0.34974, 0.24296, 0.4073])],
)
def test_a_model_from_before_these_were_mended_predicts_as_it_did(name, expected, tmp_path):
    """The samples are of format 5. Both read the pooler, and ignore the processor's rescaling."""
    stored = Path(__file__).with_name("stored")
    classifier = FewShotClassifier.load(stored / f"{name}.safetensors", backbone=stored / name)
    classifier.save(tmp_path / "again")
    for model in (classifier, FewShotClassifier.load(tmp_path / "again")):
        np.testing.assert_allclose(model.predict_proba(QUERIES[:1]), [expected], atol=1e-4)
