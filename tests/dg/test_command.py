"""`fsl-wfrm dg` as a user meets it."""

import base64
import re
import shutil

import pytest
from PIL import Image, ImageFile

from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.dg.recipes import RECIPES
from fsl_wfrm.results import load_run
from tests.dg.helpers import FROZEN, flags, same, weights, write_domains
from tests.helpers import ROOT


@pytest.fixture
def run(cli, tree, tmp_path):
    return lambda *more, data=tree, **options: cli(
        "dg", data, "--out", tmp_path / "run", *flags(**options), *more
    )


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"target": "skech"}, ['Unknown target "skech"', "a, b, c"]),
        ({"algorithm": "irm"}, ['Unknown algorithm "irm"', "groupdro"]),
        ({"perturbation": "fgsm-x"}, ["Unknown perturbation"]),
        ({"recipe": "terra"}, ["Unknown recipe"]),
        ({"rho": 1}, ["--rho does nothing"]),
        ({"perturbation": "wfrm", "alpha": "0.5,2"}, ["alpha must be between"]),
        ({"lr": "0.1,fast"}, ["--lr must be a number"]),
        ({"lr": "0"}, ["--lr must be"]),
        ({"lr": "nan"}, ["--lr must be"]),
        ({"epochs": 2}, ["not both"]),
        ({"batch_size": 1}, ["--batch-size"]),
        ({"seeds": 0}, ["--seeds"]),
        ({"search": 3}, ["no ranges"]),
        ({"options": "radius=1"}, ['option "radius"']),
        ({"algorithm": "sam", "options": "radius=1,2"}, ["repeat the name"]),
        ({"algorithm": "ddaig", "options": "mix=2"}, ["mix", "from 0 to 1"]),
        ({"algorithm": "eisnet", "options": "queue=1.5"}, ["queue", "whole number"]),
        ({"algorithm": "feature-critic", "options": "always_train=z"}, ['"z"']),
        ({"algorithm": "vrex", "selection": "leave-one-out"}, ["at least 3 source"]),
        ({"algorithm": "feature-critic-flat", "options": "hidden=70000"}, ["plain feature-critic"]),
        ({"algorithm": "sam,coral", "options": "coral.radius=1"}, ['"coral.radius"', "sam.radius"]),
        ({"algorithm": "mldg"}, ["at least 3 source"]),
        ({"algorithm": "causirl", "options": "distance=l1"}, ["Unknown distance"]),
        ({"algorithm": "mixup", "options": "concentration=0"}, ["concentration"]),
        ({"algorithm": "swad", "options": "tolerance=0.5"}, ["tolerance"]),
        ({"target": "none", "selection": "oracle"}, ["selects on a target"]),
        (FROZEN | {"algorithm": "eisnet"}, ["eisnet changes pixels"]),
        (FROZEN | {"perturbation": "wfrm-pixels"}, ["wfrm-pixels changes pixels"]),
        (FROZEN | {"augmentation": "standard"}, ["--augmentation changes pixels"]),
        (FROZEN | {"tune": "all"}, ["Leave out --tune"]),
        ({"image_size": 8}, ["--image-size"]),
        ({"backbone": "resnet1800"}, ["Unknown backbone"]),
        ({"backbone": "./absent/model"}, ["does not exist"]),
        ({"weights": "absent.pth"}, ["not a file"]),
        ({"tune": "layer9"}, ['no part "layer9"']),
        ({"tune": "offsets"}, ["training all of it"]),
        ({"tune": "offsets", "weights": "random"}, ["needs a plain ViT"]),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(options, phrases, run, tmp_path):
    run(**options).assert_refused(*phrases)
    assert not (tmp_path / "run").exists()


def test_classes_that_differ(run, tree, tmp_path):
    data = shutil.copytree(tree, tmp_path / "data")
    (data / "b/bee").rename(data / "b/Bee")
    run(data=data).assert_refused('"b" lacks "bee"', '"a" lacks "Bee"', "--heterogeneous")
    run("--heterogeneous", data=data).assert_refused("--target")
    run("--heterogeneous", data=data, target="a,b,c").assert_refused("there are 0")
    run("--heterogeneous", data=data, target="a", selection="oracle").assert_refused("shared")


