"""The sampler against 20,000 episodes of the official one, for each dataset and protocol.

Set FSL_WFRM_SAMPLER_EPISODES=20000 for the full comparison, which takes some minutes.
"""

import json
import os

import numpy as np
import pytest

from fsl_wfrm.episodes import Sampler
from fsl_wfrm.episodes.convert.specs import Specs
from fsl_wfrm.episodes.sampling import class_pools, query_size, support_shots
from tests.helpers import DATA, SpecOnly, shared

OFFICIAL = json.loads((DATA / "sampler_statistics.json").read_text())
EPISODES = int(os.environ.get("FSL_WFRM_SAMPLER_EPISODES", 1000))
PROTOCOLS = {
    "standard": "standard",
    "varying_way_5shot": "varying-way-5-shot",
    "5way_1shot": "5-way-1-shot",
}


def official(dataset):
    if dataset in OFFICIAL["extra_class_sizes"]:
        return SpecOnly.of(OFFICIAL["extra_class_sizes"][dataset])
    return SpecOnly(Specs(shared("meta-dataset")).dataset(dataset))


@pytest.mark.parametrize("example", OFFICIAL["worked_examples"])
def test_the_worked_examples(example):
    sizes = example["images_per_class"]
    query = query_size(sizes)
    assert query == example["query_per_class"]
    assert support_shots(sizes, query, example["beta"], example["alpha"]) == example["shots"]


@pytest.mark.parametrize(("split", "key"), [("train", "TRAIN"), ("val", "VALID"), ("test", "TEST")])
def test_imagenets_eligible_nodes(split, key):
    pools = class_pools(official("ilsvrc_2012").spec, split, way=None, flat=False)
    assert sorted(map(len, pools)) == OFFICIAL["ilsvrc_2012_dag"][key]["leaf_counts"]


@pytest.mark.parametrize("dataset", OFFICIAL["protocols"]["standard"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_means_and_deciles(dataset, protocol):
    sampler, sizes = Sampler(official(dataset), protocol=PROTOCOLS[protocol]), []
    for episode in map(sampler.episode, range(EPISODES)):
        assert set(episode.support_images).isdisjoint(episode.query_images)
        sizes.append((episode.shots, episode.query))
    ours = {
        "ways": [len(shots) for shots, _ in sizes],
        "support_size": [sum(shots) for shots, _ in sizes],
        "query_per_class": [query for _, query in sizes],
        "shots_per_class": [shot for shots, _ in sizes for shot in shots],
        "episode_min_shots": [min(shots) for shots, _ in sizes],
        "episode_max_shots": [max(shots) for shots, _ in sizes],
    }
    # The file's tolerances are for 20,000 episodes, and widen with the standard error.
    error = (1 / EPISODES + 1 / 20000) ** 0.5
    widening = error / (2 / 20000) ** 0.5
    for name, theirs in OFFICIAL["protocols"][protocol][dataset].items():
        values, tolerance = np.array(ours[name]), 4.5 * theirs["std"] * error
        if name == "shots_per_class":
            tolerance = 0.03 * theirs["mean"] * widening
        assert values.mean() == pytest.approx(theirs["mean"], abs=tolerance), name
        for level, decile in enumerate(theirs["deciles"], start=1):
            below, up_to = (values < decile).mean(), (values <= decile).mean()
            assert below - 0.025 * widening <= level / 10 <= up_to + 0.025 * widening, name
