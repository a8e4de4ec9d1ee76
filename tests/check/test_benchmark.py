import json

import pytest

from nightly.check.benchmark import readings
from nightly.check.comparison import Reading


def test_pytest_benchmarks_json_is_read(tmp_path):
    data = {"benchmarks": [{"name": "test_a", "fullname": "t.py::test_a", "stats": {"median": 0.5, "mean": 9}}]}
    (tmp_path / "benchmark.json").write_text(json.dumps(data))
    assert readings(tmp_path) == {"t.py::test_a": Reading(0.5, "s")}


@pytest.mark.parametrize(
    "text", ["", "[]", "7", '[{"name": "a"}]', '[{"name": "a", "value": NaN}]', '[{"name": "a", "value": 1, "up": 1}]']
)
def test_a_malformed_result_is_explained(tmp_path, text):
    (tmp_path / "benchmark.json").write_text(text)
    with pytest.raises(ValueError, match=r"benchmark\.json"):
        readings(tmp_path)
