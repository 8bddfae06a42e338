"""Recipes, schedules, batches, augmentation and the random search."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from fsl_wfrm.dg.algorithms.choosing import choose_algorithms
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.configurations import Method
from fsl_wfrm.dg.domains.batches import Batches
from fsl_wfrm.dg.network.schedule import AUGMENTATIONS
from fsl_wfrm.dg.recipes import RECIPES
from fsl_wfrm.images.augment import Augmentation, crop_box
from tests.dg.helpers import Bench, toy_split
from tests.helpers import picture

SOURCES = [toy_split(0), toy_split(1, way=2)]


def method(recipe, algorithm="erm", perturbation="wfrm", search=1, **given):
    (own,) = choose_algorithms(algorithm, recipe).values()
    preset = replace(RECIPES[recipe], search=search)
    return Method(algorithm, own, perturbation, preset, given, 64, 10_000)


def rates(schedule, *steps):
    return [schedule.lr / schedule.rate(step) for step in steps]


def test_officehome_drops_its_rate_after_forty_epochs():
    schedule = RECIPES["officehome"].schedule.in_steps([1000, 2000, 170])
    assert (schedule.steps, schedule.validate_every) == (5000, 100)
    assert rates(schedule, 0, 3999, 4000) == pytest.approx([1, 1, 10])


def test_decathlons_two_schedules():
    configuration = method("decathlon", "feature-critic").configuration({})
    steps = (4999, 5000, 12_000, 15_000, 19_999, 20_000)
    assert rates(configuration.schedule, *steps) == pytest.approx([1, 5, 10, 50, 50, 100])
    assert rates(configuration.warm_start.schedule, 7999, 8000, 16_000) == pytest.approx(
        [1, 10, 100]
    )
    assert (configuration.schedule.steps, configuration.warm_start.schedule.steps) == (
        30_000,
        20_000,
    )
    assert configuration.warm_start == method("decathlon", perturbation="none").configuration({})


def test_the_optimiser_follows_the_milestones():
    bench = Bench(ERM(), milestones=((0.5, 10),))
    for step, rate in ((4, 0.1), (5, 0.01)):
        bench.step(step)
        assert [group["lr"] for group in bench.learner.optimiser.param_groups] == [rate] * 2


def test_domainbed_validates_when_it_does():
    schedule = RECIPES["domainbed"].schedule
    assert [s for s in range(5001) if schedule.validates(s + 1)] == [*range(0, 5000, 300), 5000]


def test_the_search_draws_from_domainbeds_ranges():
    searched = method("domainbed", "vrex", search=400)
    first, *drawn = searched.candidates(seed=0)
    assert searched.configuration(first).schedule == RECIPES["domainbed"].schedule
    for name, low, high in (("lr", -5, -3.5), ("weight_decay", -6, -2), ("penalty", -1, 5)):
        exponents = np.log10([values[name] for values in drawn])
        assert stats.kstest(exponents, "uniform", (low, high - low)).pvalue > 0.001
    assert {values["batch_size"] for values in drawn} <= set(range(8, 46))
    assert {values["dropout"] for values in drawn} == {0, 0.1, 0.5}
    configuration = searched.configuration(drawn[0])
    assert configuration.objective.perturbation.rho == drawn[0]["rho"]
    assert configuration.algorithm.switch_step == drawn[0]["switch_step"]
    assert searched.candidates(seed=1)[1]["lr"] != drawn[0]["lr"]
    assert method("domainbed", search=2).candidates(seed=0)[1]["lr"] == drawn[0]["lr"]


def test_a_given_setting_is_not_drawn_and_lists_multiply():
    searched = method("domainbed", search=3, lr=[0.5], alpha=[0.1, 0.9])
    configurations = [searched.configuration(values) for values in searched.candidates(0)]
    assert [(m.schedule.lr, m.objective.perturbation.alpha) for m in configurations] == [
        (0.5, 0.1),
        (0.5, 0.9),
    ] * 3
    assert method("domainbed", perturbation="none", lr=[0.5], alpha=[0.1, 0.9]).candidates(0) == [
        {}
    ]


def test_fgsm_defaults_to_wfrms_length():
    kinds = ("wfrm", "fgsm", "fgsm-pixels")
    radii = [
        method("vlcs", perturbation=k).configuration({}).objective.perturbation.rho for k in kinds
    ]
    assert radii == pytest.approx([6.5, 6.5 / 8, 6.5 / 100])


@given(st.integers(2, 30), st.integers(0, 2**40))
def test_each_pass_shows_every_training_image_once(size, seed):
    batches = Batches(SOURCES, (size, 2), None, seed)
    train = SOURCES[0].train
    stream = np.concatenate([batches.rows(0, step) for step in range(len(train))])
    passes = stream.reshape(size, len(train))
    assert (np.sort(passes, axis=1) == train).all()
    assert len({tuple(order) for order in passes}) == size


@pytest.mark.parametrize("size", [(100, 100), (160, 120), (90, 400)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    rng, image = np.random.default_rng(0), Image.new("L", size)
    ours = np.array([crop_box(*size, 0.8, rng) for _ in range(400)])
    drawn = (RandomResizedCrop.get_params(image, (0.8, 1), (3 / 4, 4 / 3)) for _ in range(400))
    theirs = np.array([(left, top, left + w, top + h) for top, left, h, w in drawn])
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001


def test_shifts_and_flips():
    rng, pixels = np.random.default_rng(0), np.zeros((21, 21, 3), np.uint8)
    pixels[10, 4] = 255
    images = (AUGMENTATIONS["shift"](Image.fromarray(pixels), 21, rng) for _ in range(800))
    rows, columns = np.array([np.argwhere(image[..., 0])[0] for image in images]).T
    assert set(rows) == set(range(6, 15))
    assert (columns > 10).mean() == pytest.approx(0.75, abs=0.05)


def test_colour_changes():
    rng, grey = np.random.default_rng(0), Image.new("RGB", (4, 4), (100,) * 3)
    values = [Augmentation(jitter=0.4)(grey, 4, rng).mean() for _ in range(300)]
    assert (min(values), max(values)) == pytest.approx((60, 140), abs=4)
    images = (AUGMENTATIONS["domainbed"](picture(0, 0), 8, rng) for _ in range(500))
    assert 30 < Counter(np.ptp(image, axis=2).any() for image in images)[False] < 70


def test_augmentation_differs_by_step_and_leaves_the_cache_alone():
    before, rows = SOURCES[0].data.pixels.copy(), np.array([0, 0])
    first, again, later = (SOURCES[0].images(rows, AUGMENTATIONS["standard"], s) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, later)
    assert not torch.equal(first[0], first[1])
    assert np.array_equal(SOURCES[0].data.pixels, before)
