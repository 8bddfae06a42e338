"""No leakage, and the same result however the work is ordered, shared out or interrupted."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from fsl_wfrm import InputError
from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.results import load_run
from fsl_wfrm.results.log import read_trials
from fsl_wfrm.runtime.atomic import replacing
from tests.dg.helpers import FROZEN, same, weights, write_domains

SMALL = {"ddaig": "channels=2,warm_up_epochs=0.3", "vrex": "switch_step=4", "eisnet": "queue=10"}
SMALL |= {"feature-critic": "hidden=4", "feature-critic-flat": "hidden=4", "dann": "mlp_width=8"}
SMALL |= {"mldg": "meta_test=1", "sfa": "window=10", "swad": "start_patience=2"}
EVERY_SMALL = ",".join(SMALL.values())
# With batch normalisation, dropout and augmentation, so that every kind of state is in play.
STATEFUL = {"backbone": "test_resnet", "weights": "random", "dropout": 0.2, "lr": 0.01}


def outcomes(run):
    return [(t.key, t.step, t.criterion, t.correct, t.curves) for t in run.trials]


def spoil(target):
    """Swap two classes' labels, blacken a third, remove an image, and add a class."""
    for old, new in (("ant", "x"), ("bee", "ant"), ("x", "bee")):
        (target / old).rename(target / new)
    for path in (target / "élan").iterdir():
        Image.new("RGB", (9, 9)).save(path)
    (target / "ant" / "0.png").unlink()
    shutil.copytree(target / "bee", target / "ape")


@pytest.mark.parametrize(
    "options",
    [
        {"selection": "source,leave-one-out", "perturbation": "wfrm", "rho": "0.1,3"} | STATEFUL,
        {"recipe": "domainbed", "search": 2, "seeds": 1},
        {"algorithm": [*ALGORITHMS], "perturbation": "wfrm", "options": EVERY_SMALL, "lr": 1e-3},
        {"algorithm": "erm,coral,swad"} | FROZEN,
        {"heterogeneous": True},
    ],
)
def test_the_target_changes_no_trained_weight(options, train, tree, tmp_path):
    spoil(shutil.copytree(tree, tmp_path / "spoiled") / "b")
    runs = [
        train(out, data, target="b", **options)
        for out, data in (("first", tree), ("second", tmp_path / "spoiled"))
    ]
    assert runs[0].trials[0].features != runs[1].trials[0].features
    models = [
        p.relative_to(tmp_path / "first/models") for p in (tmp_path / "first").rglob("seed0*")
    ]
    assert models
    for model in models:
        assert same(*(weights(tmp_path / out, model.parent) for out in ("first", "second")))


@pytest.mark.parametrize("options", [{}, FROZEN, {"heterogeneous": True}, {"splits": "domainbed"}])
def test_a_target_that_is_mostly_in_the_sources_is_refused(options, train, tree, tmp_path):
    data = shutil.copytree(tree, tmp_path / "data")
    for number, path in enumerate(sorted(data.glob("a/*/*.png"))):  # Under new names and formats.
        Image.open(path).save(data / "bc"[number % 2] / path.parent.name / f"copy{number}.bmp")
    with pytest.raises(
        InputError, match=r'(\d+) of the \1 images to score in "a" are also in "b", "c"'
    ):
        train(data=data, target="a", **options)
    assert not (tmp_path / "run").exists()


def test_fewer_copies_are_counted_and_reported(train, tree, tmp_path):
    data = shutil.copytree(tree, tmp_path / "data")
    for path in data.glob("a/*/[0-3].png"):  # Half of them, and each in both sources.
        for source in "bc":
            shutil.copy(path, data / source / path.parent.name / f"copy{path.name}")
    train(data=data, target="a,none", steps=1)
    run = load_run(tmp_path / "run")
    assert {trial.dataset: trial.copies for trial in run.trials} == {"a": 12, "all": 0}
    assert train("clean", target="a", steps=1).trials[0].copies == 0


