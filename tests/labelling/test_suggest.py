"""The command `suggest`, with a model and without."""

import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from tests.helpers import picture, write_classes


@pytest.fixture
def pool(tmp_path):
    return write_classes(tmp_path / "pool", {"a": 5, "b": 4, "c": 4}, noise=40)


@pytest.fixture
def first(cli, tiny_backbone):
    flags = "--backbone", tiny_backbone, "--image-size", 32
    return lambda *arguments: cli("suggest", *arguments, *flags)


def folders(rows):
    return [Path(row["path"]).parent.name for row in rows]


def test_without_a_model_it_finds_each_class_and_guesses_nothing(first, pool):
    rows = first(pool, "--count", 3, "--format", "json").json()
    assert sorted(folders(rows)) == ["a", "b", "c"]
    assert {(row["label"], row["probability"]) for row in rows} == {(None, None)}


def test_it_leaves_out_copies_and_the_support_set(cli, toy_model, toy_images, tmp_path):
    pool = write_classes(tmp_path / "pool", {"a": 3, "b": 3})
    listed = cli("predict", toy_model, pool, "--format", "json").json()
    everything = cli("suggest", toy_model, pool, pool, toy_images, "--format", "json").json()
    assert sorted(everything, key=lambda row: row["path"]) == [
        pytest.approx(row, abs=1e-5) for row in listed
    ]
    assert cli("suggest", toy_model, toy_images, "--format", "json").json() == []


@pytest.mark.parametrize("keep_images", [False, True])
def test_it_looks_for_the_class_that_the_model_lacks(keep_images, cli, tiny, pool, tmp_path):
    images = [picture(label, 50 + index, noise=40) for label in (0, 1) for index in range(2)]
    model = tmp_path / "model"  # It is known by its content.
    classifier = tiny(method="instant", steps=None, lr=None, keep_images=keep_images)
    classifier.fit(images, list("aabb")).save(model)
    assert folders(cli("suggest", model, pool, "--count", 1, "--format", "json").json()) == ["c"]


def test_the_page_and_the_copies_are_those_listed(first, cli, toy_model, pool, tmp_path):
    shutil.move(pool / "c", pool / "<i>c")
    page, copies = tmp_path / "page.html", tmp_path / "copies"
    flags = "--count", 3, "--format", "json", "--html", page, "--sort-into"
    paths = [row["path"] for row in first(pool, *flags, copies).json()]
    figures = BeautifulSoup(page.read_text(), "html.parser").find_all("figure")
    assert all(path in figure.text for path, figure in zip(paths, figures, strict=True))
    assert {p.read_bytes() for p in copies.glob("*.png")} == {Path(p).read_bytes() for p in paths}

    rows = cli("suggest", toy_model, pool, *flags, tmp_path / "guessed").json()
    assert {(p.parent.name, p.read_bytes()) for p in tmp_path.glob("guessed/*/*.png")} == {
        (row["label"], Path(row["path"]).read_bytes()) for row in rows
    }


def test_mistakes_are_explained(cli, first, toy_model, pool, tmp_path):
    cli("suggest", toy_model).assert_refused("Give the unlabelled images")
    cli("suggest", toy_model, pool, "--image-size", 32).assert_refused("Leave out --image-size")
    cli("suggest", tmp_path / "gone.safetensors", pool).assert_refused("gone.safetensors")
    (pool / "bad.png").write_text("not a picture")
    outcome = first(pool, "--count", 2, "--format", "csv")
    assert (outcome.status, len(outcome.out.splitlines())) == (2, 3)
    assert "bad.png" in outcome.err
    assert first(pool, "--skip-unreadable").status == 0
