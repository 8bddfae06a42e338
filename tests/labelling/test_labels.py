"""A project's labels and files. None of this loads a backbone, except for the stored sample."""

import json
import os
import shutil
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fsl_wfrm import InputError, LabelProject
from fsl_wfrm.fewshot.labelling import pool
from fsl_wfrm.fewshot.labelling.journal import Journal
from fsl_wfrm.images.labelled import read_labelled
from tests.helpers import DATA, picture, write_classes

IMAGES = ["ant/00.png", "ant/01.png", "bee/00.png", "cow/00.png"]
on_disk = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def listed(project):
    """labels.csv, as `fit` reads it."""
    if not project.labels:
        assert project.storage.labels.read_text() == "path,label\n"
        return {}
    files, labels, _ = read_labelled(project.storage.labels)
    paths = [os.path.relpath(file.name, project.pool.folder) for file in files]
    return dict(zip(paths, labels, strict=True))


@on_disk
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["label", "label", "skip", "check", "move", "undo", "reopen"]),
            st.sampled_from(IMAGES),
            st.sampled_from("xyz"),
            st.sampled_from("xyz"),
        ),
        max_size=14,
    )
)
def test_any_actions_agree_with_a_dictionary_and_outlast_a_restart(
    folder, tmp_path_factory, actions
):
    out = tmp_path_factory.mktemp("project")
    project, history = LabelProject(folder, out), [({}, set())]
    for action, image, name, other in actions:
        labels, checked = history[-1]
        if action in ("label", "check"):
            project.label(image, name, check=action == "check")
            history.append(
                (labels | {image: name}, checked | {image} if action == "check" else checked)
            )
        elif action == "skip":
            project.skip(image)
            history.append(({i: own for i, own in labels.items() if i != image}, checked))
        elif action == "move" and name in project.classes and name != other:
            move = project.merge_classes if other in project.classes else project.rename_class
            move(name, other)
            history.append(
                ({i: other if own == name else own for i, own in labels.items()}, checked)
            )
        elif action == "undo" and len(history) > 1:
            project.undo()
            history.pop()
        elif action == "reopen":
            project.close()
            project = LabelProject(folder, out)
        labels, checked = history[-1]
        expected = {image: own for image, own in labels.items() if image not in checked}
        assert project.labels == listed(project) == expected
    project.close()


def test_a_log_cut_at_any_byte_keeps_every_whole_action_and_can_go_on(launch, tmp_path):
    project = launch()
    for image in IMAGES:
        project.label(image, "élan")
    whole, path = project.storage.actions.read_bytes(), tmp_path / "cut.jsonl"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert list(Journal(path).decisions) == IMAGES[: whole[:length].count(b"\n")]
    Journal(path).record({"action": "skip", "images": ["new.png"]})
    assert list(Journal(path).decisions) == [*IMAGES[:-1], "new.png"]


def test_an_action_that_cannot_be_saved_is_not_taken(launch, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    project = launch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            project.label(IMAGES[0], "lost")
    project.label(IMAGES[1], "kept")
    project.close()
    assert project.labels == launch().labels == {IMAGES[1]: "kept"}


AWKWARD = [
    "=1+1",
    "'-a",
    "a,b",
    'say "x"',
    "#1",
    "<b>",
    "007",
    "1.0",
    "a;b",
    "NA",
    "label",
    "a.png",
]


@on_disk
@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5), min_size=1, max_size=4))
def test_a_name_is_refused_or_else_fit_reads_it_back(folder, tmp_path_factory, names):
    with LabelProject(folder, tmp_path_factory.mktemp("project")) as project:
        for image, name in zip(IMAGES, names, strict=False):
            with suppress(InputError):
                project.label(image, name)
        assert listed(project) == project.labels


def test_awkward_names_of_files_and_classes_reach_fit(launch, tmp_path):
    (odd := tmp_path / "odd").mkdir()
    files = ["a,b.png", 'say "x".png', "=sum.png", "#1.png", " é ü.png", "e\u0301.png", "x;y.png"]
    for name in [*files, "two\nlines.png"]:
        picture(0, 0).save(odd / name)
    project = launch(odd)
    for image, name in zip(files, AWKWARD, strict=False):
        project.label(image, name)
    assert listed(project) == dict(zip(files, AWKWARD, strict=False))
    assert "rename it" in project.problems["two\nlines.png"]


def test_mistakes_with_classes_are_explained_and_change_nothing(launch):
    project = launch(classes=["ant", "bee"])
    project.label(IMAGES[0], " ant ")
    for call, arguments, phrase in [
        (project.label, ["absent.png", "ant"], "not one of the project's images"),
        (project.label, [IMAGES[1], " "], "printable"),
        (project.label, [IMAGES[1], "unlabelled"], "no label"),
        (project.label, [IMAGES[1], "ant;bee"], "several labels"),
        (project.rename_class, ["ant", "bee"], "Merge"),
        (project.merge_classes, ["ant", "cow"], "no other class"),
        (project.remove_class, ["ant"], "has 1 image"),
        (project.remove_class, ["cow"], "no class"),
    ]:
        with pytest.raises(InputError, match=phrase):
            call(*arguments)
    assert (project.classes, project.labels) == (["ant", "bee"], {IMAGES[0]: "ant"})