def test_a_source_does_change_them(train, tree, tmp_path):
    spoil(shutil.copytree(tree, tmp_path / "spoiled") / "b")
    train("first", target="a"), train("second", tmp_path / "spoiled", target="a")
    assert not same(*(weights(tmp_path / out, "a", "erm") for out in ("first", "second")))


def test_a_target_is_the_same_alone_or_after_others(train, tmp_path):
    after = train("all", algorithm="sam,erm", seeds=2, **STATEFUL)
    alone = train("one", target="c", seed=1, **STATEFUL)
    assert same(*(weights(tmp_path / out, "c", "erm", seed=1) for out in ("all", "one")))
    assert after.accuracies("c", "erm")[1] == alone.accuracies("c", "erm")[0]
    assert not same(*(weights(tmp_path / "all", "c", "erm", seed=seed) for seed in (0, 1)))


def test_with_no_radius_every_perturbation_is_erm(train, tmp_path):
    kinds = ["wfrm", "fgsm", "pgd", "wfrm-pixels"]
    train(target="a", perturbation=["none", *kinds], rho=0, **STATEFUL)
    train("moved", target="a", perturbation="wfrm", rho=1e-3, **STATEFUL)
    erm = weights(tmp_path / "run", "a", "erm")
    assert [same(erm, weights(tmp_path / "run", "a", f"erm+{k}")) for k in kinds] == [True] * 4
    assert not same(erm, weights(tmp_path / "moved", "a", "erm+wfrm"))


class Killed(BaseException):
    pass


def kill_at(count):
    def progress(update):
        if update.task == "training" and update.done >= count:
            raise Killed

    return progress


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_interrupted_training_resumes_to_the_same_weights(algorithm, train, tmp_path):
    options = {"algorithm": algorithm, "perturbation": "wfrm", "target": "a", "optimiser": "adam"}
    options |= STATEFUL | {"options": SMALL.get(algorithm, ""), "selection": "source,oracle"}
    seen = []
    whole = train("whole", **options, progress=seen.append)
    total = seen[-1].total
    for count in (2, total - 3):
        with pytest.raises(Killed):
            train(**options, checkpoint_seconds=0, progress=kill_at(count))
    seen.clear()
    assert outcomes(train(**options, progress=seen.append)) == outcomes(whole)
    assert total - 4 not in [update.done for update in seen if update.task == "training"]
    for name in (f"{algorithm}+wfrm", f"{algorithm}+wfrm@oracle"):
        assert same(*(weights(tmp_path / out, "a", name) for out in ("whole", "run")))
    assert not any((tmp_path / "run/checkpoints").iterdir())


def test_a_finished_run_keeps_nothing_that_a_kill_left(train, tmp_path):
    with pytest.raises(Killed):
        train(target="a", lr=0.01, checkpoint_seconds=0, progress=kill_at(3))
    (path,) = (tmp_path / "run/checkpoints").iterdir()
    with replacing(path) as temporary:
        shutil.copy(path, temporary)
    temporary.touch()  # As a kill in the middle of writing leaves it.
    train(target="a")
    assert not any(path.parent.iterdir())


def test_a_twin_launch_waits_and_trains_nothing(train, tmp_path, caplog):
    twins, seen = [], []

    def launch_twin(update):
        if update.task == "training" and not twins:
            twins.append(pool.submit(train, target="a", progress=seen.append))
            while "under way" not in caplog.text and not twins[0].done():
                time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        first = train(target="a", progress=launch_twin)
    assert outcomes(twins[0].result()) == outcomes(first)
    assert not any(update.done for update in seen if update.task == "training")
    assert len(list(read_trials(tmp_path / "run"))) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:500], lambda b: b[:9000] + bytes(99) + b[9099:]])
def test_a_damaged_checkpoint_is_trained_afresh(damage, train, tmp_path, caplog):
    with pytest.raises(Killed):
        train(target="a", checkpoint_seconds=0, progress=kill_at(3))
    (path,) = (tmp_path / "run/checkpoints").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert outcomes(train(target="a")) == outcomes(train("whole", target="a"))
    assert "trained afresh" in caplog.text


