"""Support sets as people really have them read as their clean twins."""

import csv
import random
import re
import shutil
import unicodedata
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.images import folders as files
from fsl_wfrm.images.labelled import read_labelled
from fsl_wfrm.images.lists import read_list
from tests.helpers import picture, write_classes

SIZES = {"007": 1, "10": 2, "crème brûlée": 2}


def content(path):
    classes = read_labelled(path).by_class()
    return {name: sorted(f.read() for f in files) for name, files in classes.items()}


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "photos", SIZES)


@pytest.fixture
def clean(root):
    return {name: sorted(path.read_bytes() for path in (root / name).iterdir()) for name in SIZES}


def litter(root):
    for name in (".DS_Store", "10/Thumbs.db", "10/._00.png", "__MACOSX/10/._00.png", "README.md"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"\0\5\x16\7")
    shutil.copytree(root / "007", root / "10" / ".ipynb_checkpoints")
    (root / "007" / "notes.txt").write_text("BMW owners' club")


def test_litter_and_odd_names_change_nothing(root, clean):
    litter(root)
    (root / "007/00.png").rename(root / "007/00.JPG")
    (root / "10/00.png").rename(root / "10/download")
    (root / "10/day 2").mkdir()
    (root / "10/01.png").rename(root / "10/day 2/01.dat")
    (root / "10/loop").symlink_to(root)
    (root / "crème brûlée").rename(root / unicodedata.normalize("NFD", "crème brûlée"))
    assert content(root) == clean


class UnflaggedName(zipfile.ZipInfo):
    """As macOS writes names: decomposed UTF-8, without the flag that says so."""

    def _encodeFilenameFlags(self):
        return unicodedata.normalize("NFD", self.filename).encode(), self.flag_bits


@pytest.mark.parametrize("wrapper", ["", "my photos/", "./a/b/"])
@pytest.mark.parametrize("system", ["linux", "windows", "macos"])
def test_a_zip_equals_its_folder(system, wrapper, root, clean, tmp_path):
    litter(root)
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("__MACOSX/._photos", "")
        for path in filter(lambda path: path.is_file(), root.rglob("*")):
            name = wrapper + path.relative_to(root).as_posix()
            names = {"windows": name.replace("/", "\\"), "macos": UnflaggedName(name)}
            archive.writestr(names.get(system, name), path.read_bytes())
    assert content(tmp_path / "photos.zip") == clean


def rows(pattern="{path},{label}\n"):
    entries = [(f"photos/{name}/0{i}.png", name) for name in SIZES for i in range(SIZES[name])]
    return "".join(pattern.format(path=path, label=label) for path, label in entries)


