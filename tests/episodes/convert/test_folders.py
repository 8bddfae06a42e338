import pytest

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from tests.helpers import write_classes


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
    out.write_text("precious")
    with pytest.raises(InputError, match="--overwrite"):
        convert(root, out)
    assert out.read_text() == "precious"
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
