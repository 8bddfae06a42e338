import base64
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm import InputError, evaluate, parts
from fsl_wfrm.fewshot.methods.choosing import choose_method, choose_rows
from fsl_wfrm.results import load_run
from fsl_wfrm.results.names import SETTINGS, join_name, parse_name

NUMBERS = st.floats(0, 1e30)


@given(
    st.fixed_dictionaries(
        {}, optional=dict.fromkeys(SETTINGS, NUMBERS) | {"steps": st.integers(0, 10**9)}
    )
)
def test_names_give_back_their_settings(settings):
    assert parse_name(join_name("lora+wfrm", settings)) == ("lora+wfrm", settings)


@given(st.lists(st.sampled_from(["wfrm", "lora", "pgd", "rho", "steps", *"@@==+,-.e 019"])))
def test_any_text_gives_methods_or_a_clear_error(pieces):
    try:
        rows = choose_rows("".join(pieces))
    except InputError:
        return
    assert choose_rows(list(rows)) == rows


def test_lists_multiply_for_the_methods_that_have_them():
    rows = choose_rows("protonet,ett,wfrm,fgsm-f@rho=.51", lr="2e-3,1e-3", rho=[5, 5.0, 1], alpha=1)
    assert list(rows) == [
        "protonet",
        *(f"ett@lr={lr}" for lr in (0.001, 0.002)),
        *(f"wfrm@lr={lr}@rho={rho}" for lr in (0.001, 0.002) for rho in (1, 5)),
        *(f"fgsm-f@lr={lr}@rho=0.51" for lr in (0.001, 0.002)),
    ]
    method = rows["wfrm@lr=0.002@rho=1"].method
    assert (method.schedule.lr, method.perturbation.rho, method.perturbation.alpha) == (0.002, 1, 1)
    assert rows["fgsm-f@lr=0.001@rho=0.51"].method.perturbation.rho == 0.51


def test_the_papers_rates_are_for_etts_family_alone():
    rows = choose_rows("protonet,ett,fgsm-f@rho=1,wfrm@lr=0.1,dipa", lr="paper")
    rates = [row.on("dtd", 7.0).schedule.lr for row in rows.values()]
    assert rates == [1e-3, 7.0, 7.0, 0.1, 5e-3]


def test_a_new_name_changes_nothing_about_a_method():
    flags = {"lr": "paper", "rho": np.array(2.0)}
    named = choose_rows("wfrm,wfrm@lr=0.1,fgsm-f@rho=0.51", **flags)
    sources = {"a": choose_method("wfrm"), "b": "wfrm@lr=0.1", "c": "fgsm-f@rho=0.51"}
    assert list(choose_rows(sources, **flags).values()) == list(named.values())


@pytest.mark.parametrize(
    ("methods", "flags", "phrase"),
    [
        ("wfrm", {"rho": "1,x"}, "--rho must be a number, or several"),
        ("wfrm", {"rho": []}, "--rho must be a number, or several"),
        ("wfrm", {"steps": "4,2.5"}, "--steps must be a whole number"),
        ("wfrm", {"steps": [4, 2.5]}, "--steps must be a whole number"),
        ("wfrm", {"lr": "paper,1e-3"}, "--lr must be"),
        ("protonet", {"alpha": "0.5,2"}, "alpha must be between"),
        ("ett@rho=1", {}, "ett has no rho"),
        ("wfrm@rank=1", {}, "Cannot read"),
        ("wfrm@rho=1@rho=2", {}, "Cannot read"),
        ("protonet+wfrm", {}, "is not trained"),
        ("wfrm+pgd", {}, "already perturbed"),
        ("ett@adapter.rank=2", {}, "ett has no adapter.rank"),
        ("lora@adapter.rank=0", {}, "adapter.rank cannot be 0"),
        ("lora@head.projection=no", {}, "takes a value like False"),
        ("lora", {"sweep": {"head.smothing": [1]}}, 'No method has the field "head.smothing"'),
        ("lora", {"sweep": {"rank": [1]}}, "Name a part and one of its fields"),
        ("lora", {"sweep": {"adapter.rank": [[1]]}}, "over numbers"),
        ("lora+sam", {}, 'Unknown perturbation "sam"'),
    ],
)
def test_mistakes_are_named(methods, flags, phrase):
    with pytest.raises(InputError, match=phrase):
        choose_rows(methods, **flags)


