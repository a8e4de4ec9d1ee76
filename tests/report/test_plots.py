from nightly.records.queries import latest_results
from nightly.report.difference import difference
from nightly.report.plots import benchmark_plots
from nightly.report.sides import Side
from tests.helpers import records
from tests.helpers.records import night, result


def test_each_platform_of_a_benchmark_is_a_series_of_its_own():
    measured = [records.benchmark(value, platform=f"linux/{name}") for name, value in (("amd64", 1), ("arm64", 2))]
    record = night(0, result(benchmarks=measured))
    side = Side(record.lock, latest_results([record]))
    found = difference(side, side, {}, lambda _: False)["benchmarks"]
    assert {one["platform"]: one["value"]["old"] for one in found} == {"linux/amd64": 1, "linux/arm64": 2}
    assert len(benchmark_plots([record])) == 2
