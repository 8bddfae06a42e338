"""Class folders and zips hold more than photographs of classes, under names of many kinds."""

import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.folders import find_images
from fsl_wfrm.images.labelled import read_labelled
from fsl_wfrm.images.pixels import read_pixels
from tests.helpers import encoded, picture, write_classes


def counts(path, **options):
    return {name: len(files) for name, files in read_labelled(path, **options).by_class().items()}


def test_subfolders_are_groups_that_span_classes(tmp_path):
    write_classes(tmp_path, {"bad": 1, "bad/board7/a": 1, "good/board7": 2, "good/board8": 1})
    _, labels, groups = read_labelled(tmp_path, folder_groups=True)
    assert labels == ["bad", "bad", "good", "good", "good"]
    assert groups == [None, "board7", "board7", "board7", "board8"]
    assert read_labelled(tmp_path).groups == [None] * 5


def test_spellings_of_one_class_are_one_class_in_a_support_set_and_a_store(tmp_path):
    root = write_classes(tmp_path / "d", {"cat": 1, "cat ": 2, "1": 1, "1.0": 1, "a_b": 1})
    assert counts(root) == {"1": 2, "a_b": 1, "cat": 3}
    assert counts(root, known=[1.0, "a/b"]) == {"1.0": 2, "a/b": 1, "cat": 3}
    with Store(convert(root, tmp_path / "s.h5")) as store:
        assert {entry.name: entry.size for entry in store.spec.classes} == counts(root)


def test_unlabelled_folders_are_left_out_and_counted(tmp_path, caplog):
    write_classes(tmp_path, {"a": 1, "b": 1, "none of these": 2, "Unlabeled": 1, "NA": 0})
    assert counts(tmp_path) == {"a": 1, "b": 1}
    assert "Leaving out 3 unlabelled image(s)" in caplog.text
    assert counts(tmp_path, known=["none of these"])["none of these"] == 2
    write_classes(tmp_path / "z", {"train/a": 1, "train/b": 1, "unlabelled": 1})
    with pytest.raises(InputError, match="splits"):
        counts(tmp_path / "z", known=["a", "b"])


def test_a_lone_folder_of_folders_is_not_taken_for_new_classes(tmp_path):
    more = write_classes(tmp_path / "more", {"fox/day1": 1, "fox/day2": 1})
    with pytest.raises(InputError, match=r'could be "fox", or .* "day1", "day2"'):
        counts(more, known=["cat", "dog"])
    assert counts(more, known=["cat", "dog"], folder_groups=True) == {"fox": 2}
    assert counts(more, known=["cat", "fox"]) == {"fox": 2}
    for path, known in ((more / "fox", ["cat"]), (more, ["day1"]), (more, [])):
        assert counts(path, known=known) == {"day1": 1, "day2": 1}
    picture(0, 0).save(more / "fox/loose.png")
    assert counts(more, known=["cat", "dog"]) == {"fox": 3}


def test_masks_beside_photographs_are_left_out(tmp_path, caplog):
    root = write_classes(tmp_path / "d", {"a": 2, "b/images": 2, "b/masks": 2, "mask": 1})
    mask = Image.fromarray(np.tri(32, dtype="u1") * 255)
    for name in ("00_mask.png", "00_mask_1.png", "01-seg.png", "02.png"):
        mask.save(root / "a" / name)
    for name in ("a/02.jpg", "a/01.jpg", "mask/nurse_mask.png"):  # 01.png is a photograph too.
        picture(0, 0).save(root / name)
    assert counts(root) == {"a": 4, "b": 2, "mask": 2}
    assert "Leaving out 6 mask(s)" in caplog.text
    with Store(convert(root, tmp_path / "s.h5")) as store:
        assert len(store) == 8


def test_pictures_in_other_formats_are_named_as_unreadable(tmp_path):
    picture(0, 0).save(tmp_path / "a.tga")
    contents = {
        "b.jxl": b"\xff\x0a..",
        "IM0001": bytes(128) + b"DICM",
        "c.CR3": b"?",
        "d.CR3": b"?",
    }
    for name, content in (contents | {"d.JPG": encoded(picture(0, 0))}).items():
        (tmp_path / name).write_bytes(content)
    read = [pixels for _, pixels in read_pixels(find_images(tmp_path), 8)]
    reasons = [p.reason.partition(" files")[0] for p in read if isinstance(p, UnreadableImage)]
    assert (len(read), reasons) == (5, ["DICOM", "TGA", "JPEG XL", "camera RAW"])


def legacy_zip(path, names, encoding, unicode_too=False):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), self.flag_bits

    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            member = Unflagged(name)
            if unicode_too:  # Info-ZIP's Unicode Path field.
                field = struct.pack("<BI", 1, zlib.crc32(name.encode(encoding))) + name.encode()
                member.extra = struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(member, encoded(picture(0, 0)))
    return path


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp932", ["ソファ", "ソックス"]),
        ("cp932", ["ネコ", "a"]),
        ("gbk", ["猫", "狗"]),
        ("cp866", ["кот", "a"]),
    ],
)
def test_class_names_in_a_windows_code_page_are_never_garbled(encoding, classes, tmp_path):
    names = [f"{name}/0.png" for name in classes]
    with pytest.raises(InputError, match="unknown encoding"):
        counts(legacy_zip(tmp_path / "a.zip", names, encoding))
    assert counts(legacy_zip(tmp_path / "b.zip", names, encoding, True)) == dict.fromkeys(
        classes, 1
    )
    elsewhere = [f"{classes[0]}/{label}/{name}.png" for label in "ab" for name in classes]
    assert counts(legacy_zip(tmp_path / "c.zip", elsewhere, encoding)) == {"a": 2, "b": 2}


def test_western_names_need_no_flag(tmp_path):
    archive = legacy_zip(tmp_path / "a.zip", ["crème brûlée/0.png", "Äpfel, groß/0.png"], "cp850")
    assert counts(archive) == {"crème brûlée": 1, "Äpfel, groß": 1}


def test_the_parts_of_a_download_are_not_classes(tmp_path):
    write_classes(tmp_path, {"images_001/images": 1, "images_002/images": 1})
    with pytest.raises(InputError, match="parts of a download"):
        counts(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names.")
def test_escape_codes_in_names_never_reach_the_terminal(cli, tmp_path):
    root = write_classes(tmp_path / "d", {"a": 1, "b": 1})
    for name in ("\x1b[2Jloose.png", "a/\x1b]0;title\x07.png"):
        (root / name).write_bytes(b"")
    for flags in ((), ("--skip-unreadable",)):
        messages = cli("convert", root, tmp_path / "s.h5", *flags).err
        assert ("\x1b" in messages, messages.count(r"\x1b")) == (False, 2)


def test_reading_and_decoding_need_no_torch(tmp_path):
    code = """
import pathlib, sys
from fsl_wfrm.images import datasets, labelled, pixels
files = labelled.read_labelled(pathlib.Path(sys.argv[1])).files
print(len(list(pixels.read_pixels(datasets.images_of(files), 8))), "torch" in sys.modules)
"""
    command = [sys.executable, "-c", code, write_classes(tmp_path, {"a": 2})]
    assert subprocess.check_output(command, text=True).split() == ["2", "False"]
