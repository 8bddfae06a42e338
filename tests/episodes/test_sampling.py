import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from fsl_wfrm import InputError
from fsl_wfrm.episodes import Sampler
from fsl_wfrm.episodes.sizes import query_size, support_shots
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from tests.helpers import DATA, SpecOnly, shared

OFFICIAL = json.loads((DATA / "sampler_statistics.json").read_text())
seeds = st.integers(0, 2**40)


def assert_well_formed(episode, spec):
    images = episode.support_images + episode.query_images
    labels = episode.support_labels + episode.query_labels
    assert len(set(images)) == len(images) == sum(episode.shots) + episode.way * episode.query
    assert len(set(episode.classes)) == episode.way
    for image, label in zip(images, labels, strict=True):
        owner = int(episode.classes[label].removeprefix("c"))
        assert spec.starts[owner] <= image < spec.starts[owner + 1]


@given(st.lists(st.integers(2, 3000), min_size=5, max_size=70), seeds, st.integers(0, 10**6))
def test_standard_episodes_respect_every_limit(sizes, seed, index):
    store = SpecOnly.of(sizes)
    episode = Sampler(store, seed=seed).episode(index)
    assert_well_formed(episode, store.spec)
    assert 5 <= episode.way <= 50
    assert min(episode.shots) >= 1
    assert sum(episode.shots) <= 500
    assert episode.query == min(10, *(sizes[int(name[1:])] // 2 for name in episode.classes))


@given(
    st.lists(st.integers(12, 40), min_size=8, max_size=12),
    st.none() | st.integers(2, 8),
    st.none() | st.integers(1, 6),
    st.none() | st.integers(1, 6),
    seeds,
)
def test_any_size_can_be_fixed(sizes, way, shot, query, seed):
    store = SpecOnly.of(sizes)
    episode = Sampler(store, way=way, shot=shot, query=query, seed=seed).episode(0)
    assert_well_formed(episode, store.spec)
    assert way in (None, episode.way)
    assert query in (None, episode.query)
    assert shot is None or set(episode.shots) == {shot}


@pytest.mark.parametrize("example", OFFICIAL["worked_examples"])
def test_the_official_worked_examples(example):
    sizes = example["images_per_class"]
    query = query_size(sizes)
    assert query == example["query_per_class"]
    assert support_shots(sizes, query, example["beta"], example["alpha"]) == example["shots"]


def official_test_split(dataset):
    if dataset in OFFICIAL["extra_class_sizes"]:
        return SpecOnly.of(OFFICIAL["extra_class_sizes"][dataset])
    spec = json.loads(shared(f"meta-dataset/dataset_specs/{dataset}_dataset_spec.json").read_text())
    sizes = [spec["images_per_class"][str(i)] for i in range(len(spec["class_names"]))]
    if dataset != "omniglot":
        return SpecOnly.of(sizes[-spec["classes_per_split"]["TEST"] :])
    groups = [str(g) for g in range(30, 50) for _ in range(spec["classes_per_superclass"][str(g)])]
    return SpecOnly.of(sizes[-len(groups) :], groups)


@pytest.mark.parametrize(
    ("dataset", "protocol", "options"),
    [
        *((name, "standard", {}) for name in ("omniglot", "fungi", "mscoco", "dtd", "mnist")),
        *((name, "varying_way_5shot", {"shot": 5}) for name in ("omniglot", "fungi")),
    ],
)
def test_sizes_agree_with_the_official_sampler(dataset, protocol, options):
    sampler, count = Sampler(official_test_split(dataset), **options), 1500
    episodes = [sampler.episode(index) for index in range(count)]
    ours = {
        "ways": [e.way for e in episodes],
        "support_size": [sum(e.shots) for e in episodes],
        "query_per_class": [e.query for e in episodes],
        "episode_min_shots": [min(e.shots) for e in episodes],
        "episode_max_shots": [max(e.shots) for e in episodes],
    }
    official = OFFICIAL["protocols"][protocol][dataset]
    for name in ours.keys() & official.keys():
        tolerance = 4.5 * official[name]["std"] * (1 / count + 1 / 20000) ** 0.5
        assert np.mean(ours[name]) == pytest.approx(official[name]["mean"], abs=tolerance), name


def test_every_image_is_equally_likely_in_support_and_in_query():
    sampler = Sampler(SpecOnly.of([7] * 4), way=2, shot=2, query=3)
    episodes = [sampler.episode(index) for index in range(3000)]
    for part in ("support_images", "query_images"):
        counts = Counter(image for episode in episodes for image in getattr(episode, part))
        assert chisquare([counts[image] for image in range(28)]).pvalue > 0.001


def test_a_fixed_way_keeps_the_hierarchy_unless_flat(caplog):
    groups = ["a"] * 6 + ["b"] * 30 + ["small"] * 3

    def drawn(**options):
        sampler = Sampler(SpecOnly.of([4] * 39, groups), way=5, **options)
        episodes = map(sampler.episode, range(400))
        return Counter(frozenset(groups[int(name[1:])] for name in e.classes) for e in episodes)

    within = drawn()
    assert set(within) == {frozenset("a"), frozenset("b")}
    assert 160 < within[frozenset("a")] < 240  # Alphabets are equally likely, whatever their size.
    assert "1 of the 3 superclasses" in caplog.text
    assert max(map(len, drawn(flat=True))) == 3


def test_an_episode_depends_on_its_seed_and_index_alone():
    store = SpecOnly.of([30] * 9)
    used = Sampler(store, seed=1)
    episodes = [used.episode(index) for index in range(5)]
    assert Sampler(store, seed=1).episode(4) == episodes[4] != Sampler(store, seed=2).episode(4)
    assert len({episode.support_images for episode in episodes}) == 5


def test_other_splits_and_the_stores_name_change_no_episode():
    alone = SpecOnly.of([30] * 9)
    whole = SpecOnly(DatasetSpec("other", (ClassSpec("extra", 100, "train"), *alone.spec.classes)))
    first, second = Sampler(alone).episode(3), Sampler(whole).episode(3)
    assert first.classes == second.classes
    assert tuple(image + 100 for image in first.support_images) == second.support_images


@pytest.mark.parametrize(
    ("sizes", "groups", "options", "message"),
    [
        ([9, 9, 3], None, {"way": 2, "shot": 5}, '"c2" of "toy" has 3 images, but 5 shots'),
        ([9] * 5, None, {"shot": 5, "query": 5}, "need 10. Add images or lower --shot or --query"),
        ([9, 9, 9, 9, 1], None, {}, '"c4" of "toy" has 1 image'),
        ([9] * 4, None, {}, "4 classes, but Meta-Dataset's sampler needs 5"),
        ([9] * 4, None, {"way": 6}, "Lower --way"),
        ([9] * 8, list("aaaaabbb"), {}, 'Superclass "b" has 3'),
        ([9] * 8, list("aaaaabbb"), {"way": 6}, "largest has 5"),
        ([9] * 5, None, {"split": "valid"}, "no val split"),
        ([9] * 5, None, {"split": "dev"}, "Unknown split"),
        ([9] * 5, None, {"way": 1}, "--way must"),
        ([9] * 5, None, {"shot": 0}, "--shot must"),
        ([9] * 5, None, {"query": 2.5}, "--query must"),
    ],
)
def test_impossible_requests_fail_before_any_episode(sizes, groups, options, message):
    with pytest.raises(InputError, match=message):
        Sampler(SpecOnly.of(sizes, groups), **options)