@pytest.mark.parametrize("change", [{"lr": 0.01}, {"image_size": 20}, {"splits": "domainbed"}])
def test_a_checkpoint_of_other_settings_is_never_used(change, train):
    with pytest.raises(Killed):
        train(target="a", checkpoint_seconds=0, progress=kill_at(3))
    assert outcomes(train(target="a", **change)) == outcomes(train("whole", target="a", **change))


def test_shards_make_the_whole_run_and_keep_the_selected_model(train, tmp_path):
    options = {"lr": "0.001,0.05,0.2", "target": "a,b"}
    whole = train("whole", **options)
    half = train(**options, shard="1/2")
    assert half.summary() == []  # Choosing among half of the configurations would mislead.
    assert half.unfinished() == [f"erm on {name} has 0 of its 1 seeds." for name in "ab"]
    train("other", **options, shard="0/2")
    assert outcomes(load_run(tmp_path / "run", tmp_path / "other")) == outcomes(whole)
    assert outcomes(train(**options, shard="0/2")) == outcomes(whole)
    for target in "ab":
        best = whole.selected(target, "erm")[0].values["lr"]
        train(f"only-{target}", lr=best, target=target)
        assert same(*(weights(tmp_path / out, target, "erm") for out in ("run", f"only-{target}")))


def test_a_finished_run_is_extended_and_never_repeated(train, tmp_path):
    train(target="a")
    train(seeds=2, perturbation="none,wfrm", target="a,b")
    lines = [
        line for p in (tmp_path / "run").glob("trials-*") for line in p.read_text().splitlines()
    ]
    keys = [(t["dataset"], t["method"], t["index"]) for t in map(json.loads, lines)]
    assert len(keys) == len(set(keys)) == 8


def test_the_callers_random_stream_and_modes_are_left_alone(train, tmp_path):
    expected = outcomes(train("plain", target="a"))
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert outcomes(train(target="a")) == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_leave_one_out_scores_each_source_by_a_network_that_never_saw_it(train, tmp_path):
    data = write_domains(tmp_path / "data", "abc")
    (
        shutil.copytree(data / "b", tmp_path / "two" / "b"),
        shutil.copytree(data / "c", tmp_path / "two/c"),
    )
    options = {"splits": "domainbed", "steps": 8, "augmentation": "none"}
    (trial,) = train(data=data, target="a", selection="leave-one-out", **options).trials
    by_step = {}
    for step in (2, 4, 6, 8):
        run = train(f"to{step}", tmp_path / "two", selection="oracle", **options | {"steps": step})
        by_step[step] = sum(row["accuracy"] for row in run.summary()) / 2
    assert trial.step == max(by_step, key=by_step.get)
    assert trial.criterion == pytest.approx(max(by_step.values()))
    train("stopped", data, target="a", selection="oracle", **options | {"steps": trial.step})
    assert same(
        weights(tmp_path / "run", "a", "erm@leave-one-out"),
        weights(tmp_path / "stopped", "a", "erm@oracle"),
    )


def test_an_extractor_is_never_scored_on_what_it_was_trained_on(train, tree, tmp_path, caplog):
    first, second = (tmp_path / out / "models/a/erm/seed0.safetensors" for out in ("1", "2"))
    train("1", target="a")
    with pytest.raises(InputError, match='was trained on "b"'):
        train(backbone=first)
    train("2", [tree / "a", tree / "c"], backbone=first, target="a")
    renamed = shutil.copytree(tree / "b", tmp_path / "renamed")
    with pytest.raises(InputError, match='was trained on "renamed"'):
        train(data=[tree / "a", renamed], backbone=second, target="renamed")
    (renamed / "ant/0.png").unlink()
    train(data=[tree / "a", renamed.rename(tmp_path / "b")], backbone=second, target="b")
    assert 'a domain named "b" too' in caplog.text


def test_resuming_feature_critic_does_not_repeat_its_warm_start(train, monkeypatch):
    options = {"algorithm": "erm,feature-critic", "target": "a", "checkpoint_seconds": 0}
    whole = train("whole", **options)
    with pytest.raises(Killed):
        train(**options, progress=kill_at(16))
    monkeypatch.delattr(ERM, "step")
    assert outcomes(train(**options)) == outcomes(whole)
