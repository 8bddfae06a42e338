"""The scores that are committed behind the manual's table, and the script that keeps them."""

from functools import partial
from statistics import fmean

import pytest

from benchmarks import accuracy, keep, picture
from benchmarks.picture import ROOT, SCORES
from fsl_wfrm import InputError, evaluate
from fsl_wfrm.fewshot.methods.choosing import choose_rows
from fsl_wfrm.report.tables import figure
from fsl_wfrm.results import load_run


def test_the_manuals_table_is_that_of_the_committed_scores():
    run, timing = load_run(SCORES / "5-shot"), load_run(SCORES / "timing")
    assert accuracy.table(run, "wfrm", timing) in text_of("docs/results.md")
    episodes = {
        frozenset((score.dataset, score.index) for score in run.scores if score.method == method)
        for method in run.manifest.methods
    }
    assert len(episodes) == 1


def test_the_readme_has_the_table_and_the_picture_of_the_committed_scores():
    run, timing = load_run(SCORES / "5-shot"), load_run(SCORES / "timing")
    assert accuracy.table(run, "wfrm", timing, by_set=False) in text_of("README.md")
    (axes,) = picture.draw(run, timing).axes
    assert len(axes.containers) == len(run.manifest.methods)
    for bar in axes.containers:
        name = bar.get_label()
        (seconds,) = (score.seconds for score in timing.scores if score.method == name)
        mean = fmean(score.accuracy for score in run.scores if score.method == name)
        assert bar[0].get_xydata()[0].tolist() == pytest.approx([seconds, mean])
        assert f">{name}</text>" in text_of("docs/accuracy.svg")


def test_the_manuals_gain_under_the_papers_sampler_is_that_of_the_committed_scores():
    run = load_run(SCORES / "paper-sampler")
    pairs = len(run.gains("omniglot", "wfrm", "ett"))
    gain = figure(*run.gain(["omniglot"], "wfrm", "ett", "student"), "+.1f")
    for page in ("README.md", "docs/results.md"):
        assert f"On the first {pairs} episodes, `wfrm` is {gain} points" in text_of(page)


@pytest.mark.parametrize("name", ["5-shot", "timing", "paper-sampler"])
def test_the_committed_scores_are_of_the_methods_as_they_are_now(name):
    stored = load_run(SCORES / name).manifest.methods
    rows = choose_rows(list(stored), lr="paper")
    assert {label: row.describe() for label, row in rows.items()} == stored


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture
def run(toy_store, tiny_backbone):
    options = {"backbone": tiny_backbone, "image_size": 32, "way": 3, "shot": 1, "query": 2}
    return partial(evaluate, toy_store, "protonet", **options)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_kept_scores_add_up_and_hold_no_features_or_paths(run, tmp_path):
    kept = tmp_path / "kept"
    halves = [run(4, tmp_path / str(shard), shard=f"{shard}/2") for shard in (0, 1)]
    assert halves[0].scores[0].features
    assert [keep.keep(tmp_path / shard, kept) for shard in "01"] == [2, 2]
    assert set(load_run(kept).scores) == {*halves[0].scores, *halves[1].scores}
    before = contents(kept)
    assert keep.keep(tmp_path / "0", kept) == 0
    assert contents(kept) == before
    assert not [text for text in before.values() if tmp_path.parent.name in text]
    assert not [score for score in load_run(kept).scores if score.features]


def test_kept_scores_are_extended_and_not_made_again(run, tmp_path):
    first = run(2, tmp_path / "first")
    keep.keep(tmp_path / "first", tmp_path / "kept")
    extended = run(3, tmp_path / "kept")
    assert extended.scores[:2] == first.scores
    assert sum(len(log.read_text().splitlines()) for log in tmp_path.glob("kept/*.jsonl")) == 3


def test_scores_made_differently_are_not_added(run, tmp_path):
    run(1, tmp_path / "first")
    run(2, tmp_path / "second", seed=1)
    keep.keep(tmp_path / "first", tmp_path / "kept")
    before = contents(tmp_path / "kept")
    with pytest.raises(SystemExit, match="seed is 0 in one and 1"):
        keep.main([str(tmp_path / "second"), str(tmp_path / "kept")])
    assert contents(tmp_path / "kept") == before


def test_a_log_without_its_settings_and_a_live_run_are_left_alone(run, tmp_path):
    run(1, tmp_path / "run")
    keep.keep(tmp_path / "run", tmp_path / "kept")
    (tmp_path / "kept/run.json").unlink()
    for source, target, phrase in (("run", "kept", "no run.json"), ("kept", "run", "of its own")):
        before = contents(tmp_path / target)
        with pytest.raises(InputError, match=phrase):
            keep.keep(tmp_path / source, tmp_path / target)
        assert contents(tmp_path / target) == before


def test_a_log_that_lost_its_last_newline_is_added_to_safely(run, tmp_path):
    run(1, tmp_path / "run")
    keep.keep(tmp_path / "run", tmp_path / "kept")
    log = tmp_path / "kept" / keep.LOG
    log.write_text(log.read_text().rstrip())
    whole = run(3, tmp_path / "run")
    assert keep.keep(tmp_path / "run", tmp_path / "kept") == 2
    assert load_run(tmp_path / "kept").scores == whole.scores


def test_only_what_was_scored_is_kept(run, tmp_path):
    def interrupt(progress):
        if progress.note.endswith("wfrm"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(
            run.args[0], "protonet,wfrm", 9, tmp_path / "run", progress=interrupt, **run.keywords
        )
    keep.keep(tmp_path / "run", tmp_path / "kept")
    kept = load_run(tmp_path / "kept")
    assert (list(kept.manifest.methods), kept.unfinished()) == (["protonet"], [])
