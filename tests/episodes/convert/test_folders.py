import gzip
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from tests.helpers import DATA, encoded, flat_spec, picture, write_classes, write_records


def classes_of(path):
    with Store(path) as store:
        return [(entry.name, entry.size, entry.split) for entry in store.spec.classes]


def test_class_folders_keep_their_bytes_in_sorted_order(tmp_path):
    root = write_classes(tmp_path / "pets", {"dog": 2, "cat": 3})
    with Store(convert(root, tmp_path / "new" / "animals.h5")) as store:
        stored = [store.read(index) for index in range(len(store))]
        assert store.name == "animals"
    assert stored == [path.read_bytes() for path in sorted(root.glob("*/*"))]
    assert classes_of(store.path) == [("cat", 3, "test"), ("dog", 2, "test")]


def test_split_folders_of_different_classes_become_splits(tmp_path):
    root = write_classes(tmp_path / "d", {"test/c": 1, "train/z": 2, "valid/b": 3, "train/a": 1})
    assert classes_of(convert(root, tmp_path / "all.h5")) == [
        ("a", 1, "train"),
        ("z", 2, "train"),
        ("b", 3, "val"),
        ("c", 1, "test"),
    ]
    assert classes_of(convert(root, tmp_path / "val.h5", split="val")) == [("b", 3, "val")]


def test_split_folders_that_share_classes_are_pooled(tmp_path, caplog):
    root = write_classes(tmp_path / "d", {"train/a": 2, "train/b": 2, "test/a": 1, "test/b": 3})
    assert classes_of(convert(root, tmp_path / "s.h5")) == [("a", 3, "test"), ("b", 5, "test")]
    assert "share classes" in caplog.text


def test_a_class_may_be_called_train(tmp_path):
    root = write_classes(tmp_path / "d", {"train": 2, "test": 1})
    assert classes_of(convert(root, tmp_path / "s.h5")) == [
        ("test", 1, "test"),
        ("train", 2, "test"),
    ]


def test_unreadable_images_are_all_named_or_skipped(tmp_path, caplog):
    root = write_classes(tmp_path / "d", {"a": 3, "b": 3})
    (root / "a/01.png").write_bytes((root / "a/01.png").read_bytes()[:200])
    (root / "b/02.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)2 image.*a/01\.png.*b/02\.png.*--skip-unreadable"):
        convert(root, tmp_path / "s.h5")
    assert list(tmp_path.iterdir()) == [root]
    path = convert(root, tmp_path / "s.h5", skip_unreadable=True)
    assert classes_of(path) == [("a", 2, "test"), ("b", 2, "test")]
    assert "Skipping 2" in caplog.text


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    root, out = write_classes(tmp_path / "d", {"a": 1, "b": 1}), tmp_path / "s.h5"
    cut_short = convert(root, out).read_bytes()[:1000]
    out.write_bytes(cut_short)
    with pytest.raises(InputError, match="--overwrite"):
        convert(root, out)
    assert out.read_bytes() == cut_short
    assert len(classes_of(convert(root, out, overwrite=True))) == 2


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"a": 2}, {}, 'only one class, "a"'),
        ({"a": 2, "b": 0, "c": 0}, {}, 'no images: "b", "c"'),
        ({".": 2}, {}, "no class folders"),
        ({}, {}, "does not exist"),
        ({"a": 1, "b": 1}, {"split": "train"}, "no images .* in a train split"),
        ({"a": 1, "b": 1}, {"dataset": "omniglot"}, "no images_background"),
        ({"a": 1, "b": 1}, {"dataset": "imagenet"}, "Unknown dataset"),
    ],
)
def test_bad_sources_are_refused(sizes, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(write_classes(tmp_path / "d", sizes), tmp_path / "s.h5", **options)


def test_a_file_of_another_kind_is_never_replaced(tmp_path):
    root = write_classes(tmp_path / "d", {"a": 1, "b": 1})
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["images"] = [1, 2]
    for out in (root / "a/00.png", tmp_path / "other.h5"):
        before = out.read_bytes()
        with pytest.raises(InputError, match="is not a store"):
            convert(root, out, overwrite=True)
        assert out.read_bytes() == before
    convert(root, shutil.copy(next(DATA.glob("v1/*.h5")), tmp_path), overwrite=True)


def test_a_second_conversion_to_one_output_is_refused_and_the_first_finishes(tmp_path):
    root, out = write_classes(tmp_path / "d", {"a": 1, "b": 1}), tmp_path / "s.h5"

    def start_another(_):
        with pytest.raises(InputError, match="Another process is writing"):
            convert(root, out)

    assert len(classes_of(convert(root, out, progress=start_another))) == 2

    def write_meanwhile(_):
        out.write_text("theirs")

    with pytest.raises(InputError, match="meanwhile"):
        convert(root, out, overwrite=True, progress=write_meanwhile)
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("theirs", 2)


def test_a_store_keeps_the_stated_range(cli, tmp_path):
    levels = np.arange(256).reshape(16, 16)
    for name in "ab":
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.fromarray((levels * 4).astype("u2")).save(tmp_path / "d" / name / "0.png")
    assert "sliver" in cli("convert", tmp_path / "d", tmp_path / "dim.h5").err
    assert (
        "sliver"
        not in cli("convert", tmp_path / "d", tmp_path / "s.h5", "--pixel-range", "0,1020").err
    )
    with Store(tmp_path / "s.h5") as store, Store(tmp_path / "dim.h5") as dim:
        assert (np.asarray(store.image(1))[..., 0] == levels).all()
        assert store.fingerprint != dim.fingerprint
    with Store(DATA / "v5/ranged.h5") as store:  # The same levels, times 4, in the last of 5 bands.
        assert (np.asarray(store.image(1))[..., 0] == levels).all()


def test_mnists_loose_files_hide_no_other_dataset(tmp_path, caplog):
    root = tmp_path / "downloads"
    write_records(root / "records", flat_spec("toy", {"a": 1}), {0: [encoded(picture(0, 0))]})
    (root / "notes").mkdir()
    (root / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16 + 2 * 784)))
    (root / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(9) + b"\1"))
    out = convert(root, tmp_path / "out", allow_partial=True)
    assert sorted(path.name for path in out.iterdir()) == ["mnist.h5", "toy.h5"]
    assert '"notes"' in caplog.text


def test_a_setting_of_another_command_is_named(cli, toy_store, tmp_path):
    (tmp_path / "c.toml").write_text("way = 2\nsteps = 3\n")
    result = cli("episodes", toy_store, "--config", tmp_path / "c.toml")
    assert result.status == 0
    assert "is ignored: `episodes` has no --steps" in result.err
