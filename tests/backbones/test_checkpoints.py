"""Checkpoints as people save them, and the same features from any of them."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed

from fsl_wfrm import InputError
from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.backbones.configs import pixels_of
from fsl_wfrm.backbones.metatrained import BackboneFile
from fsl_wfrm.backbones.plainvit import Conventions
from tests.backbones.families import SIZE, VIT, save_family
from tests.helpers import randomise, save_timm_folder, tiny_vit

VIT_WEIGHTS, OTHER = (
    tiny_vit(s, embed_dim=64, depth=4, init_values=1.0).state_dict() for s in (0, 1)
)


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def renamed(rename):
    return {rename(key): tensor for key, tensor in VIT_WEIGHTS.items()}


def chunked(key):
    return f"blocks.{int(key.split('.')[1]) // 2}.{key[7:]}" if key.startswith("blocks.") else key


def features(source, size=SIZE):
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return make_encoder(load_backbone(source, size), size).encode(images), images


@pytest.fixture
def saved(tmp_path):
    def save(content, name="weights.pth"):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    return save


FORMS = {
    "lightning": {
        "state_dict": under("net.encoder.", VIT_WEIGHTS) | {"net.fc.weight": torch.ones(2)}
    },
    "compiled": under("_orig_mod.", VIT_WEIGHTS),
    "compiled-in-ddp": {"model": under("module._orig_mod.", VIT_WEIGHTS), "epoch": 3},
    "each-block-compiled": renamed(lambda key: key.replace(".attn.", "._orig_mod.attn.")),
    "dinov2-chunks": {"teacher": under("backbone.", renamed(chunked))},
    "dinov2-training": {
        "model": under("teacher.backbone.", OTHER) | under("student.backbone.", VIT_WEIGHTS)
    },
    "ibot": {"state_dict": VIT_WEIGHTS | {"masked_embed": torch.zeros(1, 64)}},
    "beside-an-average": {"state_dict_ema": OTHER, "state_dict": VIT_WEIGHTS},
    "around-an-average": VIT_WEIGHTS | {"ema": OTHER},
    "beside-a-momentum": under("momentum_backbone.", OTHER) | under("backbone.", VIT_WEIGHTS),
    "beside-a-teacher": {"state_dict": under("teacher.", OTHER) | under("backbone.", VIT_WEIGHTS)},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_backbone_is_found_wherever_it_lies(form, saved):
    expected = load_backbone(saved(VIT_WEIGHTS, "bare.pth")).fingerprint()
    assert load_backbone(saved(FORMS[form])).fingerprint() == expected


def test_the_user_chooses_among_several_copies(saved):
    expected = load_backbone(saved(OTHER, "bare.pth")).fingerprint()
    path = saved(FORMS["dinov2-training"])
    assert load_backbone(f"{path}@part=teacher").fingerprint() == expected
    with pytest.raises(InputError, match=r"under: model.teacher.backbone, model.student.backbone"):
        load_backbone(f"{path}@part=tutor")

    path = saved({"state_dict": under("base.", VIT_WEIGHTS) | under("momentum.", OTHER)})
    with pytest.raises(InputError, match=r"@part=state_dict.momentum"):
        load_backbone(path)
    assert load_backbone(f"{path}@part=state_dict.momentum").fingerprint() == expected


def test_copies_under_private_names_stay_apart(saved):
    path = saved(under("_online.", VIT_WEIGHTS) | under("_target.", OTHER))
    expected = load_backbone(saved(VIT_WEIGHTS, "bare.pth")).fingerprint()
    assert load_backbone(f"{path}@part=_online").fingerprint() == expected


def test_a_part_is_chosen_in_a_folder_too(tmp_path):
    student = save_timm_folder(tmp_path, "test_resnet").state_dict()
    teacher = randomise(timm.create_model("test_resnet"), seed=1).state_dict()
    save_file(
        under("student.", student) | under("teacher.", teacher), tmp_path / "model.safetensors"
    )
    found = load_backbone(f"{tmp_path}@part=teacher").model.conv1.state_dict()
    assert torch.equal(found["0.weight"], teacher["conv1.0.weight"])


def test_a_path_with_an_at_sign_is_taken_whole(saved):
    path = saved(VIT_WEIGHTS, "epoch@lr=0.1")
    assert load_backbone(path).name == str(path)


@pytest.mark.parametrize("name", ["vit", "dinov2", "swin", "siglip"])
def test_transformers_names_in_memory(name, saved, tmp_path):
    if name in ("swin", "siglip"):
        save_family(name, tmp_path)
    else:
        kind = transformers.AutoConfig.for_model(name, **VIT)
        randomise(transformers.AutoModel.from_config(kind)).save_pretrained(tmp_path)
    path = saved(under("module.", transformers.AutoModel.from_pretrained(tmp_path).state_dict()))
    assert load_backbone(path, SIZE).fingerprint() == load_backbone(tmp_path, SIZE).fingerprint()


def test_a_lone_file_is_given_its_architecture(saved):
    model = randomise(timm.create_model("test_resnet"))
    path = saved({"state_dict": under("model.", model.state_dict())})
    with pytest.raises(InputError, match="@architecture="):
        load_backbone(path)
    ours, images = features(f"{path}@architecture=test_resnet")
    torch.testing.assert_close(ours, model.forward_head(model.forward_features(images), True))


def test_heads_are_dropped_where_timms_own_weights_have_none(saved):
    name, small = "vit_small_patch16_224.dino", {"depth": 1, "embed_dim": 12}
    weights = timm.create_model(name, num_classes=3, **small).state_dict()
    path = saved(weights | {"masked_embed": torch.ones(1), "AuxLogits.fc.bias": torch.ones(1)})
    found = load_backbone(f"{name}@depth=1@embed_dim=12", weights=str(path), whole=True)
    assert torch.equal(found.model.pos_embed, weights["pos_embed"])


def test_timms_own_files_load_as_timm_means_them_to(monkeypatch):
    model = timm.create_model("convnextv2_atto.fcmae", depths=[1] * 4, dims=[4] * 4)
    weights = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    weights["stages.0.unused"] = torch.ones(1)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: weights)
    found = load_backbone("convnextv2_atto.fcmae@depths=[1,1,1,1]@dims=[4,4,4,4]")
    torch.testing.assert_close(found.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include_top": False, "rescale_factor": 1 / 128},
        {"rescale_factor": 1 / 127.5, "rescale_offset": True},
        # As ALIGN's is published.
        {"rescale_factor": 1 / 127.5, "rescale_offset": True, "do_normalize": False},
        {"do_normalize": False, "include_top": False},
        {"do_rescale": False, "rescale_offset": True, "do_normalize": False, "include_top": False},
        {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 56]},
    ],
)
def test_pixels_are_scaled_as_the_models_processor_scales_them(options, tmp_path):
    options = {"do_resize": False, "image_std": [0.4, 0.5, 0.6]} | options
    processor = transformers.EfficientNetImageProcessor(**options)
    processor.save_pretrained(tmp_path)
    pixels = pixels_of(tmp_path, {"model_type": "efficientnet"})
    image = np.random.RandomState(0).randint(0, 256, (8, 8, 3), np.uint8)
    (expected,) = processor(image).pixel_values
    ours = (image / 255 - pixels.mean) / pixels.std
    np.testing.assert_allclose(ours.transpose(2, 0, 1), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rescales", [True, False])
def test_the_usual_processor_gives_its_very_mean_and_deviation(rescales, tmp_path):
    """Runs store these, and refuse to be extended with others."""
    stated = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    transformers.ViTImageProcessor(do_rescale=rescales, **stated).save_pretrained(tmp_path)
    pixels = pixels_of(tmp_path, {"model_type": "vit"})
    assert [list(pixels.mean), list(pixels.std)] == list(stated.values())


def test_a_processor_of_bgr_images_is_refused(tmp_path):
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="BGR"):
        pixels_of(tmp_path, {"model_type": "mobilevit"})


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_plain_vit_in_shards_is_the_same_backbone(suffix, tmp_path):
    model = randomise(transformers.ViTModel(transformers.ViTConfig(**VIT)))
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(folder := tmp_path / "shards", max_shard_size="20KB")
    index, shards = folder / "model.safetensors.index.json", sorted(folder.glob("*.safetensors"))
    if suffix == "bin":
        for shard in shards:
            torch.save(load_file(shard), shard.with_suffix(".bin"))
            shard.unlink()
        index.write_text(index.read_text().replace(".safetensors", ".bin"))
        index = index.rename(folder / "pytorch_model.bin.index.json")
    for source in (folder, index):
        ours, images = features(source)
        torch.testing.assert_close(ours, model(images).last_hidden_state[:, 0], rtol=0, atol=2e-5)
    assert load_backbone(folder).fingerprint() == load_backbone(tmp_path / "whole").fingerprint()

    shards[1].with_suffix(f".{suffix}").unlink()
    with pytest.raises(InputError, match=f"lacks {shards[1].stem}"):
        load_backbone(folder)


def test_another_pooling_has_another_fingerprint(saved):
    source = f"{saved(timm.create_model('test_resnet').state_dict())}@architecture=test_resnet"
    other = load_backbone(f"{source}@global_pool=max")
    assert load_backbone(source).fingerprint() != other.fingerprint()


def test_open_clips_file_gives_what_its_folder_gives(tmp_path):
    model = randomise(timm.create_model("test_vit", num_classes=0))
    save_file(under("visual.trunk.", model.state_dict()), tmp_path / "open_clip_model.safetensors")
    config = {"model_cfg": {"vision_cfg": {"timm_model_name": "test_vit"}}}
    config["preprocess_cfg"] = {"mean": [0.1, 0.2, 0.3]}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    expected = load_backbone(tmp_path)
    transformers.CLIPConfig().save_pretrained(tmp_path)  # LAION's repositories hold both formats.
    found = load_backbone(tmp_path / "open_clip_model.safetensors")
    assert found.conventions.mean == (0.1, 0.2, 0.3)
    assert (found.conventions, found.fingerprint()) == (
        expected.conventions,
        expected.fingerprint(),
    )


def test_a_timm_model_that_transformers_saved(tmp_path):
    pixels = {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=pixels)
    model = randomise(transformers.TimmWrapperModel(config))
    model.save_pretrained(tmp_path)
    ours, images = features(tmp_path)
    torch.testing.assert_close(ours, model(images).pooler_output)


@pytest.mark.parametrize(
    ("began", "trained", "size", "expected"),
    [(True, 224, 224, True), (False, 224, 112, True), (False, 112, 112, False)],
)
def test_meta_trained_weights_keep_their_way_of_resizing(began, trained, size, expected, tmp_path):
    weights = tiny_vit(img_size=280, patch_size=14, init_values=1.0).state_dict()
    conventions = Conventions(heads=2, antialias_positions=began)
    BackboneFile(weights, conventions, {"settings": {"image_size": trained}}).write(tmp_path / "w")
    assert load_backbone(tmp_path / "w", size).conventions.antialias_positions == expected


def test_an_architecture_may_be_a_folder_here(saved, tmp_path, monkeypatch):
    path = saved(save_timm_folder(tmp_path / "small", "test_resnet").state_dict())
    monkeypatch.chdir(tmp_path)
    expected = load_backbone("small").fingerprint()
    assert load_backbone(f"{path}@architecture=small").fingerprint() == expected


def test_timms_arguments_are_passed_on(saved):
    model = randomise(timm.create_model("test_vit", num_classes=0, init_values=1e-5, img_size=SIZE))
    source = f"{saved(model.state_dict())}@architecture=test_vit@img_size={SIZE}"
    with pytest.raises(InputError, match=r"ls1.gamma has no place.*@init_values"):
        load_backbone(source)
    ours, images = features(f"{source}@init_values=1e-5")
    torch.testing.assert_close(ours, model(images), rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match='"depth" would be passed to timm'):
        load_backbone(f"{saved(VIT_WEIGHTS)}@depth=2")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("architecture", "block"), [("test_vit", "blocks.1."), ("test_convnext", "stages.2.")]
)
def test_timms_folders_load_strictly(architecture, block, whole, tmp_path):
    weights = save_timm_folder(tmp_path, architecture).state_dict()
    changes = {
        "is missing": {key: value for key, value in weights.items() if not key.startswith(block)},
        "has no place": weights | {f"{block}gain": torch.ones(1)},
    }
    for problem, changed in changes.items():
        save_file(changed, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=rf"{block}\S+ {problem}"):
            load_backbone(tmp_path, 160, whole=whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "is missing"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"intermediate_size": 40}, "has another shape"),
    ],
)
def test_transformers_folders_load_strictly(change, message, tmp_path):
    save_family("dinov3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith(("out_", "stage"))}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=message):
        load_backbone(tmp_path, SIZE)


@pytest.mark.parametrize("swiglu", [False, True])
def test_positions_shrink_with_antialiasing_below_224_pixels_alone(swiglu, tmp_path):
    config = transformers.Dinov2Config(**VIT | {"image_size": 256, "use_swiglu_ffn": swiglu})
    model = randomise(transformers.Dinov2Model(config))
    model.save_pretrained(tmp_path)
    ours, images = features(tmp_path, 224)
    torch.testing.assert_close(ours, model(images).pooler_output, rtol=0, atol=2e-5)

    ours, images = features(tmp_path, 64)
    assert not torch.allclose(ours, model(images).pooler_output, atol=1e-3)
    table = model.embeddings.position_embeddings
    table.data = resample_abs_pos_embed(table.data, [8, 8], antialias=True)
    torch.testing.assert_close(ours, model(images).pooler_output, rtol=0, atol=2e-5)


@pytest.mark.weights
def test_dinov2_gives_the_same_features_from_its_original_file_and_from_timm(dinov2, saved):
    original = dinov2.model.state_dict()
    hub = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    path = saved(original | {"mask_token": hub["embeddings.mask_token"]})
    for size in (112, 224):
        expected, _ = features("dinov2-small", size)
        for source in (path, f"{path}@architecture=vit_small_patch14_dinov2"):
            np.testing.assert_array_equal(features(source, size)[0], expected)
