import json
import logging
import pickle
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fsl_wfrm import InputError, evaluate, metatrain
from fsl_wfrm.episodes import Sampler, Store, open_store
from fsl_wfrm.episodes.convert import _standard_datasets, convert
from fsl_wfrm.episodes.convert.benchmarks.standards import STANDARDS
from fsl_wfrm.episodes.spec import ClassSpec
from tests.episodes.convert import benchmark_writers as write
from tests.helpers import DATA

MINI, TIERED, CIFAR = map(write.pictures, (write.MINI, write.TIERED, write.CIFAR_LABELS))
ALBUM = write.pictures({"test": ["007", "gull, herring", "élan"]})
LESIONS = write.pictures({"test": ["AKIEC", "BCC", "BKL", "DF", "MEL", "NV", "VASC"]})
LEAVES = write.pictures({"test": [f"Apple___rot_{i:02d}" for i in range(38)]}, 2)
TILES = write.pictures({"test": ["Forest", "River", "SeaLake"]})

FORMS = [
    ("mini_imagenet", MINI, write.ravi),
    ("mini_imagenet", MINI, write.easyfsl_mini),
    ("mini_imagenet", MINI, write.r2d2),
    ("mini_imagenet", MINI, write.ren_mini),
    ("mini_imagenet", MINI, write.ren_mini_bytes),
    ("mini_imagenet", MINI, write.metaoptnet_mini),
    ("tiered_imagenet", TIERED, write.tiered_lists),
    ("tiered_imagenet", TIERED, write.easyfsl_tiered),
    ("tiered_imagenet", TIERED, write.ren_tiered),
    ("tiered_imagenet", TIERED, write.ren_tiered_unpacked),
    ("cifar_fs", CIFAR, write.bertinetto),
    ("cifar_fs", CIFAR, write.metaoptnet_cifar),
    ("isic", LESIONS, write.isic),
    ("meta_album_brd_mini", ALBUM, write.meta_album),
]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "BRD_Mini").mkdir()
    return tmp_path / "BRD_Mini"


def contents(store):
    found = {}
    for entry, start in zip(store.spec.classes, store.spec.starts, strict=False):
        images = [np.asarray(store.image(start + i)) for i in range(entry.size)]
        found.setdefault(entry.split, {})[entry.name] = images
    return found


def converted(root, **options):
    with Store(convert(root, root.parent / "out.h5", overwrite=True, **options)) as store:
        return contents(store)


def episodes(store):
    sampler = Sampler(store, way=2, shot=1, query=1)
    return [
        (e.classes, [store.image(i).tobytes() for i in e.support_images + e.query_images])
        for e in map(sampler.episode, range(4))
    ]


def numbered(data):
    return {s: {f"{s}_{i:03d}": x for i, x in enumerate(c.values())} for s, c in data.items()}


@pytest.mark.parametrize(
    ("name", "data", "writer"), FORMS, ids=[f"{n}-{w.__name__}" for n, _, w in FORMS]
)
def test_every_form_gives_the_pixels_and_episodes_of_plain_folders(name, data, writer, root):
    writer(root, data)
    np.testing.assert_equal(converted(root), data)
    write.split_folders(root.parent / "plain", data)
    plain = convert(root.parent / "plain", root.parent / "plain.h5", dataset="folders")
    archive = shutil.make_archive(root.parent / "download", "zip", root.parent, root.name)
    with Store(plain) as expected, Store(root.parent / "out.h5") as store:
        assert (store.name, episodes(store)) == ("out", episodes(expected))
        with open_store(archive) as direct:
            assert (direct.name, direct.fingerprint) == (name, store.fingerprint)


def test_x_rays_with_one_of_seven_findings_are_resized(root):
    rays = {c: [x[0][..., 0]] for c, x in write.pictures({"": write.FINDINGS})[""].items()}
    write.chestx(root, {"test": rays})
    expected = {
        name: [np.asarray(Image.fromarray(grey).resize((256, 256)).convert("RGB"))]
        for name, (grey,) in rays.items()
    }
    np.testing.assert_equal(converted(root), {"test": expected})
    for number, path in enumerate(sorted(root.glob("images/*"))):  # As the usual download has them.
        write.put(root / f"images_{number % 3 + 1:03d}/images/{path.name}", path.read_bytes())
    shutil.rmtree(root / "images")
    np.testing.assert_equal(converted(root), {"test": expected})


