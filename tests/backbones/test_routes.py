"""A model finds its local backbone again, and names none of its owner's folders."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from fsl_wfrm import DGModel, FewShotClassifier, InputError, evaluate_dg
from fsl_wfrm.backbones.routes import _hashed, find_sources, hide_paths
from tests.backbones.families import SIZE, save_family
from tests.dg.helpers import write_domains
from tests.helpers import picture, save_timm_folder, tiny_vit

QUERIES = [picture(label, 9) for label in range(3)]


def lone_file(folder):
    save_file(tiny_vit(embed_dim=64).state_dict(), folder / "net.safetensors")
    return "secret-weights/net.safetensors"


def transformers_folder(folder):
    save_family("clip", folder / "net")
    config = folder / "net/config.json"  # As transformers 4 wrote it.
    stated = f'"vision_config": {{"_name_or_path": "{folder}",'
    config.write_text(config.read_text().replace('"vision_config": {', stated))
    return "secret-weights/net"


def with_architecture(folder):
    torch.save(save_timm_folder(folder / "net", "test_resnet").state_dict(), folder / "last.ckpt")
    return "secret-weights/last.ckpt@architecture=secret-weights/net"


def with_a_path_for_timm(folder):
    save_timm_folder(folder / "net", "test_resnet")
    return f"secret-weights/net@cache_dir={folder / 'net'}"


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("secret-weights", "secret-models"):
        (tmp_path / "secret-project" / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "secret-project")
    return tmp_path / "secret-project"


def assert_keeps_secrets(path, tmp_path):
    content = Path(path).read_bytes()
    for name in ("secret", tmp_path.name, tmp_path.parent.name):
        assert name.encode() not in content


@pytest.mark.parametrize(
    "save", [lone_file, transformers_folder, with_architecture, with_a_path_for_timm]
)
def test_a_model_or_its_whole_project_can_move(
    save, project, tiny, toy_images, tmp_path, monkeypatch
):
    classifier = tiny(method="ln-tune", backbone=save(project / "secret-weights")).fit(toy_images)
    classifier.save("secret-models/m"), classifier.save("embedded", embed_backbone=True)
    assert_keeps_secrets("secret-models/m", tmp_path), assert_keeps_secrets("embedded", tmp_path)
    monkeypatch.chdir(tmp_path)

    def assert_predicts(path):
        loaded = FewShotClassifier.load(path)
        assert np.array_equal(loaded.predict_proba(QUERIES), classifier.predict_proba(QUERIES))

    assert_predicts(alone := shutil.copy(project / "secret-models/m", tmp_path))
    moved = Path(shutil.move(project, tmp_path / "elsewhere"))
    assert_predicts(moved / "secret-models/m")
    with pytest.raises(InputError, match=r"needs its backbone.*--backbone"):
        FewShotClassifier.load(alone)
    assert_predicts(shutil.copy(alone, moved / "secret-weights"))


def test_a_neighbour_with_the_same_hash_is_not_taken(project, tiny, toy_images):
    names = (f"run{number}" for number in itertools.count())
    rival = next(name for name in names if _hashed(name) == _hashed("secret-weights"))
    classifier = tiny(backbone=lone_file(project / "secret-weights")).fit(toy_images)
    classifier.save("m")
    Path(rival).mkdir()
    save_file(tiny_vit(seed=1, embed_dim=64).state_dict(), f"{rival}/net.safetensors")
    found = FewShotClassifier.load("m").predict_proba(QUERIES)
    assert np.array_equal(found, classifier.predict_proba(QUERIES))


def test_a_model_of_dg_moves_with_its_project(project, tmp_path, monkeypatch):
    options = {"image_size": SIZE, "steps": 1, "batch_size": 4, "target": "a", "precision": "fp32"}
    tree, source = write_domains(project / "tree"), lone_file(project / "secret-weights")
    evaluate_dg(tree, "secret-models", backbone=source, **options)
    monkeypatch.chdir(tmp_path)
    moved = Path(shutil.move(project, tmp_path / "elsewhere"))
    model = moved / "secret-models/models/a/erm/seed0.safetensors"
    assert_keeps_secrets(model, tmp_path)
    assert len(DGModel.load(model).predict(QUERIES)) == 3


FOLDERS = st.lists(st.sampled_from(["zone", "zo ne", "zéro", "z.z"]), max_size=3)


@given(FOLDERS, FOLDERS, st.sampled_from(["", "@part=teacher"]))
def test_any_folder_is_found_from_any_other(tmp_path_factory, own, other, settings):
    root = tmp_path_factory.mktemp("routes")
    backbone, folder = Path("top", *own), Path("top", *other)
    for path in (backbone, folder):
        (root / "before" / path).mkdir(parents=True, exist_ok=True)
    parts = hide_paths(f"{root / 'before' / backbone}{settings}", root / "before" / folder)
    assert "z" not in str(parts).replace(backbone.name, "")
    (root / "before").rename(root / "after")
    assert f"{root / 'after' / backbone}{settings}" in find_sources(parts, root / "after" / folder)
