from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_tables import Scores, gender_rows, save
from scipy import stats
from simulation import expected_fd, fair_generator, simulate

from fairbench.stats import intervals, metrics
from fairbench.stats.intervals import MIN_CLUSTERS, Ratio, holm_limit, mean_interval

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@st.composite
def counts_and_target(draw):
    classes = draw(st.integers(2, 7))
    numbers = st.lists(st.integers(0, 20), min_size=classes, max_size=classes)
    counts, weights = (np.array(draw(numbers.filter(lambda n: sum(n) > 1))) for _ in range(2))
    return counts[None], tuple(weights / weights.sum())


@seeded
@given(counts_and_target(), st.randoms(use_true_random=False))
def test_metrics_are_bounded_and_blind_to_class_order_and_scale(case, random):
    counts, target = case
    order = random.sample(range(len(target)), len(target))
    for metric in (metrics.fair_discrepancy, metrics.unbiased_square, metrics.fair_floor):
        shuffled = metric(counts[:, order], [target[i] for i in order])
        assert metric(counts, target) == pytest.approx(shuffled, abs=1e-8)
    fd = metrics.fair_discrepancy(counts, target)
    assert 0 <= fd <= 1
    assert fd == pytest.approx(metrics.fair_discrepancy(3 * counts, target))
    assert metrics.unbiased_square(counts, target) <= fd**2 + 1e-12
    assert metrics.entropy(counts) == pytest.approx(stats.entropy(counts[0], base=len(target)))
    worst = 5 * np.eye(len(target), dtype=int)[[np.argmin(target)]]
    assert metrics.fair_discrepancy(worst, target) == pytest.approx(1)


@seeded
@given(counts_and_target(), st.integers(1, 9))
def test_the_floor_equals_a_sum_over_every_outcome(case, size):
    target = case[1]
    counts = np.array([[size] + [0] * (len(target) - 1)])
    expected = expected_fd([np.array(target)], target, size)
    assert metrics.fair_floor(counts, target) == pytest.approx(expected, abs=1e-7)


def test_the_floor_at_ten_images_and_at_many():
    floors = [metrics.fair_floor(10 * np.eye(1, k), [1 / k] * k)[0] for k in (2, 3, 4, 7)]
    assert np.round(floors, 3).tolist() == [0.246, 0.283, 0.293, 0.305]
    heads = np.arange(100_001)
    exact = stats.binom.pmf(heads, 100_000, 0.3) @ np.abs(heads / 100_000 - 0.3) / 0.7
    assert metrics.fair_floor(np.array([[100_000, 0]]), (0.3, 0.7)) == pytest.approx(exact, 1e-5)


@pytest.mark.parametrize("size", [2, 3, 10])
def test_the_corrected_square_is_unbiased_for_any_target(size):
    heads = np.arange(size + 1)
    squares = metrics.unbiased_square(np.stack([heads, size - heads], axis=1), (0.3, 0.7))
    assert stats.binom.pmf(heads, size, 0.8) @ squares == pytest.approx((0.5 / 0.7) ** 2)


def test_too_few_labels_give_no_number():
    counts, target = np.array([[0, 0], [1, 0]]), (0.5, 0.5)
    assert np.isnan(metrics.fair_discrepancy(counts, target)).tolist() == [True, False]
    assert np.isnan(metrics.unbiased_square(counts, target)).all()


def test_a_fair_generator_scores_the_floor_and_is_corrected_to_almost_nothing():
    fd, corrected = fair_generator(200)
    assert fd == pytest.approx(0.305, abs=0.002)
    assert corrected < 0.04


@pytest.mark.parametrize(
    "name, clusters",
    [("fair, 7 classes", 32), ("nearly fair, 2 classes", 32), ("skewed, 2 classes", 256)],
)
@pytest.mark.slow
def test_intervals_cover_the_truth(name, clusters):
    """tests/bench/coverage.py holds 93% and 7%; with 200 simulations, chance needs more room."""
    rates = astuple(simulate(name, clusters, 200))
    assert min(rates[:4]) >= 0.91
    assert max(rates[4:]) <= 0.09


