import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm import InputError, evaluate
from fsl_wfrm.episodes import Sampler, Store, open_store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.fewshot.evaluation import episodes, wholesplit
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.results import load_run
from tests.helpers import DATA, SpecOnly, picture
from tests.names.helpers import CLASSES, NOISE

ALL_WAY = {"protocol": "all-way", "shot": 2}
EXACT = {"precision": "fp32"}
TEST_SIZES = (9, 3, 0, 5, 7)


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """Each class has 4 images for training, 1 for validation, and its own number for testing."""
    root = tmp_path_factory.mktemp("splits") / "animals"
    for label, name in enumerate(CLASSES):
        for index, split in enumerate(["train"] * 4 + ["val"] + ["test"] * TEST_SIZES[label]):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            picture(label, index, noise=NOISE).save(root / split / name / f"{index:02d}.png")
    return root


def write_split_file(splits, folder):
    shutil.copytree(splits, folder / "jpg")
    rows = {
        split: [
            [path.relative_to(splits).as_posix(), CLASSES.index(path.parent.name), path.parent.name]
            for path in sorted(splits.glob(f"{split}/*/*"))
        ]
        for split in ("test", "train", "val")
    }
    (folder / "split_zhou_Animals.json").write_text(json.dumps(rows))
    return folder / "split_zhou_Animals.json", rows


def contents(paths):
    return [path.read_bytes() for path in sorted(paths)]


@given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=2, max_size=6), st.integers(0, 99))
def test_an_episode_draws_training_images_and_asks_the_whole_split(sizes, index):
    names = ("train", "val", "test")
    origins = [(c, s) for c, own in enumerate(sizes) for s in range(3) for _ in range(own[s])]
    classes = tuple(ClassSpec(f"c{c}", sum(own)) for c, own in enumerate(sizes))
    counts = {f"c{c}": dict(zip(names, own, strict=True)) for c, own in enumerate(sizes)}
    store = SpecOnly(DatasetSpec("toy", classes, image_splits=counts))
    shot = min(own[0] for own in sizes)
    drawn = {s: Sampler(store, protocol="all-way", shot=shot, split=names[s]) for s in (1, 2)}
    drawn = {split: sampler.episode(index) for split, sampler in drawn.items()}
    for split, episode in drawn.items():
        assert len(set(episode.support_images)) == shot * len(sizes)
        support = [origins[image] for image in episode.support_images]
        assert support == [(label, 0) for label in episode.support_labels]
        assert episode.query_images == tuple(i for i, (_, s) in enumerate(origins) if s == split)
        assert episode.query_labels == tuple(c for c, s in origins if s == split)
    assert drawn[1].support_images == drawn[2].support_images


def test_an_unreadable_image_moves_no_other_into_another_split(splits, tmp_path):
    source = shutil.copytree(splits, tmp_path / "animals")
    (source / "train/bee/01.png").write_bytes(b"torn")
    with Store(convert(source, tmp_path / "a.h5", skip_unreadable=True)) as store:
        sampler = Sampler(store, protocol="all-way", shot=3)
        episode = sampler.episode(0)
        assert list(map(store.read, episode.query_images)) == contents(splits.glob("test/*/*"))
        assert set(map(store.read, episode.support_images)) < set(
            contents(splits.glob("train/*/*"))
        )
        assert episode.support_images != sampler.episode(1).support_images