def test_an_npz_with_a_splits_number_of_classes_is_bgr(root, caplog):
    data = write.pictures({"val": map(str, range(97))}, 1)
    write.metaoptnet_tiered(root, data)
    np.testing.assert_equal(converted(root), numbered(data))
    assert "--bands" not in caplog.text


def test_every_split_has_one_channel_order_whatever_its_colours(root, caplog):
    grey = [np.full((6, 6, 3), (120, 118, 115), "u1")] * 3
    data = TIERED | {"test": dict.fromkeys(TIERED["test"], grey)}
    write.metaoptnet_tiered(root, data, channels=(0, 1, 2))
    swapped = {s: {n: [x[..., ::-1] for x in xs] for n, xs in c.items()} for s, c in data.items()}
    np.testing.assert_equal(converted(root, dataset="tiered_imagenet"), numbered(swapped))
    assert "--dataset tiered_imagenet --bands 3,2,1" in caplog.text
    restored = converted(root, dataset="tiered_imagenet", bands="3,2,1")
    np.testing.assert_equal(restored, numbered(data))


def test_pickles_that_python_2_and_opencv_wrote():
    """Three squares, red, green and blue, of which the first and the last share a name."""
    with open_store(DATA / "python2_tiered") as store:
        colours = {name: x[0][0, 0].tolist() for name, x in contents(store)["test"].items()}
    assert colours == {
        "crane 0": [255, 0, 0],
        "crane 2": [0, 0, 255],
        "tench, Tinca tinca": [0, 255, 0],
    }


def test_renumbered_cifar_labels_are_given_no_false_names(root):
    write.metaoptnet_cifar(
        root, {"test": CIFAR["test"]}, {"test": dict(zip(CIFAR["test"], range(20), strict=True))}
    )
    np.testing.assert_equal(converted(root), numbered({"test": CIFAR["test"]}))


def test_meta_album_may_rename_its_columns(root):
    write.meta_album(root, ALBUM, ("photo", "species", "CATEGORY"))
    np.testing.assert_equal(converted(root), ALBUM)


def test_a_named_benchmark_in_plain_folders_takes_its_standard_splits(root):
    for classes in MINI.values():
        write.class_folders(root, classes)
    assert list(converted(root)) == ["test"]
    np.testing.assert_equal(converted(root, dataset="mini_imagenet"), MINI)
    with pytest.raises(InputError, match='none of the layouts of "isic"'):
        converted(root / "n01930112", dataset="isic")


@pytest.mark.parametrize(
    ("writer", "data"),
    [(write.tiered_lists, TIERED), (write.easyfsl_mini, MINI), (write.r2d2, MINI)],
)
def test_lists_beside_all_of_imagenet_take_every_split_from_its_train_folder(writer, data, root):
    writer(root, data)
    for folder in (*root.glob("images"), *root.glob("data")):
        folder.rename(root / "train")
    for number in range(501):
        (root / f"train/n{number:08d}").mkdir()
    for name in data["val"] | data["test"]:
        write.put(root / f"val/{name}/ILSVRC2012_val_00000001.JPEG", TILES["test"]["River"][0])
    np.testing.assert_equal(converted(root), data)
    (imagenet,) = _standard_datasets(root, "ilsvrc_2012")
    assert imagenet.where == str(root / "train")


def test_tables_choose_the_images_of_split_folders_if_they_fit_them(root):
    write.easyfsl_mini(root, MINI)
    for split, classes in MINI.items():
        (root / split).mkdir()
        for name in classes:
            (root / "images" / name).rename(root / split / name)
    np.testing.assert_equal(converted(root), MINI)

    write.ravi(root, MINI)
    shutil.rmtree(root / "images")
    assert {len(x) for classes in converted(root).values() for x in classes.values()} == {4}


def test_an_image_listed_with_and_without_its_extension_is_stored_once(root):
    write.meta_album(root, ALBUM)
    rewrite(root / "labels.csv", "000.jpg,007,0", "000.jpg,007,0\n000,007,0")
    np.testing.assert_equal(converted(root), ALBUM)


