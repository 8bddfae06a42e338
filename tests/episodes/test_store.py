import pickle
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.episodes.writer import write_store
from fsl_wfrm.images.classfolders import SPLITS

classes = st.tuples(
    st.text(min_size=1), st.sampled_from(SPLITS), st.lists(st.binary(min_size=1), max_size=4)
)


def read_all(path):
    with Store(path) as store:
        return store.spec, store.fingerprint, [store.read(index) for index in range(len(store))]


@given(st.lists(classes, min_size=1, max_size=5))
def test_what_is_written_is_read(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "property.h5"
    spec = DatasetSpec("F/A-18 é", tuple(ClassSpec(n, len(files), s) for n, s, files in content))
    images = [image for *_, files in content for image in files]
    write_store(path, spec, images)
    assert read_all(path)[::2] == (spec, images)


def test_images_that_span_several_writes(tmp_path):
    images = [np.random.RandomState(seed).bytes(3_000_001) for seed in range(7)]
    write_store(tmp_path / "big.h5", DatasetSpec("big", (ClassSpec("a", 7),)), iter(images))
    assert read_all(tmp_path / "big.h5")[2] == images


def test_the_fingerprint_covers_images_and_classes_but_not_the_name(tmp_path):
    def fingerprint(name="x", label="a", images=(b"12", b"3")):
        write_store(tmp_path / "s.h5", DatasetSpec(name, (ClassSpec(label, 2),)), images)
        return read_all(tmp_path / "s.h5")[1]

    assert fingerprint() == fingerprint(name="y")
    assert len({fingerprint(), fingerprint(label="b"), fingerprint(images=(b"1", b"23"))}) == 3


def test_an_interrupted_write_leaves_the_old_store_and_nothing_else(toy_store, tmp_path):
    path = shutil.copy(toy_store, tmp_path)

    def images():
        yield b"first"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_store(tmp_path / toy_store.name, DatasetSpec("x", (ClassSpec("a", 2),)), images())
    assert read_all(path) == read_all(toy_store)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.9999])
def test_a_truncated_store_is_refused(share, toy_store, tmp_path):
    data = toy_store.read_bytes()
    (tmp_path / "cut.h5").write_bytes(data[: int(share * len(data))])
    with pytest.raises(InputError, match=r"cut\.h5 is truncated or damaged"):
        Store(tmp_path / "cut.h5")


def test_a_flipped_byte_never_gives_other_data(toy_store, tmp_path):
    data, expected, refused = toy_store.read_bytes(), read_all(toy_store), 0
    positions = [*range(8, 3000, 41), *np.random.RandomState(0).randint(len(data), size=30)]
    for position in positions:
        damaged = bytearray(data)
        damaged[position] ^= 0x10
        (tmp_path / f"{position}.h5").write_bytes(damaged)
        try:
            assert read_all(tmp_path / f"{position}.h5") == expected
        except InputError:
            refused += 1
    assert refused > len(positions) / 3


def test_other_files_are_refused(toy_store, tmp_path):
    with h5py.File(tmp_path / "foreign.h5", "w") as file:
        file["image"] = [1]
    with h5py.File(shutil.copy(toy_store, tmp_path / "newer.h5"), "r+") as file:
        file.attrs["format_version"] = 99
    (tmp_path / "text.h5").write_text("not a store at all")
    for name, message in {
        "foreign.h5": "not an fsl-wfrm store",
        "text.h5": "not an fsl-wfrm store",
        ".": "not an fsl-wfrm store",
        "newer.h5": "format version 99.*Upgrade",
        "absent.h5": "does not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            Store(tmp_path / name)


def test_a_store_can_be_sent_to_a_worker(toy_store):
    with Store(toy_store) as store, pickle.loads(pickle.dumps(store)) as copy:
        assert copy.read(5) == store.read(5)
