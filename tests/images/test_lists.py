"""A list gives exactly the pairs that its writer meant, or is refused."""

import csv
import io
import random

import pytest

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Store
from fsl_wfrm.images.labelled import read_labelled
from fsl_wfrm.model.estimator import as_groups
from fsl_wfrm.report.tables import csv_line
from tests.helpers import encoded, picture

STEMS = {
    "numbers": [str(i) for i in range(40)],
    "names": [f"IMG_{i:04d}" for i in range(40)],
    "folders": [f"my photos/day {i % 3}/shot {i}" for i in range(40)],
}
CLASSES = [
    ["cat", "dog", "fox"],
    ["0", "1"],
    ["1", "2", "3", "4"],
    ["target", "label", "image"],
    ["gull, herring", "crème brûlée", 'the "big" one', "a;b", "+ve"],
]
HEADERS = [("path", "label"), ("File Name", "Class"), ("image_id", "target"), ("Datei", "Art")]
HEADERS += [("photo", "species"), ("scan", "label"), ("id", "category"), ("0", "1")]
TITLES = [["My photos"], ["Category", "Animals"], ["Class", "Biology 101"], ["Batch", "7"]]
TITLES += [["Labels, as of May; checked"], ["Exported", "2026-05-01", "by me"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, image = tmp_path_factory.mktemp("listed"), encoded(picture(0, 0))
    for kind, stems in STEMS.items():
        for stem in stems:
            (root / kind / stem).parent.mkdir(parents=True, exist_ok=True)
            (root / kind / f"{stem}.png").write_bytes(image)
    return root / "numbers"


def pairs(folder, text, **options):
    (folder / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    files, labels, _ = read_labelled(folder / "list.csv", **options)
    names = [file.name.removeprefix(f"{folder}/") for file in files]
    return sorted(zip(names, labels, strict=True))


def random_list(draw, stems):
    """A list's bytes, and the pairs that it stands for."""
    stems = draw.sample(stems, draw.choice([10, 25, 40]))
    names, suffix = draw.choice(CLASSES), draw.choice(["", ".png"])
    truth = [(stem, names[i % len(names)]) for i, stem in enumerate(stems)]
    draw.shuffle(truth)
    order = draw.choice([1, 1, -1])
    rows = [[stem + suffix, label][::order] for stem, label in truth]
    header = list(draw.choice(HEADERS)) if draw.random() < 0.5 else None
    if header and header[0] != "0":
        header = header[::order]
    writer = draw.choice(["pandas", "csv", "spreadsheet"])
    if draw.random() < 0.5:
        index = list(range(writer == "spreadsheet", len(rows) + (writer == "spreadsheet")))
        if writer == "pandas" and draw.random() < 0.5:
            draw.shuffle(index)
        rows = [[number, *row] for number, row in zip(index, rows, strict=True)]
        header = header and [draw.choice(["", "index" if writer == "pandas" else "#"]), *header]
    rows = [header, *rows] if header else rows
    if draw.random() < 0.5:
        rows = [draw.choice(TITLES), *[[]] * draw.randint(0, 1), *rows]

    options, encoding = {"lineterminator": "\n"}, "utf-8"
    if writer == "csv":
        options = {"quoting": draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
    elif writer == "spreadsheet":
        width = max(map(len, rows))
        rows = [row + [""] * (width - len(row)) for row in [*rows, []]]
        options, encoding = {}, draw.choice(["utf-8-sig", "cp1252", "utf-16"])
    text = io.StringIO()
    csv.writer(text, delimiter=draw.choice(",,;\t"), **options).writerows(rows)
    return text.getvalue().encode(encoding), sorted((f"{s}.png", label) for s, label in truth)


def test_lists_as_programs_write_them_give_the_true_pairs_or_are_refused(folder):
    draw, read = random.Random(0), 0
    for _ in range(600):
        kind = draw.choice(list(STEMS))
        text, truth = random_list(draw, STEMS[kind])
        try:
            found = pairs(folder.with_name(kind), text)
        except InputError:
            continue
        assert found == truth, text
        read += 1
    assert read >= 0.95 * 600


TRUTH = [("0.png", "cat"), ("1.png", "dog"), ("2.png", "cat"), ("3.png", "dog")]


def rows(pattern):
    """With a pattern's n for an image's number, and i for a row's, which runs the other way."""
    cells = [
        {"n": n, "i": 3 - n, "c": c, "cat": 1 - n % 2, "dog": n % 2}
        for n, (_, c) in enumerate(TRUTH)
    ]
    return "".join(pattern.format(**row) + "\n" for row in reversed(cells))


FORMS = {
    "pandas' row numbers": ",scan,label\n" + rows("{i},{n},{c}"),
    "saved twice": ",Unnamed: 0,scan,kind\n" + rows("{i},{i},{n},{c}"),
    "the index holds the images": ",label\n" + rows("{n},{c}"),
    "nameless columns": ",0,1\n" + rows("{i},{n},{c}"),
    "nameless columns, reordered": ",1,0\n" + rows("{i},{c},{n}.png"),
    "rows that count": rows("{i},{n},{c}"),
    "an id beside a file": "id,scan,label\n" + rows("{i},{n}.png,{c}"),
    "an id beside an address": "id,image,label\n" + rows("{n},https://example.org/{i}.png,{c}"),
    "a title and a header": "Category,Animals\nphoto,species\n" + rows("{n},{c}"),
    "a title that names an image": "Batch,3\nlabel,path\n" + rows("{c},{n}"),
    "ids that became floats": "id,label\n" + rows("{n}.0,{c}"),
    "one-hot with units": "file,cat,dog\n-,-,-\n" + rows("{n}.png,{cat}.0E+00,{dog}.0E+00"),
    "spaces": rows("{n}.png {c}"),
    "spaces and a header": "path split label\n" + rows("{n}.png train {c}"),
    "one-hot": "filename, cat, dog, Unlabeled\n"
    + rows("{n}.png, {cat}, {dog}, 0")
    + "4.png, 0, 0, 1",
    "a flag beside the label": "path,label,is_valid,blurred\n" + rows("{n}.png,{c},{cat},{dog}"),
    "Label Studio's uploads": "annotator,choice,id,image\n"
    + rows("1,{c},{i},/data/upload/7/{n}.png"),
    "Label Studio's files": "choice,image\n" + rows("{c},/data/local-files/?d={n}%2Epng"),
    "joined below rows without a header": "0,cat\n1,dog\npath,label\n2,cat\n3,dog\n",
    "row numbers of joined frames": ",scan,label\n" + rows("{cat},{n},{c}"),
    "a header that decides": "image_id,age,label,camera\n" + rows("{n},{i},{c},DSC{i}.JPG"),
    "an address beside the only label": "scan,source,kind\n" + rows("{n},http://a.org/{i}.png,{c}"),
    "Label Studio beside the originals": "choice,id,image\n"
    + rows("{c},{i},/data/upload/7/0a1b2c3d-{n}.png"),
    "a joined list": "path,label\n" + rows("{n},{c}") + "path,label\n" + rows("{n}.png,{c} "),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_are_read(form, folder):
    assert pairs(folder, FORMS[form]) == TRUTH


def test_names_with_spaces_between_spaces(folder):
    folder = folder.with_name("folders")
    text = "my photos/day 0/shot 0.png red fox\r\n1.png cat\r\n"
    assert pairs(folder, text) == [("1.png", "cat"), ("my photos/day 0/shot 0.png", "red fox")]


def test_a_header_of_two_words_makes_the_rest_one_label(folder):
    text = "Dr.Who at home.png red fox\n1.png grey wolf\n"
    truth = [("1.png", "grey wolf"), ("Dr.Who at home.png", "red fox")]
    assert pairs(folder, "path label\n" + text) == truth
    with pytest.raises(InputError, match="2 ways"):
        pairs(folder, text)


@pytest.mark.parametrize("header", ["", "id,path,label\n"])
def test_numbers_never_stand_in_for_files_that_are_elsewhere(header, folder):
    with pytest.raises(InputError, match=r"ways: .*moved/3\.png: dog"):
        pairs(folder, header + rows("{i},moved/{n}.png,{c}"))


def test_image_numbers_in_an_index_do_not_give_way_to_another_column_of_numbers(folder):
    with pytest.raises(InputError, match=r"--columns 1,3 \(3: dog\); --columns 2,3 \(0: dog\)"):
        pairs(folder, ",rank,label\n" + rows("{n},{i},{c}"))
    assert pairs(folder, ",id,label\n" + rows("{i},{n},{c}")) == TRUTH


@pytest.mark.parametrize("text", ["0,1\n" + rows("{n},{cat}"), "1,0\n" + rows("{cat},{n}.png")])
def test_pandas_nameless_header_is_never_taken_for_an_image(text, folder):
    with pytest.raises(InputError, match=r"Line 1 .* could be a heading or an entry"):
        pairs(folder, text)


def test_an_entry_may_look_like_pandas_header_where_the_rest_shows_that_it_is_not(tmp_path):
    truth = [("1.png", "0"), ("2.png", "1"), ("3.png", "0")]
    for name, _ in truth:
        (tmp_path / name).write_bytes(encoded(picture(0, 0)))
    assert pairs(tmp_path, "1,0\n2,1\n3,0\n") == truth
    assert pairs(tmp_path, "id,label\n1,0\n3,0\n2,1\n") == truth


def test_one_hot_columns_may_have_a_class_called_target(folder):
    text = "filename,target,clutter\n" + rows("{n}.png,{cat},{dog}")
    assert [label for _, label in pairs(folder, text)] == ["target", "clutter"] * 2
    with pytest.raises(InputError, match="2 ways"):
        pairs(folder, text + "4.png,1,1\n")
    with pytest.raises(InputError, match="2 ways"):
        pairs(folder, text + "4.png,0,0\n5.png,0,0\n")
    with pytest.raises(InputError, match="3 ways"):
        pairs(folder, "filename,cat,dog,target\n" + rows("{n}.png,{cat},{dog},1"))
    with pytest.raises(InputError, match="2 ways"):
        pairs(folder, "filename,target,clutter,split\n" + rows("{n}.png,{cat},{dog},train"))
    flagged = "path,target,is_valid\n0.png,0,0\n1.png,1,0\n2.png,0,1\n3.png,1,1\n"
    for text in (flagged, "path,label,is_cat\n" + rows("{n}.png,{dog},{cat}")):
        assert [label for _, label in pairs(folder, text)] == ["0", "1"] * 2


def test_two_readings_are_shown_and_columns_chooses(folder, cli, tmp_path):
    text = "id,scan,label\n" + rows("{i},{n},{c}")
    with pytest.raises(InputError, match=r"--columns 1,3 \(0: dog\); --columns 2,3 \(3: dog\)"):
        pairs(folder, text)
    for columns in ("2,3", "Scan, label", (2, "label")):
        assert pairs(folder, text, columns=columns) == TRUTH
    assert cli("convert", folder / "list.csv", tmp_path / "s.h5", "--columns", "2,3").status == 0
    with Store(tmp_path / "s.h5") as store:
        assert [(c.name, c.size) for c in store.spec.classes] == [("cat", 2), ("dog", 2)]
    for columns in ("2", "0,1", "2,2", "scan,kind", "2,9", "9,2", "2,scan"):
        with pytest.raises(InputError):
            pairs(folder, text, columns=columns)
    with pytest.raises(InputError, match="--columns is for a list"):
        read_labelled(folder, columns="1,2")


@pytest.mark.parametrize("missing", ["", "NA", "nan", "NULL", "None"])
def test_a_group_column_is_neither_path_nor_label(folder, missing):
    assert as_groups([7.0, missing, None]) == ["7", None, None]
    pairs(folder, f"scan,kind,Group\n0,cat,7\n1,dog,7\n2,cat,{missing}\n3,dog,8\n")
    assert read_labelled(folder / "list.csv")[1:] == (
        ["cat", "cat", "dog", "dog"],
        ["7", None, "7", "8"],
    )
    with pytest.raises(InputError, match='column called "group"'):
        read_labelled(folder / "list.csv", folder_groups=True)


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        (["1", "1.0", "1.00", "1.000000000000000000e+00", "\uff11"], "1"),
        (["+ve", "'+ve"], "+ve"),
        (["red fox", "red\u00a0fox", "red\u3000fox", '"red  fox "', "red fox\u200b"], "red fox"),
        (["\uff43\uff41\uff54", "cat"], "cat"),
    ],
)
def test_spellings_of_one_class_are_one_class(spellings, name, folder):
    text = "".join(f"{i}.png,{spelling}\n" for i, spelling in enumerate(spellings))
    assert {label for _, label in pairs(folder, text)} == {name}


def test_names_that_may_differ_on_purpose_stay_apart_and_are_quoted(folder, caplog):
    names = ["A", "a", "no", "no.", "007", "7", "1.1", "1.10", "x2", "x²", "None", "Na"]
    text = "".join(f"{i}.png,{name}\n" for i, name in enumerate(names))
    assert {label for _, label in pairs(folder, text)} == set(names)
    assert '"A", "a" count as separate' in caplog.text
    assert '"1.1", "1.10" count as separate' in caplog.text
    assert '"no", "no." count as separate' in caplog.text


def test_what_our_own_csv_protects_comes_back_as_it_was(folder):
    (folder / "-1.png").write_bytes((folder / "1.png").read_bytes())
    names = ["+ve", "-ve", "=x", "'=x", "@home", "'tis", "#1", "path", "label", "a.jpg", 'a,"b']
    truth = [("-1.png", "a;b"), *((f"{i}.png", name) for i, name in enumerate(names))]
    assert pairs(folder, "\n".join(map(csv_line, [("path", "label"), *truth]))) == sorted(truth)


def test_unlabelled_rows_are_left_out_and_counted(folder, caplog):
    marks = ["", "NA", "nan", "NULL", "#N/A", "none of these"]
    text = (
        "9.png\n"
        + "".join(f"{10 + i}.png,{m}\n" for i, m in enumerate(marks))
        + rows("{n}.png,{c}")
    )
    assert pairs(folder, text) == TRUTH
    assert "Leaving out 7 unlabelled image(s)" in caplog.text
    assert ("11.png", "NA") in pairs(folder, text, known=["NA"])


@pytest.mark.parametrize(
    "text",
    [
        rows("{n}.png,{c}") + rows("{n}.png,indoors"),
        "path,cat,dog,indoors\n" + rows("{n}.png,{cat},{dog},1"),
        rows("{n}.png,{c}") + "4.png,cat|dog\n5.png,dog|cat\n",
        rows("{n}.png,{c}") + "4.png,cat dog\n5.png,cat dog\n",
        rows("{n}.png;['{c}', 'indoors']"),
        "0,clear road\n1,clear farm road\n2,haze road\n3,haze farm road\n4,clear farm\n",
        rows("{n}.png;['{c}']") + "4.png;['cat', 'dog']\n5.png;['cat', 'dog']\n",
        rows("{n}.png;{c}") + '4.png;{"choices": ["cat", "dog"]}\n5.png;{"choices":["dog","cat"]}',
    ],
)
def test_a_list_of_several_labels_an_image_is_refused(text, folder):
    with pytest.raises(InputError, match="an image has one class"):
        pairs(folder, text)


def test_names_of_several_words_are_not_taken_for_several_labels(folder):
    names = [f"Phone {n}{kind}" for n in (12, 13, 14) for kind in ("", " Pro", " Pro Max", " mini")]
    names += ["poodle", "toy poodle", "gull, herring", "gull, common"]
    text = "".join(f'{i}.png,"{name}"\n' for i, name in enumerate(names))
    assert {label for _, label in pairs(folder, text)} == set(names)


def test_one_image_with_two_labels_is_named(folder, caplog):
    assert pairs(folder, rows("{n}.png,{c}") + "0.png,dog") == sorted([*TRUTH, ("0.png", "dog")])
    assert '0.png: "cat", "dog"' in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "path,label,note\n" + rows("{n},,{c}"),
        ",scan\n" + rows("{i},{n}"),
        "image,mask\n" + rows("{n}.png,{i}.png"),
    ],
)
def test_no_other_column_stands_in_for_missing_labels(text, folder):
    with pytest.raises(InputError, match=r"no labelled images|2 ways|no column of labels"):
        pairs(folder, text)