@pytest.mark.parametrize(
    ("name", "data", "writer"),
    [
        ("mini_imagenet", {"train": MINI["val"], "test": TIERED["test"]}, write.ravi),
        ("mini_imagenet", {"test": TIERED["test"]}, write.easyfsl_mini),
        ("tiered_imagenet", {"val": TIERED["val"]}, write.tiered_lists),
    ],
)
def test_lists_of_other_classes_are_read_once_the_benchmark_is_named(
    name, data, writer, root, caplog
):
    writer(root / "inner", data)
    np.testing.assert_equal(converted(root, dataset=name), data)
    assert f'is not the standard "{name}"' in caplog.text
    assert "--dataset folders" in caplog.text


def test_easyfsls_lists_are_known_by_their_length_wherever_their_roots_lead(root):
    data = write.pictures({"val": [f"n{number:08d}" for number in range(97)]}, 1)
    write.easyfsl_tiered(root, data)
    rewrite(root / "val.json", "tiered_imagenet", "mine")
    np.testing.assert_equal(converted(root), data)


@pytest.mark.parametrize(
    ("name", "data", "writer"),
    [
        ("mini_imagenet", MINI, write.split_folders),
        (
            "tiered_imagenet",
            write.pictures({"test": [f"n{number:08d}" for number in range(160)]}, 1),
            write.split_folders,
        ),
        ("cifar_fs", CIFAR, write.split_folders),
        ("crop_disease", LEAVES, write.crop_disease),
        ("eurosat", TILES, write.eurosat),
    ],
)
def test_a_benchmark_in_class_folders_is_only_folders_until_named(name, data, writer, root, caplog):
    writer(root, data)
    plain = convert(root, root.parent / "plain.h5", dataset="folders")
    with Store(convert(root, root.parent / "clean")) as store, Store(plain) as expected:
        assert (store.name, store.fingerprint) == ("clean", expected.fingerprint)
    assert f"--dataset {name}." in caplog.text
    np.testing.assert_equal(converted(root, dataset=name), data)


def test_a_benchmarks_store_is_named_after_its_file(root, tmp_path, caplog):
    write.easyfsl_mini(root, MINI)
    with caplog.at_level(logging.INFO), Store(convert(root, tmp_path / "blurred")) as store:
        assert store.name == "blurred"
    assert 'as "mini_imagenet"' in caplog.text
    with Store(convert(root, tmp_path) / "mini_imagenet.h5") as store:
        assert store.name == "mini_imagenet"


def test_one_store_of_a_mixed_folder_is_meta_datasets(root, caplog):
    write.eurosat(root / "EuroSAT", TILES)
    write.put(root / "cifar/batches.meta", "")
    with pytest.raises(InputError, match='was taken for "cifar10"'):
        converted(root)
    assert 'Leaving out "eurosat"' in caplog.text


def test_a_whole_split_is_not_partial_and_a_short_one_is(root, caplog, monkeypatch):
    monkeypatch.setitem(STANDARDS["mini_imagenet"].sizes, "val", (16, 32))
    data = write.pictures({"val": "abcdefghijklmnop"}, 2)
    write.metaoptnet_mini(root, data, named=False)
    with open_store(root) as store:
        assert not store.spec.partial
    data["val"]["a"].pop()
    write.metaoptnet_mini(root, data, named=False)
    with open_store(root) as store:
        assert store.spec.partial
    assert "val split has 31 images, not 32" in caplog.text


def test_another_split_of_the_classes_is_noticed():
    differences = STANDARDS["mini_imagenet"].differences
    classes = [ClassSpec(name, 600) for name in write.MINI_TEST]
    assert differences(classes) == []
    assert differences([*classes[1:], replace(classes[0], name="n01532829")]) == [
        '"n01532829" is not a standard class of the test split'
    ]


def test_a_folder_of_benchmarks_gives_a_store_each_and_resumes(root, tmp_path):
    write.eurosat(root / "EuroSAT", TILES)
    write.isic(root / "ISIC", LESIONS)
    write.meta_album(root / "BRD_Micro", ALBUM)
    write.meta_album(root / "PLK_Micro", ALBUM)
    for _ in range(2):
        names = sorted(path.stem for path in convert(root, tmp_path / "out").iterdir())
        assert names == ["eurosat", "isic", "meta_album_brd_micro", "meta_album_plk_micro"]
    assert list(converted(root, dataset="isic")["test"]) == list(LESIONS["test"])


