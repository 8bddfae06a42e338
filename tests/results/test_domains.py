"""Selection and statistics, on trials whose answers are plain to see."""

import html
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from scipy import stats

from fsl_wfrm import InputError
from fsl_wfrm.report.overall import overall_dg_rows
from fsl_wfrm.report.render import FORMATS, render
from fsl_wfrm.results import load_run
from fsl_wfrm.results.domains import DomainRun, model_path
from fsl_wfrm.results.log import Trial, as_line, read_trials
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.recorder import Recorder

# For each seed, the criterion and the target's accuracy at ρ = 1 and at ρ = 2.
TRIALS = {
    ("a", "wfrm"): [((90, 60), (80, 99)), ((70, 99), (75, 70)), ((80, 80), (80, 99))],
    ("b", "wfrm"): [((90, 50), (None, 0)), ((90, 40), (10, 99)), ((90, 30), (10, 99))],
    ("a", "erm"): [((90, 58), (0, 0)), ((90, 66), (0, 0))],
    ("a", "wfrm@oracle"): [((10, 11), (20, 22))],
    ("a", "erm@oracle"): [((10, 15), (0, 0))],
}


@pytest.fixture
def run():
    methods = {name: {"configurations": 2, "lists": {}} for _, name in TRIALS}
    methods["wfrm"]["lists"] = {"rho": [1, 2]}
    planned = {"a": dict.fromkeys(methods, 3), "b": {"wfrm": 3}}
    settings = {"mode": "dg", "heterogeneous": False, "domains": {}}
    trials = [
        Trial(*pair, seed, number, {"rho": number + 1}, criterion, 5, correct, 100 * bool(correct))
        for pair, seeds in TRIALS.items()
        for seed, configurations in enumerate(seeds)
        for number, (criterion, correct) in enumerate(configurations)
    ]
    datasets = {name: {"classes": []} for name in planned}
    return DomainRun(Manifest(settings, datasets, methods, planned, []), trials)


def test_each_seed_selects_by_its_criterion_and_never_by_the_target(run):
    assert run.accuracies("a", "wfrm") == {0: 60, 1: 70, 2: 80}
    assert run.accuracies("b", "wfrm") == {0: 50, 1: 40, 2: 30}


def test_errors_and_paired_gains(run):
    rows = {(row["dataset"], row["method"]): row for row in run.summary("erm")}
    row = rows["a", "wfrm"]
    assert (row["episodes"], row["accuracy"], row["gain"]) == (3, 70, 3)
    assert row["standard_error"] == pytest.approx(stats.sem([60, 70, 80], ddof=0))
    assert row["ci95"] == pytest.approx(
        stats.ttest_1samp([60, 70, 80], 0).confidence_interval()[1] - 70
    )
    assert rows["a", "wfrm@oracle"]["gain"] == 22 - 15
    assert rows["b", "wfrm"]["gain"] is None


def test_the_overall_error_is_over_seeds(run):
    (row,) = overall_dg_rows(run)
    assert (row["method"], row["accuracy"], row["standard_error"]) == ("wfrm", 55, 0)
    assert row["ci95"] == pytest.approx(100 * 3 / 600)  # Equal seeds, each of 200 images.


@pytest.mark.parametrize("style", ["table", "markdown", "latex", "html"])
def test_tables_show_students_interval_over_seeds(style, run):
    text = html.unescape(render(run, style, "erm")).replace(r"$\pm$", "±").replace("\\", "")
    assert f"70.00 ± {stats.t.ppf(0.975, 2) * stats.sem([60, 70, 80]):.2f}" in text
    assert f"+3.00 ± {stats.t.ppf(0.975, 1) * stats.sem([2, 4]):.2f}" in text
    assert "Student's 95% interval over seeds" in text


def test_a_row_that_saw_the_targets_labels_is_never_the_best(run):
    trials = [replace(t, correct=100) if "@" in t.method else t for t in run.trials]
    lines = render(DomainRun(run.manifest, trials), "latex").splitlines()
    bold = [line.split(" & ")[0] for line in lines if "textbf" in line]
    assert bold == ["WFRM", "ERM"]


def test_sensitivity_holds_one_setting_still(run):
    found = {(r["dataset"], r["value"]): (r["episodes"], r["accuracy"]) for r in run.sensitivity()}
    assert found["a", 1] == (3, pytest.approx((60 + 99 + 80) / 3))
    assert found["b", 2] == (2, 99)


@pytest.mark.parametrize("style", FORMATS)
def test_every_format_says_where_the_oracle_was_used(style, run):
    text = render(run, style, "erm")
    assert ("WFRM (oracle)" if style == "latex" else "wfrm@oracle") in text
    assert style in ("json", "csv") or "labels, so are optimistic" in text


def test_copies_of_a_targets_images_in_a_source_are_reported(run):
    copied = load_run(Path(__file__).parents[1] / "data/v6/dg-run")
    assert {row["copies"] for row in copied.summary()} == {1}
    for style in ("table", "latex"):
        assert re.search(
            r"Of the 8 scored images of \S+ a source also has 1", render(copied, style)
        )
        assert "also has" not in render(run, style)
    assert not any("copies" in row for row in run.summary())


def test_a_run_with_no_trials_yet_says_what_it_lacks(run):
    text = {style: render(DomainRun(run.manifest, []), style, "erm") for style in FORMATS}
    assert text["json"] == "[]"
    assert text["table"].splitlines()[0] == "Target  Method  Seeds  Accuracy (%)"
    assert all("wfrm on b has 0 of its 3 seeds." in text[style] for style in ("latex", "html"))


def test_the_log_keeps_trials_and_names_damage(run, tmp_path):
    log = tmp_path / "trials-0.jsonl"
    run.manifest.write(tmp_path)
    log.write_text("".join(as_line(t, run.manifest) for t in run.trials[:3] if t.total))
    assert list(read_trials(tmp_path)) == [trial for trial in run.trials[:3] if trial.total]
    first, rest = log.read_text().split("\n", 1)
    log.write_text(json.dumps(json.loads(first) | {"correct": 101}) + "\n" + rest)
    with pytest.raises(InputError, match=r"Line 1 .* `dg` again"):
        list(read_trials(tmp_path))


@pytest.mark.parametrize(
    ("target", "folder"),
    [("Real World", "Real World"), ("café v1.0", "café v1.0"), ("../x", "%2E.%2Fx")],
)
def test_a_models_folder_has_the_targets_name_if_it_can(target, folder):
    path = model_path(Trial(target, "erm", 0, 0, {}), 7, heterogeneous=False)
    assert path.parts == ("models", folder, "erm", "seed7.safetensors")


def test_only_a_finished_run_loses_its_checkpoints_and_nothing_else(tmp_path):
    methods = {"erm": {"configurations": 1, "lists": {}}}
    settings = {"mode": "dg", "heterogeneous": False, "domains": {}}
    manifest = Manifest(settings, {"a": {"classes": []}}, methods, {"a": {"erm": 2}}, [])
    names = {f"{'0f' * 16}.pt", f".{'0f' * 16}.pt.0123456789abcdef.partial", "mine.pt"}
    (tmp_path / "checkpoints").mkdir()
    for name in names:
        (tmp_path / "checkpoints" / name).touch()
    for seed, left in enumerate([names, {"mine.pt"}]):
        with Recorder(tmp_path, manifest) as recorder:
            recorder.append(Trial("a", "erm", seed, 0, {}))
        assert {path.name for path in tmp_path.glob("checkpoints/*")} == left
