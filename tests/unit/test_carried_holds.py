"""A later run of a night starts from the holds that the night has made."""

import pytest

from nightly.config.lock import Hold
from nightly.night.locking import carried_over
from tests.nights import lock


@pytest.mark.parametrize("same_heads", [True, False])
def test_a_hold_is_carried_over_only_to_a_run_from_the_same_heads(project, same_heads):
    heads, older = lock(project, 2), lock(project, 2, version=1)
    hold = Hold(commit=older.sources["up"].commit, head=heads.sources["up"].commit, since=heads.date)
    held = heads.with_cell("v-1", older.model_copy(update={"held": {"up": hold}}))
    records = project.registry.store().records
    records.save_lock(held)
    later = heads if same_heads else lock(project, 2, version=3)
    assert carried_over(records, later) == (held if same_heads else later)