def test_labels_come_in_from_folders_and_lists_and_a_repeat_undoes_nothing(
    launch, folder, tmp_path
):
    project = launch(labels=folder, classes=["elk"])
    assert project.labels == {name: name[:3] for name in project.in_folder}
    project.label(IMAGES[0], "bee")
    project.rename_class("elk", "moose")
    project.close()
    project = launch(labels=folder, classes=["elk"])
    assert (project.labels[IMAGES[0]], project.classes) == ("bee", ["ant", "bee", "cow", "moose"])
    project.close()

    write_classes(tmp_path / "more", {"x": 1})
    (tmp_path / "list.csv").write_text("kind;file\nyak;more/x/00.png\ncow;images/ant/01.png\n")
    launch(labels=tmp_path / "list.csv", columns="file,kind").close()
    labels = listed(launch())
    assert (labels["../more/x/00.png"], labels["ant/01.png"], len(labels)) == ("yak", "cow", 46)


def test_a_list_that_was_edited_by_hand_is_set_aside_and_can_be_taken_in(launch):
    project = launch()
    project.label(IMAGES[0], "ant")
    edited = project.storage.labels.read_text().replace(",ant", ",emmet")
    project.storage.labels.write_text(edited)
    project.label(IMAGES[2], "bee")
    kept = project.storage.root / "labels-edited-1.csv"
    assert kept.read_text() == edited
    assert kept.name in project.storage.notices[0]
    project.close()
    assert launch(labels=kept).labels == {IMAGES[0]: "emmet", IMAGES[2]: "bee"}


def test_the_label_of_a_missing_image_waits_for_its_return(launch, folder, tmp_path):
    with launch() as project:
        project.label(IMAGES[:2], "ant")
    (folder / IMAGES[0]).rename(tmp_path / "away")
    with launch() as project:
        assert (listed(project), list(project.problems)) == ({IMAGES[1]: "ant"}, IMAGES[:1])
    (tmp_path / "away").rename(folder / IMAGES[0])
    assert listed(launch()) == dict.fromkeys(IMAGES[:2], "ant")


def test_a_project_follows_its_folder_and_refuses_another(launch, folder, tmp_path):
    with launch() as project:
        project.label(IMAGES[0], "ant")
    with pytest.raises(InputError, match="holds the labels of"):
        launch(shutil.copytree(folder, tmp_path / "other"))
    assert listed(launch(folder.rename(tmp_path / "moved"))) == {IMAGES[0]: "ant"}


def test_the_command_refuses_before_it_writes(cli, launch, folder, tmp_path, monkeypatch):
    def label(images, out, *flags):
        return cli("label", images, "--out", out, "--no-browser", *flags)

    (empty := tmp_path / "empty").mkdir()
    new, before = tmp_path / "new", sorted(tmp_path.rglob("*"))
    label(tmp_path / "absent", new).assert_refused("does not exist")
    label(empty, new).assert_refused("no images")
    label(folder, folder).assert_refused("is not a project")
    label(folder, new, "--demo").assert_refused("holds other files")
    label(folder, new, "--bands", "red").assert_refused("--bands")
    with monkeypatch.context() as patch:
        patch.setattr(pool, "MAX_IMAGES", 44)
        label(folder, new).assert_refused("more than 44 images")
    assert sorted(tmp_path.rglob("*")) == before
    label(folder, launch().storage.root).assert_refused("already open")


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(DATA / "v6/labelling", tmp_path / "sample")


def test_a_version_1_project(sample, tiny_backbone):
    """Never regenerate it. It has every kind of action."""
    with LabelProject(sample / "images", sample / "project", backbone=tiny_backbone) as project:
        assert project.classes == ["cat", "élan"]
        assert listed(project) == {"0.png": "cat", "1.png": "cat", "2.png": "élan", "3.png": "élan"}
        assert (project.decided("none"), project.decided("skip")) == (["4.png"], ["5.png"])
        assert not project.storage.notices
        assert project.check().estimate.images == 1
        assert project.pool.fitter.decoding.pixel_range == (0, 255)
        assert project.undo() == ["6.png"]


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("project.json", {"format": "fsl-wfrm-project", "format_version": 2}, "Upgrade fsl-wfrm"),
        ("project.json", ["another's"], "damaged"),
        ("actions.jsonl", {"action": "label"}, "Line 1 of .* is damaged"),
    ],
)
def test_a_newer_or_damaged_project_is_refused_and_left_alone(sample, name, content, phrase):
    (sample / "project" / name).write_text(json.dumps(content) + "\n")
    before = {path: path.read_bytes() for path in sample.glob("project/*")}
    with pytest.raises(InputError, match=phrase):
        LabelProject(sample / "images", sample / "project")
    assert {path: path.read_bytes() for path in before} == before