def test_a_sweep_scores_as_single_runs_do_and_is_drawn(cli, toy_store, tiny_backbone, tmp_path):
    flags = ("--backbone", tiny_backbone, "--image-size", 32, "--episodes", 3, "--lr", 0.03)
    flags += ("--out", tmp_path, "--method", "protonet,wfrm")
    assert cli("evaluate", toy_store, *flags, "--steps", "0,4", "--rho", "1").status == 0
    assert cli("evaluate", toy_store, *flags, "--steps", "4,2", "--rho", "1").status == 0
    run = load_run(tmp_path)
    assert len(set(run.scores)) == 4 * 3
    settings = {"backbone": tiny_backbone, "image_size": 32, "lr": 0.03, "rho": 1}
    points = run.sensitivity()
    assert [(p["curve"], p["setting"], p["value"]) for p in points] == [
        ("wfrm", "steps", steps) for steps in (0, 2, 4)
    ]
    for point in points:
        (alone,) = evaluate(toy_store, "wfrm", 3, steps=point["value"], **settings).summary()
        assert point["accuracy"] == alone["accuracy"]
    assert len({point["accuracy"] for point in points}) > 1

    page = cli("report", tmp_path, "--format", "html", "--baseline", "wfrm@steps=00").out
    drawn = dict(re.findall(r'<img class="chart" alt="([^"]*)" src="[^,]*,([^"]*)"', page))
    assert "Sensitivity to steps" in drawn
    scatter = base64.b64decode(drawn["t-SNE of episode 0&#39;s query features: toy"]).decode()
    assert all(f"<!-- {name} -->" in scatter for name in run.manifest.methods)


def test_only_episode_0_keeps_features_and_they_are_its_queries(toy_store, tiny_backbone):
    run = evaluate(toy_store, "protonet,lora", 2, backbone=tiny_backbone, image_size=32, query=4)
    (frozen, later), (tuned, _) = (run.scores_of("toy", name) for name in ("protonet", "lora"))
    assert later.features is None
    assert frozen.features["labels"] == [n for n in range(len(frozen.shots)) for _ in range(4)]
    assert len(frozen.features["components"]) == len(frozen.features["labels"])
    assert frozen.features["components"] != tuned.features["components"]


@dataclass(frozen=True)
class Scaled(parts.Perturbation):
    share: float = 0.5

    def epsilon(self, loss_fn, features):
        return -self.share * features


def test_a_field_of_a_users_own_method_is_swept(toy_store, tiny_backbone):
    mine = replace(choose_method("linear-probe", lr=0.3), perturbation=Scaled(rho=1, alpha=1))
    options = {"backbone": tiny_backbone, "image_size": 32, "steps": 5}
    sweep = {"perturbation.share": [2, 0.0]}
    run = evaluate(toy_store, {"mine": mine, "base": "protonet"}, 2, sweep=sweep, **options)
    names = ["mine@perturbation.share=2", "mine@perturbation.share=0", "base"]
    assert list(run.manifest.methods) == names
    points = run.sensitivity()
    assert [(point["curve"], point["value"]) for point in points] == [("mine", 0), ("mine", 2)]
    for point in points:
        fixed = replace(mine, perturbation=Scaled(rho=1, alpha=1, share=point["value"]))
        (alone,) = evaluate(toy_store, {"fixed": fixed}, 2, **options).summary()
        assert point["accuracy"] == alone["accuracy"]
    assert points[0]["accuracy"] != points[1]["accuracy"]


def test_a_swept_fields_name_gives_the_same_row_again():
    sweep = {"adapter.rank": np.array([2, 8]), "head.projection": [True]}
    rows = choose_rows("lora", sweep=sweep, lr=[1e-3, 2e-3])
    method = rows["lora@lr=0.002@adapter.rank=8@head.projection=true"].method
    assert (method.adapter.rank, method.head.projection, method.schedule.lr) == (8, True, 2e-3)
    assert choose_rows(list(rows)) == rows
