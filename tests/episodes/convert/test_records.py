"""The official TFRecords and PMF's HDF5, alone and by the folder."""

import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tfrecord import TFRecordWriter

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.episodes.convert import convert, pipeline
from fsl_wfrm.episodes.convert.tfrecords import masked_crc32c, parse_example, read_records
from tests.helpers import DATA, encoded, flat_spec, picture, shared, write_pmf, write_records

SIZES = {"F/A-18": 3, "b": 2, "a": 4}
SPEC = flat_spec("aircraft", SIZES, splits=(1, 0, 2))
FILES = {
    c: [encoded(picture(c, i), "JPEG") for i in range(n)] for c, n in enumerate(SIZES.values())
}
VECTOR = json.loads((DATA / "tfrecord_example.json").read_text())
RECORD = bytes.fromhex(VECTOR["record_hex"])


def test_the_test_vectors():
    assert masked_crc32c(b"123456789") == 0xC78AB0E5
    (payload,) = read_records(io.BytesIO(RECORD))
    assert len(payload) == VECTOR["payload_length"]
    assert parse_example(payload) == (VECTOR["image_ascii"].encode(), VECTOR["label"])


def test_an_unpacked_label_before_the_image():
    label, image = "0a0e0a056c6162656c12051a0308ac02", "0a100a05696d61676512070a050a03616263"
    assert parse_example(bytes.fromhex(f"0a22{label}{image}")) == (b"abc", 300)


@given(st.binary(min_size=1, max_size=400), st.integers(0, 2**40))
def test_examples_from_an_independent_writer(image, label):
    features = {"weight": (0.5, "float"), "image": (image, "byte"), "label": (label, "int")}
    assert parse_example(TFRecordWriter.serialize_tf_example(features)) == (image, label)


@pytest.mark.parametrize("position", range(1, len(RECORD), 3))
def test_any_cut_or_flipped_byte_is_caught(position):
    flipped = RECORD[:position] + bytes([RECORD[position] ^ 1]) + RECORD[position + 1 :]
    for damaged, message in ((RECORD[:position], "cut short"), (flipped, "checksum")):
        with pytest.raises(ValueError, match=f"byte {len(RECORD)} .*{message}"):
            list(read_records(io.BytesIO(RECORD + damaged)))


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("write", [write_records, write_pmf])
def test_classes_and_images_keep_the_official_order(write, processes, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "PROCESSES_FROM", 0 if processes else 100)
    with Store(convert(write(tmp_path / "in", SPEC, FILES), tmp_path / "s.h5")) as store:
        assert (store.name, store.spec.official, store.spec.partial) == ("aircraft", True, False)
        assert [(c.name, c.size, c.split) for c in store.spec.classes] == [
            ("F/A-18", 3, "train"),
            ("b", 2, "test"),
            ("a", 4, "test"),
        ]
        for index, data in enumerate(data for files in FILES.values() for data in files):
            assert np.array_equal(store.image(index), Image.open(io.BytesIO(data)))


def test_imagenets_schema_keeps_its_graph(tmp_path):
    spec = json.loads(
        shared("meta-dataset/dataset_specs/ilsvrc_2012_dataset_spec.json").read_text()
    )
    spec["images_per_class"]["TEST"] = dict.fromkeys(spec["images_per_class"]["TEST"], 2)
    source = write_records(tmp_path / "in", spec, dict.fromkeys(range(870, 1000), FILES[1]))
    with Store(convert(source, tmp_path / "s.h5", split="test")) as store:
        ways = {episode.way for episode in map(Sampler(store).episode, range(150))}
    assert ways == {6, 7, 8, 9, 11, 12, 13, 16, 26, 28, 50}


def test_exif_rotation_is_ignored_as_tensorflow_ignores_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(picture(0, 0, (30, 20)), "JPEG", exif=exif.tobytes())
    source = write_records(tmp_path / "in", flat_spec("fungi", {"a": 1}), {0: [data]})
    with Store(convert(source, tmp_path / "s.h5")) as store:
        assert store.image(0).size == (30, 20)


