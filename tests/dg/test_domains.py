import gzip
import json
import shutil
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fsl_wfrm import InputError
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.layouts import read_domains
from fsl_wfrm.dg.domains.trees import with_lists
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.images.decoding import decode
from fsl_wfrm.images.folders import File
from tests.dg.helpers import write_decathlon
from tests.helpers import shared


def read(*paths, **options):
    return {domain.name: domain for domain in read_domains(paths, ExitStack(), **options)}


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(domain, rows):
    return [(domain.files[i].name[-5], domain.classes[domain.labels[i]]) for i in rows]


def write_pacs(root, images="kfold", lists=".", line="{domain}/{name} {label}"):
    names = {"train": ["dog/1.jpg", "horse/3.png"], "crossval": ["dog/2.jpg"]}
    names["test"] = [*names["train"], *names["crossval"], "horse/4.png"]
    (root / lists).mkdir(parents=True, exist_ok=True)
    for domain in ("art_painting", "sketch"):
        touch(root / images / domain, names["test"])
        for part, own in names.items():
            lines = [line.format(domain=domain, name=name, label=7) for name in own]
            (root / lists / f"{domain}_{part}_kfold.txt").write_text("\n".join(lines))
    return root


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"images": "pacs/images", "lists": "pacs/splits"},
        {"images": "PACS/kfold", "lists": "PACS/Train val splits"},
        {"images": "pacs_data", "lists": "."},
        {"images": "pacs_data", "lists": "pacs_label"},
        {"images": ".", "lists": "lists"},
        {"line": "/home/someone/PACS/kfold/{domain}/{name} 0\r"},
    ],
)
def test_pacs_with_its_lists(layout, zipped, tmp_path):
    root = write_pacs(tmp_path / "data", **layout)
    if zipped:
        root = tmp_path / shutil.make_archive(root, "zip", root)
    domains = read(root)
    assert list(domains) == ["art_painting", "sketch"]
    train, val, test = domains["sketch"].official_parts(0)
    assert listed(domains["sketch"], train) == [("1", "dog"), ("3", "horse")]
    assert listed(domains["sketch"], val) == [("2", "dog")]
    assert len(test) == 4
    *_, scored = domains["sketch"].probe_parts(0)
    assert listed(domains["sketch"], scored) == [("2", "dog"), ("4", "horse")]


def test_a_spreadsheets_empty_cells_change_nothing_and_comments_are_named(tmp_path, caplog):
    text = "sketch/dog/1.jpg,1.0\n,\n#sketch/horse/4.png,2\nsketch/horse/3.png,\n"
    (write_pacs(tmp_path) / "sketch_train_kfold.txt").write_text(text)
    sketch = read(tmp_path)["sketch"]
    assert listed(sketch, sketch.official["train"]) == [("1", "dog"), ("3", "horse")]
    assert "comment: #sketch/horse/4.png" in caplog.text


def test_images_beside_domains_or_splits_are_named(tmp_path, caplog):
    read(touch(tmp_path, ["a/train/cat/1.jpg", "b/cat/1.jpg", "top.jpg", "a/loose.jpg"]))
    assert [caplog.text.count(name) for name in ("top.jpg", "loose.jpg")] == [1, 1]


def test_the_real_pacs_has_its_published_counts():
    domains = read(shared("data/pacs.zip"))
    counts = {name: [*map(len, d.official_parts(0))] for name, d in domains.items()}
    assert counts == {
        "art_painting": [1840, 208, 2048],
        "cartoon": [2107, 237, 2344],
        "photo": [1499, 171, 1670],
        "sketch": [3531, 398, 3929],
    }
    assert domains["photo"].classes == (
        *["dog", "elephant", "giraffe", "guitar", "horse", "house"],
        "person",
    )