def test_evaluate_and_metatrain_take_a_benchmark_directly(root, tiny_backbone, tmp_path):
    write.ren_mini(root, MINI)
    options = {"way": 2, "shot": 1, "query": 2, "image_size": 32, "backbone": tiny_backbone}
    store = convert(root, tmp_path / "s.h5")
    direct, stored = (evaluate(each, "protonet", 3, **options).scores for each in (root, store))
    assert [(s.dataset, s.correct) for s in direct] == [
        ("mini_imagenet", s.correct) for s in stored
    ]
    train = partial(metatrain, episodes=1, validation_episodes=1, **options)
    first = train(root, tmp_path / "w.safetensors")
    assert train(store, tmp_path / "w.safetensors") == first  # Other data would be refused.


def listed_subset_of_imagenet(root):
    write.class_folders(root / "images", TIERED["test"])
    write.table(root / "train.csv", ["filename", "label"], [["x.JPEG", "n01440764"]])


def cached_folders(root):
    write.class_folders(root, TIERED["test"])
    write.ren_tiered_unpacked(root, CIFAR)


def folders_beside_pickles(root):
    write.class_folders(root, TIERED["test"])
    write.metaoptnet_cifar(root, CIFAR)


def folders_beside_tables(root):
    write.class_folders(root / "images", TIERED["test"])
    for name in ("labels.csv", "info.json", "Data_Entry_2017.csv", "test.csv", "test.json"):
        write.put(root / name, b"\xff\x00 anything")


@pytest.mark.parametrize(
    "writer",
    [
        listed_subset_of_imagenet,
        cached_folders,
        folders_beside_pickles,
        folders_beside_tables,
        lambda root: write.class_folders(root / "dataset/train", TIERED["test"]),
        lambda root: write.class_folders(root / "2750", TIERED["test"]),
        lambda root: write.class_folders(root / "test", TIERED["test"]),
    ],
)
def test_class_folders_that_resemble_a_benchmark_stay_class_folders(writer, root):
    writer(root)
    np.testing.assert_equal(converted(root), {"test": TIERED["test"]})


OWN = write.pictures({"test": ["n01440764", "n01930112", "n02979186"]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.csv", "image_name,class_name\nn01440764_0.JPEG,n01440764\n"),
        ("test.csv", "filename,label\nn01930112_0.JPEG,n01930112\n"),
        ("test.csv", "label,predicted\nn01440764,n01440764\nn01930112,n02979186\n"),
        ("test.csv", "file,label,predicted\nn01440764_0.JPEG,n01440764,n01930112\n"),
        ("test.csv", "n01440764,n01473806\n"),
        ("train.json", json.dumps({"class_names": list(OWN["test"]), "epochs": 3})),
        ("val.json", json.dumps({"class_names": ["n01440764"], "class_roots": ["a/n01440764"]})),
    ],
)
@pytest.mark.parametrize("parent", ["", "images", "train"])
def test_a_stray_file_leaves_folders_of_synsets_as_they_are(name, text, parent, root):
    write.class_folders(root / parent, OWN["test"])
    expected = converted(root)
    write.put(root / name, text)
    np.testing.assert_equal(converted(root), expected)
    np.testing.assert_equal(list(expected.values()), [OWN["test"]])


def stanford_dogs(root):
    write.ravi(root, {"train": OWN["test"]})
    rewrite(root / "train.csv", ",n01440764", ",n02085620-Chihuahua")


def own_labels_and_notes(root):
    write.meta_album(root, ALBUM, ("file", "label", "site"))
    write.put(root / "info.json", '{"camera": 3}')


@pytest.mark.parametrize(
    "writer",
    [
        stanford_dogs,
        own_labels_and_notes,
        partial(write.ravi, data=OWN),
        partial(write.metaoptnet_tiered, data=OWN),
    ],
)
def test_other_data_in_a_benchmarks_layout_is_not_taken_for_it(writer, root):
    writer(root)
    with pytest.raises(InputError, match=r"has (only one class|no class folders)"):
        converted(root)


def test_eurosat_with_stated_bands_is_a_users_own(root):
    write.eurosat(root, TILES)
    found = converted(root, bands=(3, 2, 1))
    np.testing.assert_equal(found["test"]["River"][0], TILES["test"]["River"][0][..., ::-1])


def rewrite(path, old, new):
    assert old in path.read_text(encoding="utf-8")
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


TRUTH = "ISIC2018_Task3_Training_GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv"


