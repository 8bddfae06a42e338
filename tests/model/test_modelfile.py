import shutil

import numpy as np
import pytest
import tifffile
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.model.file import FORMAT_VERSION, ModelFile
from fsl_wfrm.runtime.atomic import require_writable
from tests.helpers import DATA, picture, save_timm_folder, tiny_vit

QUERIES = [picture(label, 9) for label in range(4)]


def test_a_model_needs_its_backbone_but_not_its_images(tiny, tiny_backbone, toy_images, tmp_path):
    images = shutil.copytree(toy_images, tmp_path / "images")
    classifier = tiny(backbone=shutil.copy(tiny_backbone, tmp_path / "b.safetensors")).fit(images)
    classifier.save(tmp_path / "m")
    shutil.rmtree(images)
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(InputError, match=r"needs its backbone.*--backbone"):
        FewShotClassifier.load(tmp_path / "m")
    moved = FewShotClassifier.load(tmp_path / "m", backbone=tiny_backbone)
    assert np.array_equal(moved.predict_proba(QUERIES), classifier.predict_proba(QUERIES))

    other = tiny_vit(seed=1, init_values=1.0).state_dict()
    save_file(other, tmp_path / "b.safetensors", metadata={"num_heads": "2"})
    for backbone in (None, tmp_path / "b.safetensors"):
        with pytest.raises(InputError, match="fitted on a different backbone"):
            FewShotClassifier.load(tmp_path / "m", backbone=backbone)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_base_patch16_clip_quickgelu_224", {}),
        ("vit_small_patch14_reg4_dinov2", {"patch_size": 16}),
        ("deit3_small_patch16_224", {"act_layer": "gelu_tanh"}),
        ("vit_tiny_patch16_224", {"reg_tokens": 4, "qkv_bias": False, "proj_bias": False}),
    ],
)
def test_an_embedded_backbone_needs_nothing_else(
    architecture, arguments, tiny, toy_images, tmp_path
):
    sizes = {"depth": 2, "embed_dim": 48, "num_heads": 3, "img_size": 32}
    save_timm_folder(tmp_path / "b", architecture, **sizes, **arguments)
    classifier = tiny(backbone=tmp_path / "b", image_size=48).fit(toy_images)
    classifier.save(tmp_path / "m", embed_backbone=True)
    shutil.rmtree(tmp_path / "b")
    loaded = FewShotClassifier.load(tmp_path / "m")
    assert np.array_equal(loaded.predict_proba(QUERIES), classifier.predict_proba(QUERIES))


def test_no_damage_goes_unnoticed(toy_model, tmp_path):
    data, random = toy_model.read_bytes(), np.random.RandomState(0)
    damaged = [data[:length] for length in (0, 5, 100, len(data) - 1)]
    for position in [*random.randint(1500, size=40), *random.randint(len(data), size=20)]:
        damaged.append(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])
    for content in damaged:
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(InputError, match=r"damaged|not an fsl-wfrm model|format version"):
            FewShotClassifier.load(tmp_path / "m")


def test_a_damaged_model_is_replaced_but_not_a_store_with_a_models_name(toy_model, tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(toy_model.read_bytes()[:-100])
    require_writable(path, kind="a model")
    shutil.copy(DATA / "v1/store.h5", path)
    with pytest.raises(InputError, match="is not a model"):
        require_writable(path, kind="a model")


def test_newer_and_foreign_files_are_refused(toy_model, tiny_backbone, tmp_path):
    with safe_open(toy_model, "pt") as file:
        save_file(load_file(toy_model), tmp_path / "m", file.metadata() | {"format_version": "99"})
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        FewShotClassifier.load(tmp_path / "m")
    with pytest.raises(InputError, match="not an fsl-wfrm model"):
        FewShotClassifier.load(tiny_backbone)


@pytest.mark.parametrize("method", ["wfrm", "lora", "instant"])
def test_a_many_channel_tiff_is_refused_before_saving_and_after(method, tiny, toy_images, tmp_path):
    stack = np.random.RandomState(0).randint(0, 256, (5, 32, 32), np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "CYX"})
    options = {"steps": None, "lr": None} if method == "instant" else {}
    classifier = tiny(method=method, **options).fit(toy_images)
    classifier.save(tmp_path / "m")
    assert ModelFile.read(tmp_path / "m").format_version == FORMAT_VERSION
    for model in (classifier, FewShotClassifier.load(tmp_path / "m")):
        with pytest.raises(InputError, match="--bands"):
            model.predict([tmp_path / "stack.tif"])
