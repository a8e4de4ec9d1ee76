import itertools
import random

import pytest

from nightly.check.comparison import Reading, compare, p_larger
from nightly.config.model import Benchmark

DEFAULTS = Benchmark(run="true")


def simulated_suite(rng, slowdown):
    """20 metrics with 5% noise; one value in ten is 20% too high. Only the first metric is slowed."""

    def one_round(first):
        noisy = (rng.gauss(1, 0.05) * (1.2 if rng.random() < 0.1 else 1) for _ in range(20))
        return {str(index): Reading(value * (1 if index else first)) for index, value in enumerate(noisy)}

    return compare(lambda: one_round(1 + slowdown), lambda: one_round(1), DEFAULTS.rounds, DEFAULTS.threshold)[0]


def test_false_alarms_and_detection():
    rng = random.Random(1)
    alarms = sum(any(metric.regressed for metric in simulated_suite(rng, 0)) for _ in range(2000))
    detected = sum(simulated_suite(rng, 0.2)[0].regressed for _ in range(1000))
    print(f"false alarms {alarms}/2000, detected {detected}/1000")
    assert alarms <= 20
    assert detected >= 950


def test_the_p_value_is_the_share_of_orders_at_least_as_extreme():
    def pairs_below(new):
        return sum(a < b for a in new for b in set(range(8)) - set(new))

    orders = list(itertools.combinations(range(8), 3))
    for new in orders:
        expected = sum(pairs_below(other) <= pairs_below(new) for other in orders) / len(orders)
        assert p_larger(new, sorted(set(range(8)) - set(new))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("new", "higher_is_better", "regressed"),
    [(105, False, False), (70, False, False), (70, True, True), (130, True, False)],
)
def test_a_regression_is_over_the_threshold_and_in_the_bad_direction(new, higher_is_better, regressed):
    def rounds(value):
        return lambda: {"a": Reading(value, "x", higher_is_better)}

    assert compare(rounds(new), rounds(100), 10, 0.1)[0][0].regressed is regressed
