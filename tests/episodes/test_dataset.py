import os
import random
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.episodes.dataset import StoreDataset
from tests.helpers import documented_code, picture, write_classes

needs_learn2learn = pytest.mark.skipif(
    not find_spec("learn2learn") and not os.environ.get("CI"), reason="run `make learn2learn`"
)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_is_a_torch_dataset(workers, tmp_path):
    root = write_classes(tmp_path / "d", {"train/a": 3, "test/b": 1, "test/c": 2})
    dataset = StoreDataset(convert(root, tmp_path / "s.h5"), image_size=32)
    ((images, labels),) = DataLoader(dataset, batch_size=8, num_workers=workers)
    assert (dataset.classes, labels.tolist()) == (["b", "c"], [0, 1, 1])
    assert dataset.labels_to_indices == {0: [0], 1: [1, 2]}
    expected = [picture(1, 0), picture(2, 0), picture(2, 1)]
    assert np.array_equal(images.permute(0, 2, 3, 1), np.stack(expected))


@needs_learn2learn
def test_learn2learn_decodes_only_the_images_of_its_tasks(toy_store, monkeypatch):
    from learn2learn.data import MetaDataset, Taskset, transforms

    reads, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda *a: reads.append(a[1]) or read(*a))
    dataset = StoreDataset(toy_store, image_size=16)
    meta = MetaDataset(dataset, labels_to_indices=dataset.labels_to_indices)
    steps = [transforms.NWays(meta, 3), transforms.KShots(meta, 4), transforms.LoadData(meta)]
    images, labels = Taskset(meta, steps).sample()
    assert (images.shape, images.dtype) == ((12, 3, 16, 16), torch.uint8)
    assert [dataset[index][1] for index in list(reads)] == labels.tolist()


@needs_learn2learn
def test_the_documented_learn2learn_example(tiny, tmp_path, capsys):
    root = write_classes(tmp_path / "d", {str(label): 20 for label in range(6)}, noise=20)
    store = convert(root, tmp_path / "s.h5")
    code = documented_code("python.md", "learn2learn").replace("data/omniglot.h5", str(store))
    code = code.replace("FewShotClassifier(", "tiny(").replace("image_size=224", "image_size=32")
    random.seed(0)
    exec(code, {"tiny": tiny})
    assert float(capsys.readouterr().out) > 0.8