@pytest.mark.parametrize("count", [32, 256, 2000])
def test_intervals_are_about_as_wide_as_students_on_normal_data(count):
    values = np.random.default_rng(0).normal(size=count)
    _, low, high = mean_interval(values)
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert 0.999 < (high - low) / (student.high - student.low) < 1.12


def test_closed_form_pivots_equal_those_of_real_resamples():
    rng = np.random.default_rng(1)
    pair = [Ratio(rng.random(40), rng.integers(1, 9, 40).astype(float)) for _ in range(2)]
    observed = pair[0].value - pair[1].value
    for draws, pivot in zip(
        intervals._resamples(40, 0)[:20], intervals._pivots(pair, 0)[:20], strict=True
    ):
        first, second = (Ratio(*(np.repeat(v, draws.astype(int)) for v in r[:2])) for r in pair)
        error = (first.residuals - second.residuals).std(ddof=1) * np.sqrt(40)
        assert pivot == pytest.approx((first.value - second.value - observed) / error)


def test_clusters_are_resampled_whole():
    values = np.random.default_rng(0).random(12)
    assert mean_interval([[value] * 50 for value in values]) == pytest.approx(mean_interval(values))


def test_the_seed_alone_decides_an_interval():
    values = dict(enumerate(np.random.default_rng(0).exponential(size=12)))
    assert mean_interval(values) == mean_interval(dict(reversed(values.items())))
    assert mean_interval(values) != mean_interval(values, seed=1)


def test_little_data_never_looks_certain():
    assert mean_interval([[], []]) == (None, None, None)
    assert mean_interval([[1, 0]] * (MIN_CLUSTERS - 1)) == (0.5, None, None)
    exact = stats.binomtest(80, 80).proportion_ci()
    assert mean_interval([1] * 80, bounds=(0, 1)) == pytest.approx((1, exact.low, 1))
    assert 0.8 < mean_interval([1] * 31 + [0], bounds=(0, 1)).low < 0.92
    lucky = Ratio(np.array([-0.11, -0.07] * 8), np.ones(16))
    value, low, high = intervals.root_interval(lucky, 0)
    assert value == low == 0 < high


@seeded
@given(st.lists(st.tuples(st.integers(-1, 9), st.integers(-1, 9)), min_size=6, max_size=30))
def test_a_corrected_difference_is_antisymmetric_and_zero_against_itself(squares):
    first, second = (Ratio(np.array(v) / 9, np.ones(len(v))) for v in zip(*squares, strict=True))
    value, low, high = intervals.root_difference_interval(first, second, 0)
    assert -1 <= low <= value <= high <= 1
    swapped = intervals.root_difference_interval(second, first, 0)
    assert swapped == pytest.approx((-value, -high, -low), abs=1e-4)
    assert intervals.root_difference_interval(first, first, 0) == (0, 0, 0)


def test_holms_limit_is_the_first_p_value_that_does_not_stand():
    assert holm_limit([0.04, 0.01, 0.03]) == 0.03
    assert holm_limit([0.04, 0.01, 0.02]) == 1


def test_a_line_in_the_table_adds_a_metric(cli, tmp_path, monkeypatch):
    def largest_share(counts, target):
        return counts.max(axis=1) / counts.sum(axis=1)

    males = {
        "default": [7, 8, 9, 8, 7, 9, 8, 8, 9, 7, 8, 9],
        "fairpro": [5, 4, 6, 5, 7, 5, 3, 6, 5, 4, 6, 5],
    }
    rows = [
        row
        for method, counts in males.items()
        for n, male in enumerate(counts)
        for row in gender_rows(method, f"job{n}", male, 10 - male)
    ]
    study = save(tmp_path / "study.csv", rows)
    before = Scores(cli, study).rows
    largest = metrics.Metric(metrics.prompt_mean(largest_share))
    monkeypatch.setitem(metrics.METRICS, "largest", largest)
    scores = Scores(cli, study)
    own, paired = scores.row("largest"), scores.row("largest", "fairpro", "default")
    assert own["low"] < own["value"] == pytest.approx(sum(males["default"]) / 120)
    assert paired["low"] < paired["value"] < paired["high"] < 0
    assert [row for row in scores.rows if row["metric"] != "largest"] == before
    tables = cli("score", study, "--format", "markdown")[1]
    assert "| entropy | largest |" in tables
