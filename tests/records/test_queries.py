from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.records.queries import cell_status, lane_times
from tests.helpers.records import result, span


def test_a_cell_is_as_bad_as_its_worst_image():
    assert cell_status(result(status=status) for status in ("reused", "blocked", "failed")) == "failed"
    assert cell_status(result(status=status) for status in ("reused", "built")) == "built"


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.integers(0, 10))))
def test_a_lane_counts_each_busy_second_once(stretches):
    busy = {}
    for lane, start, seconds in stretches:
        busy.setdefault(lane, set()).update(range(start, start + seconds))
    times = lane_times(result(spans=[span(*stretch)]) for stretch in stretches)
    assert times == {lane: len(seconds) for lane, seconds in busy.items()}
