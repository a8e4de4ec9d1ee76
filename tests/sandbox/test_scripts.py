import re

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("script", ["demo", "real/example", "real/kernel_caches", "real/pytorch"])
def test_each_night_of_a_script_has_a_date(script):
    """Two nights in one hour of the clock would share their dated tags."""
    nights = re.findall(r'\.json\(\s*"build",?\s*("[^"]*")?', (ROOT / f"sandbox/{script}.py").read_text())
    assert set(nights) == {'"--date"'}
