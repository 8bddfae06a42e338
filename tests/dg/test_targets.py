"""Training on every domain, on domains that lack classes, and beside published figures."""

import json
import shutil

import numpy as np
import pytest

from fsl_wfrm import DGModel, InputError
from fsl_wfrm.report.published_dg import PUBLISHED
from fsl_wfrm.report.render import render
from tests.dg.helpers import CLASSES, flags, same, weights, write_domains


def test_with_no_target_every_domain_is_a_source(train, tree, tmp_path, cli):
    outcome = cli("dg", tree, "--out", tmp_path / "run", *flags(target="none", lr="0.01,0.05"))
    assert "not on an unseen domain" in outcome.out
    data = write_domains(tmp_path / "domains", "abcz")
    held_out = train("four", data, target="z", lr="0.01,0.05")
    assert same(weights(tmp_path / "run", "all", "erm"), weights(tmp_path / "four", "z", "erm"))
    (row,) = cli("report", tmp_path / "run", "--format", "json", "--overall").json()
    assert row["dataset"] == "all"
    assert row["accuracy"] == pytest.approx(held_out.summary()[0]["criterion"])
    assert cli("report", tmp_path / "run", "--format", "html").status == 0


def test_the_mean_over_targets_leaves_out_the_model_of_all_domains(train):
    run = train(target="all,none", selection="source,leave-one-out")
    rows = json.loads(render(run, "json", overall=True))
    own = {row["dataset"]: row["accuracy"] for row in rows if row["method"] == "erm"}
    assert list(own) == ["a", "b", "c", "all", "overall"]
    assert own["overall"] == pytest.approx(np.mean([own[name] for name in "abc"]))


def test_sources_with_their_own_classes_give_one_extractor(train, tmp_path):
    (trial,) = train(target="none", heterogeneous=True).trials
    assert (trial.method, trial.total) == ("erm", 6)
    assert not DGModel.load(tmp_path / "run/models/erm/seed0.safetensors").classes_.size
    with pytest.raises(InputError, match="none alone"):
        train("both", target="a,none", heterogeneous=True)


def test_domains_may_be_called_none_or_all(train, tmp_path):
    data = write_domains(tmp_path / "data", ["none", "b"])
    assert train(data=data, target="none").manifest.targets == ["none"]
    (data / "none").rename(data / "all")
    with pytest.raises(InputError, match="Rename that domain"):
        train("other", data, target="none")


def test_office_31s_images_folder_changes_nothing(train, tree, tmp_path):
    for name in "abc":
        shutil.copytree(tree / name, tmp_path / "office" / name / "images")
    assert (
        train("wrapped", tmp_path / "office", target="a").summary() == train(target="a").summary()
    )


@pytest.mark.parametrize(
    ("lacking", "known"), [("a", CLASSES), ("b", CLASSES), ("bc", CLASSES[1:])]
)
def test_domains_may_lack_a_class(lacking, known, train, tree, tmp_path, caplog):
    data = shutil.copytree(tree, tmp_path / "data")
    for name in lacking:
        shutil.rmtree(data / name / "ant")
    options = {"optimiser": "adam", "lr": 0.002, "steps": 40, "augmentation": "none"}
    run = train(data=data, target="a", validate_every=40, **options)
    assert f'"{lacking[0]}" lacks "ant"' in caplog.text
    model, paths = (
        DGModel.load(tmp_path / "run/models/a/erm/seed0.safetensors"),
        sorted(data.glob("a/*/*")),
    )
    hits = model.predict(paths) == [path.parent.name for path in paths]
    assert (tuple(model.classes_), run.trials[0].total) == (known, len(paths))
    assert run.trials[0].correct == hits.sum() >= 14


def test_a_benchmarks_report_has_the_published_tables(train, tmp_path):
    names = ["Caltech101", "LabelMe", "SUN09", "VOC2007"]
    run = train(data=write_domains(tmp_path / "data", names, "vwxyz", 2), target="SUN09")
    rows = json.loads(render(run, "json", published=True))[1:]
    paper = {r["dataset"]: r["accuracy"] for r in rows[:5] if r["method"] == "ERM"}
    assert paper == dict(zip([*names, "overall"], [97.6, 60.6, 63.5, 68.3, 72.5], strict=True))
    assert [r["accuracy"] for r in rows if r["method"] in ("MIRO", "DiWA")] == [79.0, 78.6]
    for style in ("table", "markdown", "latex", "html"):
        assert "SagNet" in render(run, style)
        assert "SagNet" not in render(run, style, published=False)
    assert "SagNet" not in render(run, "csv")
    assert "SagNet" in render(run, "csv", published=True)
    other = train("other", write_domains(tmp_path / "three", names, count=2), target="SUN09")
    assert "Published" not in render(other)


def test_each_published_mean_is_that_of_its_row():
    rows = [row for source in PUBLISHED.values() for own in source.values() for row in own.values()]
    figures = [list(map(float, row.split())) for row in rows if " " in row]
    odd = [own[-1] for own in figures if abs(np.mean(own[:-1]) - own[-1]) > 0.1]
    assert odd == [61.5]
