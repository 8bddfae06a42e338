"""A user's own algorithm, and options that belong to one algorithm."""

from dataclasses import dataclass, field

import pytest
import torch

from fsl_wfrm import InputError, parts
from tests.dg.helpers import same, weights, write_domains
from tests.helpers import documented_code


@dataclass(frozen=True)
class Scaled(parts.Algorithm):
    alpha: float = 1  # Named like a flag, and given as a whole number.

    def step(self, learner, batch, step):
        losses = learner.losses(batch)
        parts.descend(learner.optimiser, self.alpha * losses.mixed.mean())
        return losses


def test_the_documented_algorithm_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_domains(tmp_path / "pacs")
    quick = '"runs/mine", backbone="convnet", image_size=16, steps=2, batch_size=4, target="a",'
    exec(documented_code("extending.md", "Centred").replace('"runs/mine",', quick), scope := {})
    assert [t.method for t in scope["run"].trials].count("centred+wfrm") == 2
    assert not same(*(weights(tmp_path / "runs/mine", "a", name) for name in ("erm", "centred")))


def test_ones_own_erm_is_ours_and_its_options_are_its_own(train, tmp_path):
    options = {"perturbation": "wfrm", "alpha": 0.3, "target": "a"}
    train(algorithm={"erm": "erm", "mine": Scaled()}, **options)
    assert same(*(weights(tmp_path / "run", "a", name) for name in ("erm+wfrm", "mine+wfrm")))
    run = train("listed", algorithm={"mine": Scaled()}, options="alpha=0.5,alpha=2", **options)
    assert [trial.values for trial in run.trials] == [{"mine.alpha": 0.5}, {"mine.alpha": 2}]
    assert run.manifest.methods["mine+wfrm"]["perturbation"]["alpha"] == 0.3
    with pytest.raises(InputError, match="alpha is 1 in one and 3"):
        train(algorithm={"mine": Scaled(3)}, **options)


def test_an_option_with_a_name_before_it_goes_to_that_algorithm_alone(train):
    run = train(algorithm="vrex,coral,cad", options="coral.penalty=3,penalty=2", target="a")
    penalties = {name: own["algorithm"]["penalty"] for name, own in run.manifest.methods.items()}
    assert penalties == {"vrex": 2, "coral": 3, "cad": 2}


@dataclass(frozen=True)
class Holding(Scaled):
    layer: torch.nn.Module = field(default_factory=torch.nn.ReLU)


class Forgetful(Scaled):
    def step(self, learner, batch, step):
        super().step(learner, batch, step)


@pytest.mark.parametrize(
    ("algorithm", "phrase"),
    [
        (Scaled(), "Give your own algorithms names"),
        ({}, "empty"),
        ({"mine": Scaled}, "an instance"),
        ({"../mine": Scaled()}, "names a folder"),
        ({"mine+wfrm": Scaled()}, "names a folder"),
        ({"mine": Holding()}, "numbers or text"),
        ({"mine": Forgetful()}, "Forgetful.step must give"),
    ],
)
def test_mistakes_are_explained(algorithm, phrase, train):
    with pytest.raises(InputError, match=phrase):
        train(algorithm=algorithm)
