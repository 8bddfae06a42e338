import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm import InputError
from fsl_wfrm.images.folders import File
from fsl_wfrm.inspection import sorting as module
from fsl_wfrm.inspection.sorting import RECORD, label_folders, sorting
from tests.helpers import DATA

CLASSES = ["cat", "dog"]


def files_in(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def sort(tmp_path):
    """Sorts files of the given names, whose content is their name, and lists the result."""

    def run(choices, classes=CLASSES):
        files = []
        for name in choices:
            (path := tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name)
            files.append(File.at(path))
        with sorting(tmp_path / "sorted", classes, files) as sorter:
            for file, choice in zip(files, choices.values(), strict=True):
                sorter.add(file, choice)
        return {name: text.decode() for name, text in files_in(tmp_path / "sorted").items()}

    return run


def test_every_image_is_copied_once_and_nothing_is_overwritten(
    cli, toy_model, toy_images, tmp_path
):
    originals, out = files_in(toy_images), tmp_path / "sorted"
    (out / "cat").mkdir(parents=True)
    (out / "cat/00.png").write_text("mine")
    expected = originals | {"cat/00.png": b"mine", "cat/00 (2).png": originals["cat/00.png"]}
    for source in (toy_images, shutil.make_archive(tmp_path / "all", "zip", toy_images)):
        assert cli("predict", toy_model, source, "--sort-into", out).status == 0
        assert (files_in(out), files_in(toy_images)) == (expected, originals)
    cli("predict", toy_model, toy_images, "--sort-into", out / "cat/00.png").assert_refused(
        "Cannot write"
    )


def test_copies_are_never_inputs(cli, toy_model, toy_images, tmp_path):
    data = shutil.copytree(toy_images, tmp_path / "data")
    (data / "dog/deep").mkdir()
    shutil.copy(data / "cat/00.png", data / "dog/deep")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/cats").symlink_to(data / "cat")
    before = files_in(data)
    for source in ("data", "data/cat", "data/dog/deep", "data/cat/01.png", "links"):
        refusal = cli("predict", toy_model, tmp_path / source, "--sort-into", data)
        refusal.assert_refused("sorted again")
    assert files_in(data) == before

    shutil.copytree(toy_images, tmp_path / "other/unsorted")
    flags = "--sort-into", tmp_path / "other", "--format", "json"
    assert len(cli("predict", toy_model, tmp_path / "other/unsorted", *flags).json()) == 8


def test_a_copy_has_its_name_only_once_it_is_whole(sort, tmp_path, monkeypatch):
    def killed(path, content):
        with path.open("wb") as stream:
            stream.write(content[:1])
        shutil.copytree(tmp_path / "sorted", tmp_path / "as killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", killed)
        with pytest.raises(KeyboardInterrupt):
            sort({"a.png": 0})
    shutil.rmtree(tmp_path / "sorted")
    (tmp_path / "as killed").rename(tmp_path / "sorted")
    assert not any(tmp_path.glob("sorted/*/[!.]*"))
    with (tmp_path / "sorted" / RECORD).open("a") as record:
        record.write('\n{"path": "cat/a.p')
    assert sort({"a.png": 1}) == {"dog/a.png": "a.png"}
    assert sort({"a.png": 0}) == {"cat/a.png": "a.png"}


def test_equal_names_take_linear_work(sort, monkeypatch):
    calls, stat = [], Path.stat
    monkeypatch.setattr(Path, "stat", lambda *a, **k: calls.append(1) or stat(*a, **k))
    choices = {f"{index:03d}/image.bmp": 0 for index in range(200)}
    for _ in range(2):
        calls.clear()
        assert sorted(sort(choices).values()) == sorted(choices)
        assert len(calls) < 20 * len(choices)


def test_equal_contents_take_linear_work(tmp_path, monkeypatch):
    """As a slide's blank tiles are."""
    calls, unnumbered = [], module._unnumbered
    monkeypatch.setattr(module, "_unnumbered", lambda path: calls.append(1) or unnumbered(path))
    paths = [tmp_path / f"{index}.png" for index in range(200)]
    for path in paths:
        path.write_text("blank")
    files, root = [*map(File.at, paths)], tmp_path / "sorted"
    for choice in (0, 0, 1):
        calls.clear()
        with sorting(root, CLASSES, files) as sorter:
            for file in files:
                sorter.add(file, choice)
        assert set(files_in(root)) == {f"{CLASSES[choice]}/{path.name}" for path in paths}
        assert len(calls) < 10 * len(paths)


def test_a_new_model_moves_its_copies_and_leaves_the_users(sort, tmp_path, caplog):
    sort({"a.png": 0, "b.png": 0, "c.png": 0, "d.png": None, "e.png": 1, "f.png": 0})
    root = tmp_path / "sorted"
    (root / "cat/b.png").rename(root / "dog/corrected.png")
    (root / "heron").mkdir()
    (root / "cat/c.png").rename(root / "heron/c.png")
    (root / "cat/f.png").write_text("edited")
    choices = {"a.png": 1, "b.png": 0, "c.png": 0, "d.png": 0, "e.png": 1, "f.png": 1}
    for _ in range(2):
        assert sort(choices, ["cat", "fox"]) == {
            "fox/a.png": "a.png",
            "dog/corrected.png": "b.png",
            "heron/c.png": "c.png",
            "cat/d.png": "d.png",
            "fox/e.png": "e.png",
            "cat/f.png": "edited",
            "fox/f.png": "f.png",
        }
    assert "2 image(s) were already filed" in caplog.text
    assert not (root / "none of these").exists()


def test_an_image_in_a_folder_that_is_no_labels_is_still_sorted(sort, tmp_path):
    (tmp_path / "sorted/backup").mkdir(parents=True)
    (tmp_path / "sorted/backup/a.png").write_text("a.png")
    assert set(sort({"a.png": 0})) == {"backup/a.png", "cat/a.png"}


def test_with_no_classes_images_go_into_the_folder_itself(sort, tmp_path):
    assert set(sort({"a.png": None, "b.png": None}, [])) == {"a.png", "b.png"}
    (tmp_path / "sorted/cat").mkdir()
    (tmp_path / "sorted/a.png").rename(tmp_path / "sorted/cat/a.png")
    assert set(sort({"a.png": None, "b.png": None}, [])) == {"cat/a.png", "b.png"}


def test_a_stored_record_is_followed_and_a_later_one_refused(sort, tmp_path):
    root = shutil.copytree(DATA / "v6/sorted", tmp_path / "sorted")
    assert sort({"a.txt": 1}) == {"dog/a.txt": "a.txt"}
    (root / RECORD).write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        sort({"a.txt": 0})


ODD = st.sampled_from(["..", "../up", "/", "a", "A", "none of these", "é" * 300])


@given(st.lists(st.text() | ODD, min_size=1))
def test_any_labels_get_folders_of_their_own_inside_the_root(labels):
    folders = label_folders(Path("root"), labels).values()
    assert len({folder.name.casefold() for folder in folders}) == len(labels) + 1
    for folder in folders:
        assert folder.parent == Path("root")
        assert not folder.name.startswith(".")
        assert len(folder.name.encode()) < 255
