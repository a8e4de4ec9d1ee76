import pytest

from nightly.support.errors import UsageError
from tests.helpers.nights import night


def test_a_dated_tag_that_is_taken_stops_the_run_before_it_builds(project):
    night(project, 1)
    with pytest.raises(UsageError, match="already names another image"):
        night(project, 1, version=2)
    assert len(project.engine.built) == 4