def test_a_truncated_image_is_named_and_can_be_skipped(run, tree, tmp_path, train):
    data = shutil.copytree(tree, tmp_path / "data")
    broken = data / "b/bee/3.png"
    broken.write_bytes(broken.read_bytes()[:200])
    run(data=data, target="a").assert_refused(str(broken), "truncated", "--skip-unreadable")
    assert str(broken) in run("--skip-unreadable", data=data, target="a").err
    broken.unlink()
    train("without", data, target="a")
    assert same(*(weights(tmp_path / out, "a", "erm") for out in ("run", "without")))


def test_a_truncated_image_can_be_read_as_domainbed_reads_it(
    run, tree, tmp_path, train, monkeypatch
):
    data, options = shutil.copytree(tree, tmp_path / "data"), {"target": "a", "splits": "domainbed"}
    broken = data / "b/bee/3.png"
    broken.write_bytes(broken.read_bytes()[:500])
    assert run("--allow-truncated", data=data, **options).status == 0
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.open(broken).copy().save(broken)
    train("mended", data, **options)
    assert same(*(weights(tmp_path / out, "a", "erm") for out in ("run", "mended")))


def test_a_run_refuses_other_settings_and_other_kinds(run, cli, tmp_path, toy_store, tiny_backbone):
    run(target="a")
    before = (tmp_path / "run/run.json").read_bytes()
    run(target="a", steps=7).assert_refused("steps is 6")
    run(target="b", image_size=20).assert_refused("image_size")
    few_shot = ("evaluate", toy_store, "--backbone", tiny_backbone, "--image-size", 32)
    cli(*few_shot, "--out", tmp_path / "run").assert_refused("domain generalisation")
    assert (tmp_path / "run/run.json").read_bytes() == before


def test_divergence_stops_one_configuration_but_not_a_sweep(run, tmp_path):
    run(target="a", lr="1e30").assert_refused("erm for a, seed 0", "not finite")
    assert "diverged" in run(target="a", lr="1e30,0.01").err
    (chosen,) = load_run(tmp_path / "run").selected("a", "erm")
    assert chosen.values == {"lr": 0.01}


def test_a_sweep_in_which_everything_diverges_fails(run, cli, tmp_path):
    run(target="a", lr="1e30,1e31").assert_refused("Every training diverged")
    assert cli("report", tmp_path / "run").out.startswith("Target  Method  Seeds  Accuracy (%)\n")


def test_a_class_with_no_training_images_is_pointed_out(run, tmp_path):
    for name in "ab":
        write_domains(tmp_path / "data" / name, ["train"], ("ant", "bee"))
        write_domains(tmp_path / "data" / name, ["test"], ("ant", "Bee"))
    assert 'images of "b" lack "Bee"' in run(data=tmp_path / "data", target="a").err


def test_lists_and_switches_come_from_a_config_file(run, tmp_path):
    text = 'algorithm = "sam"\nperturbation = ["none", "wfrm"]\nrho = [0.1, 1]\nclamp = true\n'
    (tmp_path / "c.toml").write_text(text + 'options = ["radius=0.1"]\ntarget = "a"\n')
    assert run(config=tmp_path / "c.toml").status == 0
    method = load_run(tmp_path / "run").manifest.methods["sam+wfrm"]
    assert method["lists"] == {"rho": [0.1, 1]}
    assert (method["algorithm"]["radius"], method["perturbation"]["clamp"]) == (0.1, True)


@pytest.mark.parametrize("projection", ["pca", "tsne"])
def test_the_page_draws_every_analysis(projection, run, cli, tmp_path):
    run(target="a", perturbation="none,wfrm", rho="0.1,1", classifier_weight_decay="0,0.1")
    page = cli("report", tmp_path / "run", "--format", "html", "--projection", projection).out
    figures = dict(re.findall(r'alt="(.*?)" src=".*?,(.*?)"', page))
    assert [name.split(":")[0] for name in figures] == [
        "Targets",
        "Sensitivity to classifier_weight_decay",
        "Sensitivity to rho",
        "Training, first seed",
        f"{'PCA' if projection == 'pca' else 't-SNE'} of the features of a",
    ]
    assert base64.b64decode([*figures.values()][-1]).count(b"<use") > 2 * 24


def test_the_help_and_the_docs_name_every_choice(cli):
    shown = re.sub(r"-\n\s*", "-", cli("dg", "--help").out)
    docs = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/dg*.md"))
    for flag, table in (("algorithm", ALGORITHMS), ("recipe", RECIPES)):
        listed = re.search(rf"--{flag} \S+\s+(.*?)\.", shown, re.DOTALL)[1]
        assert re.split(r",\s+|\s+or\s+", listed) == list(table)
        assert all(f"`{name}`" in docs for name in table)