@pytest.mark.parametrize("write", [write_records, write_pmf])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({0: FILES[0], 1: FILES[1]}, "1 of 3 classes are missing"),
        (FILES | {2: FILES[0]}, "3 in place of 4"),
    ],
)
def test_a_partial_copy_is_refused_or_marked_in_every_report(
    write, files, message, cli, tiny_backbone, tmp_path
):
    source, store = (
        write(tmp_path / "in", SPEC | {"classes_per_split": {"TEST": 3}}, files),
        tmp_path / "s.h5",
    )
    cli("convert", source, store).assert_refused(message, "--allow-partial")
    assert list(tmp_path.iterdir()) == [source]
    assert cli("convert", source, store, "--allow-partial").status == 0
    flags = ("--backbone", tiny_backbone, "--image-size", 32, "--method", "protonet", "--way", 2)
    assert (
        "partial" in cli("evaluate", store, "--out", tmp_path / "run", "--episodes", 2, *flags).out
    )
    for style in ("table", "json", "csv", "markdown", "latex", "html"):
        assert "partial" in cli("report", tmp_path / "run", "--format", style, "--no-published").out


@pytest.mark.parametrize(
    ("write", "name", "change", "message"),
    [
        (
            write_records,
            "1.tfrecords",
            lambda data: data[:-9],
            r"1\.tfrecords is damaged.*cut short",
        ),
        (write_records, "1.tfrecords", lambda data: RECORD, "label 300, not 1"),
        (write_records, "dataset_spec.json", lambda data: data[:50], r"spec\.json is damaged"),
        (
            write_records,
            "dataset_spec.json",
            lambda data: data.replace(b"{}", b"{}_{}"),
            "several files",
        ),
        (write_pmf, "1.h5", lambda data: data[:2000], r"1\.h5 is damaged"),
        (
            write_pmf,
            "1.h5",
            lambda data: b"version https://git-lfs.github.com/spec/v1",
            "git lfs pull",
        ),
    ],
)
def test_damage_is_named(write, name, change, message, tmp_path):
    source = write(tmp_path / "in", SPEC, FILES)
    (source / name).write_bytes(change((source / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        convert(source, tmp_path / "s.h5", allow_partial=True)


def test_a_folder_of_datasets_survives_one_failure_and_resumes(cli, tmp_path):
    source, out = tmp_path / "all", tmp_path / "stores"
    write_records(source / "a", SPEC, {})
    write_pmf(source / "wrapped" / "dtd", SPEC | {"name": "dtd"}, FILES)
    (source / "notes").mkdir()
    cli("convert", source, tmp_path / "one.h5").assert_refused('"aircraft", "dtd"')
    cli("convert", source, out).assert_refused("1 of 2 datasets failed", "aircraft:", '"notes"')
    finished = (out / "dtd.h5").stat().st_ino

    shutil.rmtree(source / "a")
    write_records(source / "a", SPEC, FILES)
    assert "Keeping" in cli("convert", source, out).err
    assert sorted(path.name for path in out.iterdir()) == ["aircraft.h5", "dtd.h5"]
    assert (out / "dtd.h5").stat().st_ino == finished
    with Store(convert(source, tmp_path / "one.h5", dataset="dtd", split="test")) as store:
        assert (store.name, len(store)) == ("dtd", 6)


def test_a_subset_with_its_own_spec_does_not_pass_for_the_dataset(cli, tiny_backbone, tmp_path):
    result = cli("convert", write_pmf(tmp_path / "in", SPEC, FILES), tmp_path / "s.h5")
    flags = ("--backbone", tiny_backbone, "--image-size", 32, "--method", "protonet", "--way", 2)
    cli("evaluate", tmp_path / "s.h5", "--out", tmp_path / "run", "--episodes", 2, *flags)
    for text in (result.err, cli("report", tmp_path / "run").out):
        assert "not the official ones" in text
        assert "squashed" in text


def test_clutter_in_a_folder_of_datasets_costs_only_what_it_touches(cli, tmp_path):
    source = tmp_path / "all"
    for folder, name in (("a", "a"), ("b", "b"), ("b again", "b"), ("c", "c")):
        write_records(source / folder, SPEC | {"name": name}, FILES)
    shutil.make_archive(source / "a", "zip", source / "a")
    (source / "c/dataset_spec.json").write_text("{")
    np.save(source / "mean.npy", [0.5])
    cli("convert", source, tmp_path / "out").assert_refused("2 of 3", "b again", "json is damaged")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.h5"]
