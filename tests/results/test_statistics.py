import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.intervals import coverage
from benchmarks.picture import SCORES
from fsl_wfrm.episodes import Sampler
from fsl_wfrm.report.overall import overall_published_rows, overall_rows
from fsl_wfrm.report.published import PUBLISHED
from fsl_wfrm.report.tables import figure
from fsl_wfrm.results import Run, load_run
from fsl_wfrm.results.log import Score
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.statistics import mean_and_ci95, mean_of_means
from tests.helpers import SpecOnly

SAMPLES = st.lists(st.integers(0, 1000).map(lambda n: n / 10), min_size=2, max_size=50)


@pytest.fixture(scope="module")
def kept():
    return load_run(SCORES / "5-shot")


def half_width(test):
    low, high = test.confidence_interval()
    return (high - low) / 2


def run_of(**methods):
    """Each method's right answers, by episode and class, out of 15 queries a class."""
    scores = [
        Score("d", method, index, (1,) * len(right), 15, right, 0)
        for method, episodes in methods.items()
        for index, right in enumerate(episodes)
    ]
    planned = {"d": {method: len(episodes) for method, episodes in methods.items()}}
    return Run(Manifest({}, {"d": {}}, {method: {} for method in methods}, planned, []), scores)


@given(SAMPLES)
def test_intervals_match_scipy(values):
    mean, degrees = np.mean(values), len(values) - 1
    customary = (mean, 1.96 * stats.sem(values, ddof=0))
    student = (mean, stats.t.ppf(0.975, degrees) * stats.sem(values))
    assert mean_and_ci95(values) == pytest.approx(student, abs=1e-9)
    assert mean_and_ci95(values, "meta-dataset") == pytest.approx(customary, abs=1e-9)


@given(*[SAMPLES.filter(lambda values: len(set(values)) > 1)] * 2)
def test_the_mean_of_two_datasets_has_scipys_welch_interval(first, second):
    welch = stats.ttest_ind(first, np.negative(second), equal_var=False)  # Of the sum.
    expected = (np.mean(first) + np.mean(second)) / 2, half_width(welch) / 2
    assert mean_of_means([first, second], "student", [0, 0]) == pytest.approx(expected)


def test_real_rows_equal_scipys(kept):
    sets = ["omniglot", "quickdraw"]
    dipa, wfrm = (
        np.array([list(kept.accuracies(name, method).values()) for name in sets])
        for method in ("dipa", "wfrm")
    )
    row = kept.summary("wfrm")[0]
    assert (row["dataset"], row["method"]) == ("omniglot", "dipa")
    assert row["ci95"] == pytest.approx(half_width(stats.ttest_1samp(dipa[0], 0)))
    assert row["gain_ci95"] == pytest.approx(half_width(stats.ttest_rel(dipa[0], wfrm[0])))
    total = overall_rows(kept, sets, "wfrm")[0]
    for key, (first, second) in (("ci95", dipa), ("gain_ci95", dipa - wfrm)):
        welch = stats.ttest_ind(first, -second, equal_var=False)
        assert total[key] == pytest.approx(half_width(welch) / 2)


@pytest.mark.parametrize(
    ("episodes", "trials", "least"), [(3, 2000, 90), (6, 1000, 92), (10, 1000, 92), (600, 400, 92)]
)
def test_default_intervals_cover_the_truth_of_real_scores(kept, episodes, trials, least):
    shares = coverage(kept, episodes, "student", trials)
    assert all(least <= share <= 97 for share in shares.values()), shares


def test_meta_datasets_interval_is_too_narrow_only_for_few_episodes(kept):
    assert coverage(kept, 3, "meta-dataset", 300)["mean"] < 75
    values = np.random.RandomState(0).normal(70, 10, 600).tolist()
    ratio = mean_and_ci95(values)[1] / mean_and_ci95(values, "meta-dataset")[1]
    assert ratio == pytest.approx(1.003, abs=2e-4)


def test_one_episode_has_no_interval():
    assert mean_and_ci95([80.0]) == (80.0, None)