@pytest.mark.parametrize(
    ("writer", "data", "path", "change", "message"),
    [
        (write.ravi, MINI, "val.csv", ("n01855672", "n01930112"), "both the val and the test"),
        (write.ravi, MINI, "val.csv", (",n01855672", ","), 'Line 5 of .* has no "label"'),
        (write.ravi, MINI, "val.csv", ("filename", "x"), "val.csv has no header row"),
        (write.ravi, MINI, "images/n0193011200000001.jpg", None, "01.jpg: it does not exist"),
        (write.ravi, MINI, "images", None, 'no folder for "n01532829".* link the class folders'),
        (write.r2d2, MINI, "data/n01855672", None, 'no folder for "n01855672", a class of the val'),
        (write.easyfsl_tiered, TIERED, "val.json", ("roots", "x"), "val.json is damaged"),
        (write.ren_tiered, TIERED, "val_labels.pkl", None, "has no val_labels.pkl"),
        (write.ren_tiered, TIERED, "val_images_png.pkl", None, "has no val_images_png.pkl"),
        (write.isic, LESIONS, TRUTH, ("1.0,0.0", "1.0,1.0"), "Line 2 .* a 1 for 2 classes"),
        (write.meta_album, ALBUM, "labels.csv", ('"', ""), "more cells than the header"),
        (write.meta_album, ALBUM, "labels.csv", (".jpg", ".png"), 'no image of the class "007"'),
    ],
)
def test_a_faulty_copy_is_refused_with_its_cause(writer, data, path, change, message, root):
    writer(root, data)
    if change:
        rewrite(root / path, *change)
    else:
        (shutil.rmtree if (root / path).is_dir() else Path.unlink)(root / path)
    with pytest.raises(InputError, match=message):
        converted(root)
    assert list(root.parent.iterdir()) == [root]


@pytest.mark.parametrize(
    "content",
    [
        {"data": np.zeros((3, 4, 4, 3), "u1"), "labels": [2, 5]},
        {"data": np.zeros((2, 4, 4, 3), "f4"), "labels": [2, 5]},
        {"data": np.zeros((2, 3, 4, 4), "u1"), "labels": [2, 5]},
        {"labels": [2, 5]},
        [2, 5],
    ],
)
def test_arrays_of_another_shape_are_refused(content, root):
    write.put(root / "CIFAR_FS_test.pickle", pickle.dumps(content))
    with pytest.raises(InputError, match=r"CIFAR_FS_test\.pickle is damaged"):
        converted(root)


@pytest.mark.parametrize("name", ["test_labels.pkl", "test_images.npz"])
def test_one_file_of_a_benchmark_points_to_its_folder(name, root, cli):
    write.metaoptnet_tiered(root, TIERED)
    cli("convert", root / name, root / "s.h5").assert_refused(f"Give its folder, {root}.")
    cli("episodes", root / name).assert_refused(f"Give its folder, {root}.")


def test_one_split_needs_no_images_of_the_others(root):
    write.r2d2(root, MINI)
    shutil.rmtree(root / "data/n01532829")
    np.testing.assert_equal(converted(root, split="val"), {"val": MINI["val"]})


@pytest.mark.parametrize(
    ("writer", "data", "pattern"),
    [
        (write.ravi, MINI, "*.csv"),
        (write.r2d2, MINI, "splits/*/*.txt"),
        (write.tiered_lists, TIERED, "*.csv"),
        (write.isic, LESIONS, "*/*.csv"),
    ],
)
def test_lists_and_tables_may_have_been_through_a_spreadsheet(writer, data, pattern, root):
    writer(root, data)
    for path in root.glob(pattern):
        lines = path.read_text().replace(",", " ; ").replace(".0", ",0").splitlines()
        text = "\r\n".join(["# Saved on Monday", *lines, " ; ", lines[-1]])
        path.write_bytes(text.encode("utf-16"))
    np.testing.assert_equal(converted(root), data)


def test_tiered_lists_may_have_a_header_and_further_columns(root, caplog):
    write.tiered_lists(root, TIERED)
    for path in root.glob("*.csv"):
        path.write_text("class,group,note\n" + path.read_text().replace("\n", ",checked\n"))
    np.testing.assert_equal(converted(root), TIERED)
    assert "Line 1: class, group, note" in caplog.text


def test_isics_classes_are_the_same_however_its_table_spells_them(root):
    write.isic(root, LESIONS)
    rewrite(root / TRUTH, "1.0", "1.00E+00")
    rewrite(root / TRUTH, "image,VASC,NV", "Image,vasc,Nv")
    np.testing.assert_equal(converted(root), LESIONS)