def test_vlcs_with_its_split_folders(tmp_path):
    parts = {"train": "12", "crossval": "3", "full": "123", "test": "45"}
    names = [f"{p}/{c}/{i}.jpg" for p, own in parts.items() for c in range(5) for i in own]
    for name in ("CALTECH", "LABELME", "PASCAL", "SUN"):
        touch(tmp_path / "VLCS" / name, names)
    domain = read(tmp_path)["SUN"]
    assert domain.classes == ("bird", "car", "chair", "dog", "person")
    found = [sorted(listed(domain, rows)) for rows in domain.official_parts(0)]
    assert found == [[(i, c) for i in own for c in domain.classes] for own in ("12", "3", "45")]


def test_dassls_officehome_is_tested_whole(tmp_path):
    names = [f"{p}/{c}/{i}.jpg" for p, i in (("train", 1), ("val", 2)) for c in ("Bed", "train")]
    touch(tmp_path / "office_home_dg/art", names), touch(tmp_path / "office_home_dg/clipart", names)
    domain = read(tmp_path)["art"]
    _, val, test = domain.official_parts(0)
    assert listed(domain, val) == [("2", "Bed"), ("2", "train")]
    assert len(test) == 4


@pytest.mark.parametrize("wrapper", ["OfficeHomeDataset_10072016", "office_home", "PACS", "."])
def test_unsplit_trees(wrapper, tmp_path):
    names = [f"{d}/{c}/{i}.jpg" for d in ("Art", "Real World") for c in "ab" for i in range(10)]
    touch(tmp_path / wrapper, [*names, "ImageInfo.csv", "imagelist.txt", ".DS_Store"])
    domains = read(tmp_path)
    assert list(domains) == ["Art", "Real World"]
    assert [*map(len, domains["Art"].official_parts(0))] == [18, 2, 20]