def test_equal_scores_keep_the_error_of_their_queries():
    run = run_of(a=[(12,) * 5] * 3, b=[(14, 10, 14, 10, 12)] * 3, perfect=[(15,) * 5] * 3)
    a, b, perfect = run.summary("a")
    assert a["ci95"] == pytest.approx(100 * 1.96 * stats.binom(225, 0.8).std() / 225)
    # In each episode, `b` is right on at least 4 queries that `a` missed, and missed 4 others.
    differences = 3 * ([1] * 4 + [-1] * 4 + [0] * 67)
    assert b["gain_ci95"] == pytest.approx(100 * 1.96 * stats.sem(differences, ddof=0))
    exact = stats.binomtest(225, 225, alternative="greater").proportion_ci().low
    assert perfect["ci95"] == pytest.approx(100 * (1 - exact), rel=0.01)
    assert (a["gain"], a["gain_ci95"]) == (0, 0)  # Over itself.
    assert overall_rows(run, ["d"])[0]["ci95"] == a["ci95"]
    assert run.summary(interval="meta-dataset")[0]["ci95"] == 0


def test_rounding_never_claims_certainty():
    assert figure(100, 0.002) == "100.00 ± 0.01"
    assert figure(0, 0.02, "+.1f") == "+0.0 ± 0.1"


def test_disjoint_episodes_cover_the_population_where_reused_images_do_not():
    """Each simulated dataset is a fresh sample of images that are right with probability 0.7."""
    right, covered = np.random.RandomState(0).random_sample((400, 300)) < 0.7, {}
    for disjoint in (False, True):
        sampler = Sampler(SpecOnly.of([60] * 5), way=5, shot=1, query=5, disjoint=disjoint)
        queries = [sampler.episode(index).query_images for index in range(sampler.count(600))]
        runs = right[:, queries].mean(axis=2).tolist()
        intervals = (mean_and_ci95(run) for run in runs)
        covered[disjoint] = np.mean([abs(mean - 0.7) <= width for mean, width in intervals])
    assert covered[True] == pytest.approx(0.95, abs=0.03)
    assert covered[False] < 0.35


def test_a_steady_lead_on_uneven_episodes_ranks_first():
    hard_and_easy = [(right,) * 20 for right in (2, 13, 5, 11, 8, 3)]
    steady = [tuple(right + 1 for right in episode) for episode in hard_and_easy]
    run = run_of(base=hard_and_easy, steady=steady)
    assert [row["rank"] for row in overall_rows(run, ["d"])] == [2, 1]
    assert [row["rank"] for row in overall_rows(run, ["d"], None, "meta-dataset")] == [1.5, 1.5]


def test_one_episode_tells_no_method_from_another():
    run = run_of(low=[(2,) * 5], high=[(14,) * 5] * 3)
    assert [row["rank"] for row in overall_rows(run, ["d"])] == [1.5, 1.5]


def test_real_ranks_follow_scipys_paired_test(kept):
    best = list(kept.accuracies("traffic_sign", "dipa").values())
    rows = overall_rows(kept, ["traffic_sign"])
    first = min(row["rank"] for row in rows)
    for row in rows[1:]:
        other = list(kept.accuracies("traffic_sign", row["method"]).values())
        assert (row["rank"] == first) == (stats.ttest_rel(best, other).pvalue > 0.05)
    assert first == 1.5


def overall(source):
    return overall_published_rows(
        [
            {"dataset": dataset, "method": method, "accuracy": mean, "ci95": width}
            for method, figures in source.items()
            for dataset, (mean, width) in figures.items()
        ]
    )


def test_ties_do_not_chain():
    rows = overall({name: {"d": (mean, 1)} for name, mean in enumerate([8, 10, 9, 7.5])})
    assert [row["rank"] for row in rows] == [3.5, 1.5, 1.5, 3.5]


def test_the_published_means_and_the_leaderboards_ranks():
    paper, leaderboard = map(overall, PUBLISHED.values())
    assert [row["rank"] for row in leaderboard] == pytest.approx([1, 2.5, 2.75, 3.75, 5])
    means = [60.39, 77.61, 79.55, 80.62, 80.52, 74.93, 74.28, 70.68, 61.41]
    assert [row["accuracy"] for row in paper + leaderboard] == pytest.approx(means, abs=0.0051)
