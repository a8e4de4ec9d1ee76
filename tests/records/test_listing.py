import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from nightly.records.listing import Listing

NAMES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "pr-1___", "run-26___"]),
    st.sampled_from(["run-", "lock-", "night-", "good-", "pass-", "log-", "unknown"]),
    st.sampled_from(["", "26010105", "26010105-a-0", "26010105-ab-0", "26010205-a-0", "a___b"]),
)


@given(st.lists(NAMES), NAMES)
def test_it_answers_as_the_whole_list_would(names, other):
    listing = Listing(names)
    assert (other in listing) == (other in names) and all(name in listing for name in names)
    listed = {name for name in names if "pass-" not in name and "log-" not in name}
    assert listing.starting(other) == sorted(name for name in listed if name.startswith(other))


def test_nights_are_those_with_a_lock_or_a_run():
    listing = Listing(["lock-26010105", "run-26010205-a-0", "log-26010305-a", "pr-1___pass-a-b"])
    assert listing.nights == {"": {"26010105", "26010205"}, "pr-1": set()}


def test_a_name_takes_a_few_bytes():
    tracemalloc.start()
    listing = Listing(f"{kind}-260101{n % 24:02}-{n:08x}-0" for n in range(5000) for kind in ("run", "log", "pass"))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert "log-26010100-00000000-0" in listing and held < 15_000 * 16