@given(st.lists(st.integers(2, 30), min_size=3, max_size=5), st.integers(0, 2**40))
def test_random_splits_are_disjoint_whole_and_repeatable(sizes, seed):
    entries = [(None, str(label), None) for label, size in enumerate(sizes) for _ in range(size)]
    domain, count = Domain.of("d", entries), sum(sizes)
    for method in (domain.official_parts, domain.domainbed_parts, domain.probe_parts):
        train, val, _ = method(seed)
        assert sorted([*train, *val]) == list(range(count))
        assert np.array_equal(val, method(seed)[1])
    train, val, test = domain.domainbed_parts(seed)
    assert len(val) == int(0.2 * count + 1e-9)
    assert np.array_equal(test, train)
    fitted = np.bincount(domain.labels[domain.probe_parts(seed)[0]])
    assert fitted.tolist() == [(size + 1) // 2 for size in sizes]


def test_each_trial_and_domain_has_its_own_split():
    domains = [Domain.of(name, [(None, "c", None)] * 50) for name in "ab"]
    assert len({tuple(d.domainbed_parts(seed)[1]) for d in domains for seed in range(3)}) == 6


@given(
    st.lists(st.text("ab 1é,-", min_size=1, max_size=6), min_size=1, max_size=5, unique=True),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", " 1", "\t12", ",0", " 3  "]),
    st.sampled_from(["d/", "", "C:\\data\\d\\", "./d/"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_list_names_the_same_files_however_it_is_written(stems, end, label, prefix, encoding):
    files = [File.in_memory(f"root/d/{c}/{stem}.jpg", b"") for c in "xy" for stem in stems]
    domain = Domain.of("d", [(file, file.name[7], None) for file in files])
    text = end.join(f"{prefix}y/{stem}.jpg{label}" for stem in stems)
    found = with_lists(domain, {"d": {"train": File.in_memory("list", text.encode(encoding))}})
    assert found.official["train"].tolist() == list(range(len(stems), 2 * len(stems)))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "train",
            "sketch/dog/1.jpg 1\nsketch/dog/9.jpg 1",
            r"(?s)1 file.*line 2: sketch/dog/9.jpg",
        ),
        ("train", "art_painting/dog/1.jpg 1", 'not in the domain "sketch"'),
        ("crossval", "sketch/dog/1.jpg 1", "must not be trained on"),
        ("crossval", "\n", "lists no images"),
    ],
)
def test_faulty_lists(name, text, message, tmp_path):
    (write_pacs(tmp_path) / f"sketch_{name}_kfold.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.jpg", "dog/1.jpg"], '"cat" has no class folders'),
        (["train/cat/1.jpg", "val/cat/1.jpg"], "holds the splits"),
        (["a/val/cat/1.jpg", "b/val/cat/1.jpg"], "no train folder"),
        (["a/train/cat/1.jpg", "a/dog/1.jpg", "b/cat/1.jpg"], "Move the others"),
        (["photo_train.hdf5"], "0 folder"),
    ],
)
def test_what_is_not_a_tree_of_domains(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(touch(tmp_path, names))


def test_a_folder_a_store_and_a_list_are_each_one_domain(toy_images, tmp_path):
    store = convert(toy_images, tmp_path / "stored.h5", name="stored")
    rows = [f"{path},{path.parent.name}" for path in toy_images.glob("*/*")]
    (tmp_path / "listed.csv").write_text("\n".join(rows), encoding="utf-8")
    with ExitStack() as stack:
        domains = read_domains([toy_images, store, tmp_path / "listed.csv"], stack)
        contents = [
            [(f.read(), d.classes[c]) for f, c in zip(d.files, d.labels, strict=True)]
            for d in domains
        ]
    assert contents[0] == contents[1] == contents[2]
    with pytest.raises(InputError, match="Two of the paths"):
        read(toy_images, toy_images)
    with pytest.raises(InputError, match="is one domain"):
        read(store)


@pytest.mark.parametrize("dealt", [False, True])
def test_rotated_mnist(dealt, tmp_path):
    shutil.unpack_archive(shared("data/mnist.zip"), tmp_path)
    pixels, labels = (
        np.frombuffer(gzip.decompress(next(tmp_path.glob(f"*/*{name}*")).read_bytes())[at:], "u1")
        for name, at in (("images", 16), ("labels", 8))
    )
    domains = read(tmp_path, dealt=dealt)
    rows = {name: [int(f.name.split()[1]) for f in d.files] for name, d in domains.items()}
    assert list(rows) == ["M0", "M15", "M30", "M45", "M60", "M75"]
    if dealt:
        assert sorted(row for own in rows.values() for row in own) == list(range(10_000))
    else:
        train, val, test = domains["M30"].official_parts(0)
        assert np.array_equal(domains["M30"].probe_parts(0)[2], val)
        assert rows["M0"] == rows["M75"]
        assert len(set(rows["M0"])) == len({*train, *val}) == 1200
        assert Counter(domains["M30"].labels[test]) == dict.fromkeys(range(10), 100)
    assert np.array_equal(domains["M45"].labels, labels[rows["M45"]])
    for file, row in zip(domains["M45"].files[:20], rows["M45"], strict=False):
        digit = pixels.reshape(-1, 28, 28)[row].astype(float)
        expected = ndimage.rotate(digit, 45 if dealt else -45, reshape=False, order=1)
        assert np.abs(np.asarray(decode(file.read(), ""))[..., 0] - expected).mean() < 1


def test_decathlon(tmp_path, caplog):
    root = write_decathlon(tmp_path / "decathlon-1.0", {"dtd": 2, "imagenet12": 2, "svhn": 3})
    shutil.rmtree(root / "data/imagenet12")
    domains = read(tmp_path)
    assert list(domains) == ["dtd", "svhn"]
    assert "imagenet12" in caplog.text
    svhn = domains["svhn"]
    assert [int(file.name.split("/")[-2]) - 1 for file in svhn.files] == svhn.labels.tolist()
    assert {svhn.files[row].name.split("/")[-3] for row in svhn.probe_parts(0)[2]} == {"val"}

    next((root / "data/svhn/val").glob("*/*")).unlink()
    with pytest.raises(InputError, match=r"svhn_val.json names 1 file"):
        read(tmp_path)
    (root / "annotations/dtd_val.json").write_text(json.dumps({"images": []}))
    with pytest.raises(InputError, match=r"dtd_val.json is damaged"):
        read(tmp_path)
