import csv
import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import pytest
from scipy.stats import sem

from fsl_wfrm import InputError
from fsl_wfrm.report.render import render, settings_of
from fsl_wfrm.results import load_run
from fsl_wfrm.results.log import Score, append_line, as_line, new_log, stamp
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.recorder import Recorder

DATA = Path(__file__).parents[1] / "data"


def write_run(folder, results, dataset="d", seed=0, partial=False):
    """`results` maps methods to the number right out of 10 in each episode."""
    planned = {dataset: {method: len(counts) for method, counts in results.items()}}
    methods = {method: {} for method in results}
    manifest = Manifest({"seed": seed}, {dataset: {"partial": partial}}, methods, planned, [])
    Recorder(folder, manifest)
    log = new_log(folder)
    for method, counts in results.items():
        for index, right in enumerate(counts):
            score = Score(dataset, method, index, (1, 1), 5, (right // 2, -(-right // 2)), 0.1)
            append_line(log, as_line(score, manifest))
    return log


def test_gains_are_paired_over_common_episodes(tmp_path):
    write_run(tmp_path, {"base": [2, 8, 5, 0, 0], "new": [3, 10, 8]})
    assert load_run(tmp_path).summary("base")[1] == {
        "dataset": "d",
        "method": "new",
        "episodes": 3,
        "accuracy": 70,
        "ci95": pytest.approx(4.30265 * sem([30, 100, 80]), rel=1e-5),
        "gain": 20,
        "gain_ci95": pytest.approx(4.30265 * sem([10, 20, 30]), rel=1e-5),
    }


def test_runs_merge_without_counting_an_episode_twice(tmp_path):
    write_run(tmp_path / "a", {"m": [1, 2]})
    write_run(tmp_path / "b", {"m": [1, 2, 6], "n": [4]})
    write_run(tmp_path / "c", {"m": [1]}, seed=1)
    rows = load_run(tmp_path / "a", tmp_path / "b").summary()
    assert [(r["method"], r["episodes"], r["accuracy"]) for r in rows] == [
        ("m", 3, 30),
        ("n", 1, 40),
    ]
    with pytest.raises(InputError, match="seed is 0 in one and 1 in the other"):
        load_run(tmp_path / "a", tmp_path / "c")


def test_a_log_cut_anywhere_keeps_its_whole_lines(tmp_path):
    path = write_run(tmp_path, {"m": [1, 2, 3]})
    data = path.read_bytes()
    for length in range(len(data) + 1):
        path.write_bytes(data[:length])
        assert len(load_run(tmp_path).scores) == data[:length].count(b"}")


def test_damage_is_named(tmp_path):
    path = write_run(tmp_path, {"m": [1, 2, 3]})
    path.write_text(path.read_text().replace('"index": 1', '"ind'))
    with pytest.raises(InputError, match="Line 2 of"):
        load_run(tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    for text, message in {
        json.dumps(manifest | {"format_version": 99}): "version 99.*Upgrade",
        json.dumps(manifest)[:50]: "damaged",
        "[]": "damaged",
    }.items():
        (tmp_path / "run.json").write_text(text)
        with pytest.raises(InputError, match=message):
            load_run(tmp_path)


def test_every_format_shows_the_same_figures(tmp_path):
    write_run(tmp_path, {"base": [2, 8], "new": [4, 9]}, dataset="=a|b", partial=True)
    run = load_run(tmp_path)
    assert json.loads(render(run, "json", "base")) == run.summary("base")
    row = list(csv.DictReader(render(run, "csv", "base").splitlines()))[1]
    assert (row["dataset"], row["accuracy"], row["gain"]) == ("'=a|b", "65.0", "15.0")
    last = " ".join(render(run, "table", "base", interval="meta-dataset").splitlines()[2].split())
    assert last == "=a|b (partial) new 2 65.00 ± 34.65 +15.00 ± 6.93 2"
    last = " ".join(render(run, "markdown", interval="meta-dataset").splitlines()[3].split())
    assert last == r"| =a\|b (partial) | new | 2 | 65.00 ± 34.65 |"


def test_a_launch_whose_settings_were_replaced_cannot_add_scores(tmp_path):
    first, second = (
        Recorder(tmp_path, Manifest({"seed": seed}, {"d": {}}, {"m": {}}, {"d": {"m": 1}}, []))
        for seed in (0, 1)
    )
    score = Score("d", "m", 0, (1, 1), 5, (2, 3), 0.1)
    with pytest.raises(InputError, match="seed"):
        first.append(score)
    second.append(score)
    assert load_run(tmp_path).manifest.settings == {"seed": 1}


def test_the_latest_count_of_episodes_stands(tmp_path):
    write_run(tmp_path, {"m": [1, 2, 3]})
    manifest = load_run(tmp_path).manifest
    for count, planned in ((6000, 6000), (5, 5), (1, 3)):
        Recorder(tmp_path, replace(manifest, planned={"d": {"m": count}}))
        assert load_run(tmp_path).manifest.planned == {"d": {"m": planned}}


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    write_run(tmp_path, {"m": [1]})
    assert len(load_run(tmp_path).scores) == 1


@pytest.mark.parametrize("other", [{"seed": 1}, {"partial": True}])
def test_a_log_from_a_run_with_other_settings_is_refused(other, tmp_path):
    write_run(tmp_path / "a", {"m": [1]})
    manifest = load_run(tmp_path / "a").manifest
    stray = Path(shutil.copy(write_run(tmp_path / "b", {"m": [1, 9, 9]}, **other), tmp_path / "a"))
    for use in (load_run, lambda folder: Recorder(folder, manifest)):
        with pytest.raises(InputError, match=f"{stray.name} was made with another seed"):
            use(tmp_path / "a")
    stray.unlink()
    shutil.copy(write_run(tmp_path / "c", {"m": [1, 3]}), tmp_path / "a")
    assert load_run(tmp_path / "a").accuracies("d", "m") == {0: 10, 1: 30}


def test_manifests_that_do_not_differ_give_the_same_stamp():
    first = Manifest({"seed": 1, "way": None}, {"d": {}}, {"m": {"rho": [10], "lr": 0.5}}, {}, [])
    second = replace(first, settings={"seed": 1}, methods={"m": {"lr": 0.5, "rho": [10.0]}})
    assert not first.differences(second)
    assert stamp(first, "d", "m") == stamp(second, "d", "m")
    assert stamp(first, "d", "m") != stamp(replace(first, methods={"m": {"rho": [10]}}), "d", "m")


def test_a_run_that_planned_a_trillion_episodes_is_reported(tmp_path):
    write_run(tmp_path, {"m": [1, 2]})
    replace(load_run(tmp_path).manifest, planned={"d": {"m": 10**12}}).write(tmp_path)
    assert load_run(tmp_path).unfinished() == [
        "m on d has 2 of its 1000000000000 episodes, and lacks 2, 3, 4, 5, 6, 7, 8, 9 and more."
    ]


def test_the_same_work_waits_its_turn_and_other_work_does_not(tmp_path, caplog):
    manifest = Manifest({}, {"d": {}}, {"m": {}}, {"d": {"m": 1}}, [{"shard": "0/2"}])
    score = Score("d", "m", 0, (1, 1), 5, (2, 3), 0.1)

    def already_done(launch):
        with Recorder(tmp_path, launch) as recorder:
            return recorder.done

    with ThreadPoolExecutor(1) as pool, Recorder(tmp_path, manifest) as first:
        other_shard = replace(manifest, launches=[{"shard": "1/2"}])
        assert pool.submit(already_done, other_shard).result(30) == set()
        assert not caplog.text
        second = pool.submit(already_done, manifest)
        while "The same work is under way" not in caplog.text:
            assert not wait([second], timeout=0.01).done
        first.append(score)
    assert second.result() == {score.key}


def test_a_stored_log_with_stamps_opens_in_its_own_run_alone(tmp_path):
    folder = shutil.copytree(DATA / "v5/stamped-run", tmp_path / "run")
    assert load_run(folder).accuracies("sample", "protonet") == {0: 50, 1: 50}
    shutil.copy(DATA / "v1/run/run.json", folder)
    with pytest.raises(InputError, match="other settings"):
        load_run(folder)


def without_each_key(content):
    """Each key at any depth, with a copy of `content` that lacks it."""
    for key, value in content.items():
        yield key, {name: item for name, item in content.items() if name != key}
        if isinstance(value, dict):
            yield from ((k, content | {key: rest}) for k, rest in without_each_key(value))
        elif key == "launches":
            yield from ((k, content | {key: [rest]}) for k, rest in without_each_key(value[0]))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_manifest_that_lacks_any_key_is_read_or_refused(version, tmp_path):
    folder, refused = shutil.copytree(DATA / version / "run", tmp_path / "run"), set()
    for key, content in without_each_key(json.loads((folder / "run.json").read_text())):
        (folder / "run.json").write_text(json.dumps(content))
        try:
            run = load_run(folder)
        except InputError:
            refused.add(key)
            continue
        assert "Accuracy" in render(run, "table", overall=True)
        assert "Accuracy" in render(run, "latex")
        settings_of(run.manifest)
    assert refused >= {"format", "settings", "planned", "launches"}
    assert version == "v1" or refused >= {"mode", "domains", "heterogeneous", "classes", "lists"}