def test_a_split_file_gives_the_episodes_of_the_same_folders(cli, splits, tmp_path):
    path, _ = write_split_file(splits, tmp_path)
    flags = ("--protocol", "all-way", "--shot", 2)
    outcomes = [cli("episodes", source, *flags).out for source in (splits, path, tmp_path)]
    assert len(set(outcomes)) == 1
    assert [json.loads(line)["query"] for line in outcomes[0].splitlines()] == [[*TEST_SIZES]] * 3
    with open_store(path) as listed, open_store(splits) as folders:
        assert (listed.name, listed.fingerprint) == ("Animals", folders.fingerprint)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["train/ant/00.png", 0, "ant"], "in train and in test"),
        (["gone.png", 0, "ant"], "lacks gone.png"),
        (["train/ant/00.png", 9, "ant"], "Give each label one name"),
        (["train/ant/00.png"], "not in the expected format"),
    ],
)
def test_a_bad_split_file_is_refused(row, message, splits, tmp_path):
    path, rows = write_split_file(splits, tmp_path)
    path.write_text(json.dumps(rows | {"test": [*rows["test"], row]}))
    with pytest.raises(InputError, match=message):
        open_store(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"shot": None}, "Give --shot"),
        ({"way": 3}, "leave out --way"),
        ({"shot": 5}, "has 4 training images"),
        ({"split": "train"}, "gives the support images"),
    ],
)
def test_what_cannot_be_drawn_is_refused(flags, message, splits, toy_store):
    with open_store(splits) as store, pytest.raises(InputError, match=message):
        Sampler(store, **ALL_WAY | flags)
    with Store(toy_store) as store, pytest.raises(InputError, match="share their classes"):
        Sampler(store, **ALL_WAY)


def test_scores_are_those_of_fit_and_predict(clip, named, splits, tmp_path, monkeypatch):
    monkeypatch.setattr(wholesplit, "_BATCH", 7)
    methods = ["zero-shot", "instant+names", "tip-adapter", "gda", "protonet", "ln-tune"]
    evaluate(splits, methods, 2, tmp_path / "run", backbone=clip, steps=1, **ALL_WAY, **EXACT)
    run = load_run(tmp_path / "run")
    with open_store(splits) as store:
        episode = Sampler(store, **ALL_WAY).episode(1)
        support = list(map(store.image, episode.support_images))
    queries = sorted(splits.glob("test/*/*"))
    truth = np.array([path.parent.name for path in queries])
    for method in methods:
        classifier = named(method, steps=1, **EXACT).fit(support, np.repeat(CLASSES, 2))
        hits = classifier.predict(queries) == truth
        score = run.scores_of("animals", method)[1]
        assert score.correct == tuple(hits[truth == name].sum() for name in CLASSES), method
        assert score.accuracy == pytest.approx(100 * hits.mean())


def test_test_images_are_encoded_once_however_little_memory_keeps(clip, splits, monkeypatch):
    seen, encode = [], FrozenPass.encode
    monkeypatch.setattr(episodes, "_CACHE_BYTES", 0)
    monkeypatch.setattr(FrozenPass, "encode", lambda own, x: seen.append(len(x)) or encode(own, x))
    evaluate(splits, "zero-shot,instant", 4, backbone=clip, **ALL_WAY)
    assert sum(seen) == sum(TEST_SIZES) + 4 * 2 * len(CLASSES)


def test_more_draws_do_not_shrink_the_error_of_one_test_split(clip, splits):
    runs = [evaluate(splits, "zero-shot", count, backbone=clip, **ALL_WAY) for count in (2, 8)]
    few, many = (run.summary()[0]["ci95"] for run in runs)
    assert few == pytest.approx(many)
    assert many >= 100 * 3 / sum(TEST_SIZES)


def test_a_run_keeps_to_its_prompt_and_its_split(cli, clip, splits, tmp_path):
    source = shutil.copytree(splits, tmp_path / "animals")
    command = ["evaluate", source, "--backbone", clip, "--out", tmp_path / "run"]
    command += ["--protocol", "all-way", "--shot", 1, "--method", "zero-shot"]
    assert "whole test split" in cli(*command).out
    cli(*command, "--prompt", "{}, drawn", "--prompt", "a {}").assert_refused("prompt")
    shutil.move(source / "val/ant/04.png", source / "test/ant")  # The images keep their order.
    (source / "val/ant").rmdir()
    cli(*command).assert_refused("image_splits")


def test_a_version_6_store_and_run():
    with Store(DATA / "v6" / "all-way.h5") as store:
        episode = Sampler(store, **ALL_WAY).episode(0)
    assert (episode.query, episode.query_images) == ((2, 1), (4, 5, 10))
    (score,) = load_run(DATA / "v6" / "all-way-run").scores
    assert (score.query, score.accuracy) == ((2, 1), pytest.approx(100 * sum(score.correct) / 3))