LISTS = {
    "clean": "path,label\n" + rows(),
    "no header": rows(),
    "byte-order mark": "\ufeff" + rows(),
    "semicolons": "sep=;\nDatei;Klasse\n" + rows("{path};{label}\n"),
    "tabs": rows("{path}\t{label}\n"),
    "CRLF": "path,label\r\n" + rows("{path},{label}\r\n"),
    "backslashes": rows().replace("/", "\\"),
    "empty rows": "\n,\npath,label\n" + rows("{path},{label}\n\n , \n"),
    "title": "My photos, December,\nSecond line\n\nFile Name,Class\n" + rows("{path},{label},\n"),
    "title without header": "My photos\n" + rows(),
    "title like a header": "Class,Biology 101\n\n" + rows(),
    "preamble": "# a, b\n" * 300 + "Export,2026\nYear,2026\npath,label\n" + rows(),
    "label first": rows("{label},{path}\n"),
    "padding and quotes": rows(' "{path}", {label} \n'),
    "other columns": "id,label,notes,path\n" + rows("1,{label},,{path}\n"),
    "comments": "# export\npath,label\n" + rows("{path},{label}\n# done\npath,label\n"),
    "decomposed": unicodedata.normalize("NFD", rows()),
    "no-break spaces": rows().replace(",crème brûlée", ",crème\xa0brûlée\xa0"),
    "UTF-16": rows("{path}\t{label}\r\n").encode("utf-16"),
    "Windows-1252": rows().encode("cp1252"),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_equals_its_folder(kind, clean, tmp_path):
    text = LISTS[kind]
    (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert content(tmp_path / "list.csv") == clean


labels = (
    st.text("abé1 ,;|\"'#", min_size=1, max_size=6)
    .map(lambda text: " ".join(text.split()))
    .filter(bool)
)


@given(st.lists(labels, min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, names, delimiter, header):
    folder = tmp_path_factory.getbasetemp() / "written"  # The reader searches the folders in it.
    folder.mkdir(exist_ok=True)
    entries = [(str(folder / f"image {i}.png"), name) for i, name in enumerate(names)]
    with (folder / "written.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("path", "label")] * header + entries)
    assert [(file.name, label) for file, label, _ in read_list(folder / "written.csv")] == entries


def test_convert_uses_the_same_reader(root, tmp_path):
    (tmp_path / "list.tsv").write_text(LISTS["tabs"], encoding="utf-8")
    archive = shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "photos")
    fingerprints = set()
    for source in (root, archive, tmp_path / "list.tsv"):
        with Store(convert(source, tmp_path / "s.h5", overwrite=True)) as store:
            fingerprints.add(store.fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no labelled images"),
        ("a.png\nb.png\n", "no labelled images"),
        ("path,label\na.png,NA\nb.png,\n", "no labelled images"),
        ("a.png,x\n,y\n", "Line 2 .* no path"),
        ("a.png,x,1\nb.png,y,2\n", r"2 ways: --columns 1,2 \(a.png: x\); --columns 1,3"),
        ("path,label\na.png,gull, herring\nb.png,y\n", "Line 2 .* more cells"),
        ('a.png,x\nb.png,"y\nc.png,z\n', "quotes"),
    ],
)
def test_doubtful_lists_are_refused(text, message, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        content(tmp_path / "list.csv")


def test_a_test_folder_is_never_learned_from(tmp_path):
    write_classes(tmp_path, {"train/a": 1, "train/b": 1, "test/a": 1})
    with pytest.raises(InputError, match='splits "train", "test"'):
        content(tmp_path)


def test_large_and_broken_archives_are_refused_unread(root, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("a/1.png", "b/1.png"):
            archive.writestr(name, bytes(10**6))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10**5)
    with pytest.raises(InputError, match=r"a/1\.png cannot be read: it is larger than"):
        content(tmp_path / "bomb.zip")
    monkeypatch.setattr(files, "ALWAYS_ALLOWED_UNPACKED_BYTES", 10**6)
    with pytest.raises(InputError, match="over 100 times its size"):
        content(tmp_path / "bomb.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "bomb.zip").read_bytes()[:-50])
    with pytest.raises(InputError, match="whole zip archive"):
        content(tmp_path / "cut.zip")


@pytest.mark.parametrize("names", [["猫", "犬"], ["TNFα", "TGFβ"], ["✓", "✗"]])
def test_utf_8_is_never_second_guessed(names, tmp_path):
    text = "".join(f"{i}.png,{name}\n" for i, name in enumerate(names * 20))
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert [label for _, label, _ in read_list(tmp_path / "list.csv")] == names * 20


@pytest.mark.parametrize("header", ["", "path,label\n", "Datei,Klasse\n"])
def test_a_faulty_first_row_is_not_taken_for_a_title(header, root, tmp_path):
    (tmp_path / "list.csv").write_text(f"{header}photos/typo.pgn,10\n{rows()}", encoding="utf-8")
    with pytest.raises(InputError, match=r"typo\.pgn cannot be read"):
        content(tmp_path / "list.csv")


def test_a_row_that_may_or_may_not_be_a_comment_is_refused(root, tmp_path):
    (tmp_path / "list.csv").write_text("#" + rows("{label},{path}\n"), encoding="utf-8")
    with pytest.raises(InputError, match=r"Line 1 .* comment"):
        content(tmp_path / "list.csv")


def test_folders_above_the_classes_are_not_silently_taken_for_them(tmp_path, caplog):
    def tree(*parents):
        sizes = {f"{parent}/{name}": 1 for parent in parents for name in ("cat", "dog")}
        return write_classes(tmp_path / parents[0], sizes)

    for parents in (("Training", "testing"), ("train", "test", "samples")):
        with pytest.raises(InputError, match="splits"):
            content(tree(*parents))
    assert list(content(tree("2025", "2026"))) == ["2025", "2026"]
    assert 'each has the folders "cat", "dog"' in caplog.text


def listed(folder, text, name="list.csv"):
    (folder / name).write_text(text, encoding="utf-8")
    return [
        (file.name.removeprefix(f"{folder}/"), label) for file, label, _ in read_list(folder / name)
    ]


def write_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        picture(0, 0).save(folder / name)


def test_ids_without_extensions(tmp_path):
    write_images(tmp_path, *(f"{i}a.jpg" for i in range(4)))
    text = "image_id,label\n0a,heron\n1a,heron\n2a.jpg,gull\n3a.jpg,gull\n"
    assert listed(tmp_path, text) == [(f"{i}a.jpg", ["heron", "gull"][i // 2]) for i in range(4)]
    assert listed(tmp_path, "label,path\nAves;gull,0a.jpg\n") == [("0a.jpg", "Aves;gull")]
    write_images(tmp_path, "0a.png")
    with pytest.raises(InputError, match=r"Line 2 .* 0a\.jpg or 0a\.png"):
        listed(tmp_path, text)


def test_kaggles_layout_with_numbers_for_ids_and_labels(tmp_path):
    write_images(tmp_path, *(f"{half}_images/{i}.png" for half in ("train", "test") for i in "012"))
    text = "label,id\n1,0\n0,1\n2,2\n"
    expected = [(f"train_images/{i}.png", label) for i, label in enumerate("102")]
    assert listed(tmp_path, text, "train.csv") == expected
    with pytest.raises(InputError, match="could be in"):
        listed(tmp_path, text)


def test_repeated_rows_count_once(tmp_path, caplog):
    (tmp_path / "list.csv").write_text("a.png,x\nb.png,y\n./a.png,x\nb.png,y \n")
    assert read_labelled(tmp_path / "list.csv").labels == ["x", "y"]
    assert "Leaving out 2 repeated row(s)" in caplog.text


def test_whatever_a_list_holds_no_row_is_dropped_without_a_message(tmp_path, caplog):
    write_images(tmp_path, *(f"n{i}.jpg" for i in range(12)))
    draw, read = random.Random(0), 0
    for _ in range(500):
        delimiter, order = draw.choice(",;\t|"), draw.choice([1, -1])
        header = draw.choice([None, ("path", "label"), ("image_id", "label"), ("Datei", "Art")])
        lines = [delimiter.join(header[::order])] if header else []
        first = len(lines)
        for i in range(draw.randint(1, 8)):
            paths = ["n{}.jpg"] * 8 + [
                "n{}",
                "n{}",
                "n{}x",
                "n{}.pgn",
                "#n{}.jpg",
                '"n{}',
                "n0.jpg",
            ]
            names = ["a", "b", "c"] * 6 + ["d;e", "f,g", "#h", "", "label", "x.jpg", '"q']
            cells = [draw.choice(paths).format(i), draw.choice(names)]
            lines.append(delimiter.join(cells[::order]))
        caplog.clear()
        try:
            entries = listed(tmp_path, "\n".join(lines))
        except InputError:
            continue
        read += 1
        if "a quote that runs on" in caplog.text:
            continue
        named = {int(n) for n in re.findall(r"Line (\d+): ", caplog.text)}
        unnamed = set(range(first + 1, len(lines) + 1)) - named
        assert len(unnamed) <= len(entries), lines
    assert read > 200


def test_a_workbook_is_not_taken_for_classes(tmp_path):
    with zipfile.ZipFile(tmp_path / "list.xlsx", "w") as archive:
        for name in ("[Content_Types].xml", "xl/media/image1.png", "docProps/thumbnail.jpeg"):
            archive.writestr(name, "")
    with pytest.raises(InputError, match=r"spreadsheet.*CSV"):
        content(tmp_path / "list.xlsx")


def test_an_unlabelled_test_folder_is_not_a_class(tmp_path, caplog):
    sizes = {"train/cat": 1, "train/dog": 1}
    with pytest.raises(InputError, match=r"splits .*such as .*train"):
        content(write_classes(tmp_path / "a", sizes | {"test1": 2}))
    assert list(content(write_classes(tmp_path / "b", sizes | {"bus": 2}))) == ["bus", "train"]
    assert '"train" count among the classes' in caplog.text


@pytest.mark.parametrize("parents", [("wrap", "wrap"), ("train", "test")])
def test_images_above_the_class_folders_are_named(parents, tmp_path, caplog):
    root = write_classes(tmp_path / "pets", {f"{parents[0]}/cat": 1, f"{parents[1]}/dog": 1})
    write_images(root, "loose.png")
    convert(root, tmp_path / "pets.h5")
    assert caplog.text.count("loose.png") == 1


def test_broken_links_are_named(root, caplog):
    (root / "10/day 2").symlink_to("unmounted")
    content(root)
    assert caplog.text.count("day 2 is a link") == 1
    (root / "heron").symlink_to("unmounted")
    with pytest.raises(InputError, match=r'lead nowhere.*"heron"'):
        content(root)
