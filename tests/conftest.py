import gc
import json
import os
import shutil
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

from fsl_wfrm import FewShotClassifier
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.cli import main
from fsl_wfrm.episodes.convert import convert, specs
from tests.helpers import shared, tiny_vit, write_classes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_spec_downloads(monkeypatch, tmp_path_factory):
    """No test reaches GitHub, or the user's own cache of specs."""
    nowhere = tmp_path_factory.getbasetemp() / "nowhere"
    monkeypatch.setenv("FSL_WFRM_SPECS_URL", nowhere.as_uri())
    monkeypatch.setattr(specs, "cache_folder", lambda: nowhere)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that torch and transformers imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The path of a small random ViT for 32-pixel images."""
    path = tmp_path_factory.mktemp("backbone") / "tiny.safetensors"
    save_file(tiny_vit(init_values=1.0).state_dict(), path, metadata={"num_heads": "2"})
    return path


@pytest.fixture(scope="session")
def dinov2():
    return load_backbone("dinov2-small")


@pytest.fixture(scope="session")
def toy_store(tmp_path_factory):
    """The path of a store with 7 classes of 12 to 18 images."""
    folder = tmp_path_factory.mktemp("toy")
    write_classes(folder / "images", {f"class{i}": 12 + i for i in range(7)})
    return convert(folder / "images", folder / "toy.h5")


@pytest.fixture(scope="session")
def toy_images(tmp_path_factory):
    """Class folders with 1, 3 and 4 images."""
    return write_classes(tmp_path_factory.mktemp("pets"), {"cat": 3, "dog": 4, "élan": 1}, noise=40)


@pytest.fixture(scope="session")
def tiny(tiny_backbone):
    """Makes classifiers that fit in a moment."""
    defaults = {"method": "wfrm", "backbone": tiny_backbone, "image_size": 32, "steps": 3}
    return lambda **options: FewShotClassifier(**defaults | {"lr": 0.01} | options)


@pytest.fixture(scope="session")
def toy_model(tiny, toy_images, tmp_path_factory):
    """The path of a model of `toy_images`."""
    path = tmp_path_factory.mktemp("model") / "pets.safetensors"
    tiny().fit(toy_images).save(path)
    return path


@pytest.fixture(scope="session")
def flowers(tmp_path_factory):
    """Real photographs: the paths of each of five classes' 20."""
    folder = tmp_path_factory.mktemp("flowers")
    shutil.unpack_archive(shared("data/flowers.zip"), folder)
    return {path.name: sorted(path.iterdir()) for path in sorted(folder.glob("flowers/*/"))}


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *phrases):
        assert (self.status, self.out) == (2, ""), self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
